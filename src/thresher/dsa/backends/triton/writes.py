"""Quantises queries and keys and writes the caches, as `caches` defines their bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.dsa import caches
from thresher.dsa.backends.triton.fp8 import FP8_MAX, encode, power_of_two_scale
from thresher.gpu.launches import FUSED
from thresher.integers import cdiv

GROUP, LATENT_DIM, ROPE_DIM = map(tl.constexpr, (caches.GROUP, caches.LATENT_DIM, caches.ROPE_DIM))
SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
ROWS = 8
"""Vectors per program."""


@triton.jit
def index_places(
    cache: tl.tensor, page_stride: tl.tensor, page: tl.tensor, row: tl.tensor, PAGE: tl.constexpr
) -> tl.tuple:
    """Pointers to the values, `[keys, 128]`, and to the scales of some keys."""
    start = cache + page.to(tl.int64) * page_stride
    scales = (start + PAGE * GROUP).to(tl.pointer_type(tl.float32)) + row
    return (start + row * GROUP)[:, None] + tl.arange(0, GROUP)[None, :], scales


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _write_index_keys(
    cache: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    count: tl.tensor,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + token, token < count, -1)
    real, columns = slot >= 0, tl.arange(0, GROUP)[None, :]
    vectors = tl.load(keys + token[:, None] * key_stride + columns, real[:, None], 0).to(tl.float32)
    scale = power_of_two_scale(vectors)
    values, scales = index_places(cache, page_stride, slot // PAGE, slot % PAGE, PAGE)
    tl.store(values, encode(tl.div_rn(vectors, scale[:, None])), real[:, None])
    tl.store(scales, scale, real)


@triton.jit(do_not_specialize=["count"])
def _quantise_queries(
    q: tl.tensor,
    weights: tl.tensor,
    codes: tl.tensor,
    folded: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real, places = row < count, row[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    vectors = tl.load(q + places, real[:, None], 0).to(tl.float32)
    scale = power_of_two_scale(vectors)
    tl.store(codes + places, encode(tl.div_rn(vectors, scale[:, None])), real[:, None])
    tl.store(folded + row, tl.load(weights + row, real, 0) * scale, real)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_latents(
    cache: tl.tensor,
    cache_strides: tl.tuple,
    slots: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    source = rows + token * row_stride
    target = cache + slot // PAGE * cache_strides[0] + slot % PAGE * cache_strides[1]
    groups, rotary = tl.arange(0, LATENT_DIM // GROUP), tl.arange(0, ROPE_DIM)
    places = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    latent, rope = tl.load(source + places), tl.load(source + LATENT_DIM + rotary)
    if cache.dtype.element_ty == tl.uint8:
        scale = tl.div_rn(tl.max(tl.abs(latent.to(tl.float32)), 1), FP8_MAX)
        scale = tl.maximum(scale, SMALLEST_SCALE)
        tl.store(target + places, encode(tl.div_rn(latent.to(tl.float32), scale[:, None])))
        scales = (target + LATENT_DIM).to(tl.pointer_type(tl.float32))
        tl.store(scales + groups, scale)
        tl.store((scales + LATENT_DIM // GROUP).to(tl.pointer_type(tl.bfloat16)) + rotary, rope)
    else:
        tl.store(target + places, latent)
        tl.store(target + LATENT_DIM + rotary, rope)


def write_index_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    count = min(len(slots), len(keys))
    _write_index_keys[(cdiv(count, ROWS),)](
        cache, cache.stride(0), slots, keys, keys.stride(0), count, cache.shape[1], ROWS, **FUSED
    )


def write_latents(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    _write_latents[(min(len(slots), len(rows)),)](
        cache, cache.stride()[:2], slots, rows, rows.stride(0), cache.shape[1], **FUSED
    )


def quantise_queries(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """See `caches.quantise_queries`. Both are contiguous."""
    codes, folded = torch.empty_like(q, dtype=torch.uint8), torch.empty_like(weights)
    count = weights.numel()
    _quantise_queries[(cdiv(count, ROWS),)](q, weights, codes, folded, count, ROWS, **FUSED)
    return codes.view(caches.FP8), folded
