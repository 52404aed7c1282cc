"""DeepGEMM and FlashMLA, as vLLM ships them, behind the signatures of our own kernels."""

import inspect
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan
from thresher.dsa.caches import LATENT_DIM, ROPE_DIM
from thresher.dsa.dispatch import DEEP_GEMM
from thresher.gpu.devices import capability, multiprocessors

FLASH_MLA_HEADS = 64, 128


def installed(peer: str, device: torch.device) -> bool:
    """Whether vLLM brings the peer, and for this GPU."""
    if not capability(device) or not find_spec("vllm"):
        return False
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.v1.attention.ops.flashmla import is_flashmla_sparse_supported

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


def decode_logits(q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, rows: range) -> Tensor:
    own = slice(rows.start, rows.stop)
    pages, visible = plan.page_table.index_select(0, plan.requests[own]), plan.visible[own]
    schedule = paged_schedule(visible)
    return paged_logits(q[own], weights[own], cache, pages, visible, schedule, plan.width)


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


def takes_mla(q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor) -> bool:
    fits = q[0].shape[1] <= max(FLASH_MLA_HEADS) and slots.shape[1] % 128 == 0
    plain = cache.is_contiguous() and cache.shape[1] == TILE_KEYS
    return fits and plain and q[0].dtype == torch.bfloat16


def _joined(latent: Tensor, rope: Tensor) -> Tensor:
    """Without a copy where they are the two parts of one tensor."""
    count, heads, _ = latent.shape
    strides = heads * (LATENT_DIM + ROPE_DIM), LATENT_DIM + ROPE_DIM, 1
    adjacent = rope.data_ptr() == latent.data_ptr() + LATENT_DIM * latent.itemsize
    if adjacent and latent.stride() == rope.stride() == strides:
        return latent.as_strided((count, heads, strides[1]), strides)
    return torch.cat([latent, rope], -1)


def pad_heads(q: Tensor) -> Tensor:
    heads = min(count for count in FLASH_MLA_HEADS if count >= q.shape[1])
    if heads == q.shape[1]:
        return q
    padded = q.new_empty((len(q), heads, q.shape[2]))  # what the other heads give is dropped
    padded[:, : q.shape[1]] = q
    return padded


def flash_mla(
    q: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, scale: float, schedule: object = None
) -> tuple[Tensor, Tensor]:
    """For 64 or 128 heads. A row with no key gives a log-sum-exp of +inf."""
    from vllm.v1.attention.ops import flashmla

    if cache.dtype != torch.uint8:
        rows = cache.view(-1, 1, cache.shape[2])
        out, _, lse = flashmla.flash_mla_sparse_fwd(
            q, rows, slots[:, None], scale, topk_length=lengths
        )
        return out, lse
    out, lse = flashmla.flash_mla_with_kvcache(
        q=q[:, None],
        k_cache=cache[:, :, None],
        block_table=None,
        cache_seqlens=None,
        head_dim_v=LATENT_DIM,
        tile_scheduler_metadata=schedule or flashmla.get_mla_metadata()[0],
        softmax_scale=scale,
        is_fp8_kvcache=True,
        indices=slots[:, None],
    )
    return out[:, 0], lse[..., 0]


def sparse_mla(
    q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """`flash_mla` with our conventions."""
    heads, empty = q[0].shape[1], (lengths == 0)[:, None]
    out, lse = flash_mla(pad_heads(_joined(*q)), cache, slots, lengths, scale)
    return out[:, :heads].contiguous(), lse[:, :heads].masked_fill(empty, -torch.inf)
