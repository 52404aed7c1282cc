"""DeepGEMM, FlashMLA and FlashAttention 3, as vLLM ships and calls them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan
from thresher.dsa.caches import LATENT_DIM, ROPE_DIM
from thresher.dsa.dispatch import DEEP_GEMM, FLASH_ATTENTION, FLASH_MLA, FLASH_MLA_CHUNK
from thresher.gpu.devices import capability, multiprocessors

FLASH_MLA_HEADS = 64, 128
EXPANDING_HEADS = 32
"""From so many heads on, vLLM expands an FP8 cache to bfloat16 for a prefill."""

KEPT_TOKENS = 1024
"""Beside a larger call, making its schedule takes no time to speak of."""

_kept: dict[tuple[object, ...], Any] = {}


def installed(peer: str, device: torch.device) -> bool:
    """Whether vLLM brings the peer, and for this GPU."""
    if not capability(device) or not find_spec("vllm"):
        return False
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.v1.attention.backends.fa_utils import flash_attn_supports_mla
    from vllm.v1.attention.ops.flashmla import is_flashmla_sparse_supported

    if peer == FLASH_ATTENTION:
        return flash_attn_supports_mla()
    return is_deep_gemm_supported() if peer == DEEP_GEMM else is_flashmla_sparse_supported()[0]


@cache
def _cleans_on_request() -> bool:
    from vllm.utils.deep_gemm import fp8_fp4_mqa_logits

    return "clean_logits" in inspect.signature(fp8_fp4_mqa_logits).parameters


def contiguous_logits(
    q: Tensor, weights: Tensor, keys: tuple[Tensor, Tensor], starts: Tensor, ends: Tensor
) -> Tensor:
    from vllm.utils.deep_gemm import fp8_fp4_mqa_logits

    last = False if _cleans_on_request() else len(keys[0])  # clean_logits, or max_seqlen_k
    return fp8_fp4_mqa_logits((q, None), keys, weights, starts, ends, last)


def paged_schedule(visible: Tensor) -> Tensor:
    from vllm.utils.deep_gemm import get_paged_mqa_logits_metadata

    return get_paged_mqa_logits_metadata(
        visible[:, None], TILE_KEYS, multiprocessors(visible.device)
    )


def paged_logits(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    pages: Tensor,
    visible: Tensor,
    schedule: Tensor,
    width: int,
) -> Tensor:
    """Every token is a request of its own, with its row of `pages`."""
    from vllm.utils.deep_gemm import fp8_fp4_paged_mqa_logits

    arguments = (q[:, None], None), cache[:, :, None], weights, visible[:, None], pages, schedule
    return fp8_fp4_paged_mqa_logits(*arguments, width, *[False] * _cleans_on_request())


def prefill_logits(
    q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, request: int, pieces: list[range]
) -> Iterator[Tensor]:
    """For each of the pieces, which lie within this request. Its keys are gathered once."""
    longest = plan.visible[pieces[0].start : pieces[-1].stop].amax(0, keepdim=True)
    keys = gather_keys(cache, plan.page_table[request], longest, plan.width)
    zeros = longest.new_zeros(len(pieces[0]))
    for rows in pieces:
        own = slice(rows.start, rows.stop)
        yield contiguous_logits(q[own], weights[own], keys, zeros[: len(rows)], plan.visible[own])


def mla_takers(
    q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, with_lse: bool
) -> tuple[str, ...]:
    """The peers that can take such a call."""
    fits = q[0].shape[1] <= max(FLASH_MLA_HEADS) and slots.shape[1] % 128 == 0
    plain = cache.is_contiguous() and cache.shape[1] == TILE_KEYS
    if not (fits and plain and q[0].dtype == torch.bfloat16):
        return ()
    if cache.dtype == torch.uint8:
        return FLASH_MLA, FLASH_MLA_CHUNK
    if cache.dtype != torch.bfloat16:
        return ()
    return (FLASH_MLA,) if with_lse else (FLASH_MLA, FLASH_ATTENTION)


def _for_shape(make: Callable[[], Any], q: Tensor, *key: object) -> Any:
    """What depends on a call's shape alone is made once. One that is first made in a graph is
    filled only when that graph runs, and so is not kept."""
    key = (q.device, *q.shape, *key)
    if key in _kept:
        return _kept[key]
    made = make()
    if len(q) <= KEPT_TOKENS and not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        _kept[key] = made
    return made


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """For the warm-up, whose memory vLLM may release when it sleeps."""
    before = set(_kept)
    try:
        yield
    finally:
        for key in _kept.keys() - before:
            del _kept[key]


def _joined(latent: Tensor, rope: Tensor) -> Tensor:
    """Without a copy where they are the two parts of one dense tensor."""
    shape = (*latent.shape[:2], LATENT_DIM + ROPE_DIM)
    adjacent = rope.data_ptr() == latent.data_ptr() + LATENT_DIM * latent.itemsize
    if adjacent and latent.stride() == rope.stride():
        return latent.as_strided(shape, latent.stride()).contiguous()
    from vllm import _custom_ops

    _custom_ops.concat_mla_q(latent, rope, joined := latent.new_empty(shape))
    return joined


def _pad_heads(q: Tensor) -> Tensor:
    heads = min(count for count in FLASH_MLA_HEADS if count >= q.shape[1])
    if heads == q.shape[1]:
        return q
    padded = q.new_empty((len(q), heads, q.shape[2]))  # what the other heads give is dropped
    padded[:, : q.shape[1]] = q
    return padded


def flash_mla(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    lengths: Tensor | None,
    scale: float,
    as_chunk: bool = False,
) -> tuple[Tensor, Tensor]:
    """A row with no key gives a log-sum-exp of +inf."""
    from vllm.v1.attention.ops import flashmla

    heads, padded = q[0].shape[1], _pad_heads(_joined(*q))
    if cache.dtype != torch.uint8:
        rows = cache.view(-1, 1, cache.shape[2])
        out, _, lse = flashmla.flash_mla_sparse_fwd(
            padded, rows, slots[:, None], scale, topk_length=lengths
        )
        return out[:, :heads], lse[:, :heads]
    axis = 0 if as_chunk else 1
    schedule = _for_shape(lambda: flashmla.get_mla_metadata()[0], padded, slots.shape[1], axis)
    out, lse = flashmla.flash_mla_with_kvcache(
        q=padded.unsqueeze(axis),
        k_cache=cache[:, :, None],
        block_table=None,
        cache_seqlens=None,
        head_dim_v=LATENT_DIM,
        tile_scheduler_metadata=schedule,
        softmax_scale=scale,
        is_fp8_kvcache=True,
        indices=slots.unsqueeze(axis),
    )
    return out.squeeze(axis)[:, :heads], lse.mT.squeeze(axis)[:, :heads]


def flash_attention(
    q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, None]:
    """Every token is a request, and every row of the cache a page."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    latent, rope = q
    rows = cache.view(-1, cache.shape[2])
    out = flash_attn_varlen_func(
        q=rope,
        k=rows[:, LATENT_DIM:][:, None, None],
        v=rows[:, :LATENT_DIM][:, None, None],
        q_v=latent,
        max_seqlen_q=1,
        cu_seqlens_q=_for_shape(
            lambda: torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device), lengths
        ),
        max_seqlen_k=slots.shape[1],
        seqused_k=lengths,
        block_table=slots,
        softmax_scale=scale,
        causal=True,
        fa_version=3,
    )
    return out, None
