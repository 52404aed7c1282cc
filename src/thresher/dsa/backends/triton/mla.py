"""Sparse MLA over listed slots, and the joining of partial results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.dsa.backends.triton.fp8 import decode
from thresher.dsa.backends.triton.writes import GROUP, LATENT_DIM, ROPE_DIM
from thresher.gpu.launches import FUSED
from thresher.integers import cdiv

HEADS = 16
"""Of a program."""

MAX_SPLITS = 32
INF = tl.constexpr(float("inf"))


@triton.jit
def _load_rows(starts: tl.tensor, real: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The latent and the rotary part of cache rows. Those that are not real are not read."""
    starts, real = starts[:, None], real[:, None]
    latent = tl.load(starts + tl.arange(0, LATENT_DIM)[None, :], real, 0)
    rope = starts + LATENT_DIM
    if latent.dtype == tl.uint8:
        groups: tl.constexpr = LATENT_DIM // GROUP
        scales = rope.to(tl.pointer_type(tl.float32))
        factors = 256.0 * tl.load(scales + tl.arange(0, groups)[None, :], real, 0.0)
        values = tl.reshape(decode(latent).to(tl.float32), [KEYS, groups, GROUP])
        latent = tl.reshape(values * factors[:, :, None], [KEYS, LATENT_DIM])
        rope = (scales + groups).to(tl.pointer_type(tl.bfloat16))
    return latent, tl.load(rope + tl.arange(0, ROPE_DIM)[None, :], real, 0.0)


@triton.jit
def _sparse_mla(
    q_latent: tl.tensor,
    latent_strides: tl.tuple,
    q_rope: tl.tensor,
    rope_strides: tl.tuple,
    cache: tl.tensor,
    cache_strides: tl.tuple,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    num_heads: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    heads = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)
    live, dims = (heads < num_heads)[:, None], tl.arange(0, LATENT_DIM)[None, :]
    q_latent += token * latent_strides[0] + heads[:, None] * latent_strides[1]
    q_rope += token * rope_strides[0] + heads[:, None] * rope_strides[1]
    queries = tl.load(q_latent + dims, live, 0.0)
    rotated = tl.load(q_rope + tl.arange(0, ROPE_DIM)[None, :], live, 0.0)
    length = tl.load(lengths + token)
    share = tl.cdiv(length, tl.num_programs(2) * KEYS) * KEYS

    top, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, LATENT_DIM], tl.float32)
    for first in range(split * share, tl.minimum((split + 1) * share, length), KEYS):
        entries = first + tl.arange(0, KEYS)
        slot = tl.load(slots + token * slots_stride + entries, entries < length, -1).to(tl.int64)
        starts = cache + slot // PAGE * cache_strides[0] + slot % PAGE * cache_strides[1]
        latent, rope = _load_rows(starts, slot >= 0, KEYS)
        latent = latent.to(queries.dtype)
        scores = tl.dot(queries, latent.T, tl.dot(rotated, rope.to(queries.dtype).T))
        scores = tl.where((slot >= 0)[None, :], scores * scale, -INF)
        raised = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp(top - raised), tl.exp(scores - raised[:, None])
        sums = tl.dot(weights.to(queries.dtype), latent, sums * decay[:, None])
        top, total = raised, total * decay + tl.sum(weights, 1)

    rows = (split * tl.num_programs(0) + token) * num_heads + heads
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(out + rows[:, None] * LATENT_DIM + dims, sums / divisor[:, None], live)
    tl.store(lse + rows, tl.where(total == 0, -INF, top + tl.log(divisor)), heads < num_heads)


@triton.jit(do_not_specialize=["splits"])
def _join(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, LATENT_DIM)
    split = tl.arange(0, MAX_SPLITS)
    own = tl.load(lses + split * tl.num_programs(0) + row, split < splits, -INF)
    top = tl.maximum(tl.max(own), -1e30)
    total = tl.sum(tl.exp(own - top))
    divisor, sums = tl.where(total == 0, 1.0, total), tl.zeros([LATENT_DIM], tl.float32)
    for first in range(0, splits, 8):
        some = first + tl.arange(0, 8)
        rows, real = some * tl.num_programs(0) + row, some < splits
        parts = tl.load(outs + rows[:, None] * LATENT_DIM + dims[None, :], real[:, None], 0.0)
        sums += tl.sum(tl.exp(tl.load(lses + rows, real, -INF) - top)[:, None] * parts, 0)
    tl.store(out + row * LATENT_DIM + dims, sums / divisor)
    tl.store(lse + row, tl.where(total == 0, -INF, top + tl.log(divisor)))


def sparse_mla(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fills `out` and `lse`, whose first axis splits each token's slots."""
    (latent, rope), (splits, num_tokens, num_heads) = q, lse.shape
    _sparse_mla[num_tokens, cdiv(num_heads, HEADS), splits](
        latent,
        latent.stride()[:2],
        rope,
        rope.stride()[:2],
        cache,
        cache.stride()[:2],
        slots,
        slots.stride(0),
        lengths,
        out,
        lse,
        scale,
        num_heads,
        HEADS,
        KEYS=32,
        PAGE=cache.shape[1],
        num_stages=2,
        **FUSED,
    )


def join(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the keys of all splits, from `sparse_mla`'s result for each."""
    out, lse = torch.empty_like(outs[0]), torch.empty_like(lses[0])
    _join[(lse.numel(),)](outs, lses, out, lse, len(outs), MAX_SPLITS, num_warps=2, **FUSED)
    return out, lse
