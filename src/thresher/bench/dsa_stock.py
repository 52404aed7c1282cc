"""A DSA layer's work as stock vLLM does it on Hopper, with the installed version's kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from thresher.bench.dsa_cases import SOFTMAX_SCALE, TOP_K, IndexerCase, MlaCase
from thresher.dsa import peers
from thresher.dsa.caches import FP8, GROUP, LATENT_DIM, ROPE_DIM
from thresher.dsa.synthetic import Source
from thresher.paging.tokens import tokens_of

LOGITS_BYTES = 512 << 20
SHARDQ_TOKENS = 1024
"""The shortest prefill that vLLM 0.35 shards by tokens."""


def expands(source: Source, heads: int, fp8: bool) -> bool:
    return fp8 and source.new > 1 and heads >= peers.EXPANDING_HEADS


def shardq_tokens(source: Source, heads: int, fp8: bool, world: int) -> np.ndarray | None:
    """Rank 0's under ShardQ, which are a chunk's first and last; None where that is off."""
    if world == 1 or source.new < SHARDQ_TOKENS or expands(source, heads, fp8):
        return None
    part = source.new // (2 * world)
    return np.r_[:part, source.new - part : source.new]


def topk(ends: Tensor, indices: Tensor, length: int, decoding: bool) -> Callable[[Tensor], None]:
    """The kernel that vLLM 0.26 picks, to be called with logits."""
    import vllm._custom_ops  # noqa: F401

    ops, count = torch.ops._C, len(ends)
    if not decoding:
        starts = torch.zeros_like(ends)
        return lambda x: ops.top_k_per_row_prefill(
            x, starts, ends, indices, count, *x.stride(), TOP_K
        )
    workspace = ends.new_zeros(1 << 20, dtype=torch.uint8)
    kernel = ops.cooperative_topk if count <= 32 else ops.persistent_topk
    return lambda x: kernel(x, ends[:, None], indices, workspace, TOP_K, length)


def decode_logits(case: IndexerCase, source: Source) -> Callable[[], Tensor]:
    visible = case.batch.kv_lens
    paging = case.batch.page_table, visible, peers.paged_schedule(visible), source.length
    return partial(peers.paged_logits, case.q, case.weights, case.cache, *paging)


def selection(
    case: IndexerCase, source: Source, indices: Tensor, tokens: Tensor | None = None
) -> Callable[[], None]:
    """Fills `indices`, for all tokens or a chunk's `tokens`. What vLLM prepares once a step is
    prepared beforehand."""
    from vllm import _custom_ops

    ends = tokens_of(case.batch, source.num_tokens).visible.int()
    if source.new == 1:
        logits, best = decode_logits(case, source), topk(ends, indices, source.length, True)
        return lambda: best(logits())
    ends = ends if tokens is None else ends[tokens]
    values = case.cache.new_empty((source.length, GROUP), dtype=FP8)
    scales, bounds = case.cache.new_empty((source.length, 4)), ends.new_tensor([0, source.length])
    keys, zeros = (values, scales.view(torch.float32)[:, 0]), torch.zeros_like(ends)
    step = LOGITS_BYTES // 4 // source.length
    pieces = [slice(first, first + step) for first in range(0, len(ends), step)]
    bests = [topk(ends[rows], indices[rows], source.length, False) for rows in pieces]

    def run() -> None:
        q, weights = case.q, case.weights
        if tokens is not None:
            q, weights = q.view(torch.uint8)[tokens].view(FP8), weights[tokens]
        _custom_ops.cp_gather_indexer_k_quant_cache(
            case.cache, values, scales, case.batch.page_table, bounds
        )
        for rows, best in zip(pieces, bests, strict=True):
            best(peers.contiguous_logits(q[rows], weights[rows], keys, zeros[rows], ends[rows]))

    return run


def attention(case: MlaCase, source: Source, heads: int) -> Callable[[], Tensor]:
    """FlashAttention 3 over bfloat16, and FlashMLA over FP8. `heads` are a rank's own."""
    from vllm import _custom_ops
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

    fp8 = case.cache.dtype == torch.uint8
    slots = partial(
        triton_convert_req_index_to_global_index,
        case.requests,
        case.page_table,
        case.positions,
        BLOCK_SIZE=source.page_size,
        NUM_TOPK_TOKENS=TOP_K,
    )
    if not fp8:
        flash = partial(peers.flash_attention, case.parts, case.cache, scale=SOFTMAX_SCALE)
        return lambda: flash(*slots(return_valid_counts=True))[0]
    if not expands(source, heads, fp8):
        as_chunk = heads < peers.EXPANDING_HEADS
        return lambda: peers.flash_mla(
            case.parts, case.cache, slots(), None, SOFTMAX_SCALE, as_chunk
        )[0]
    expanded = case.parts[0].new_empty((source.length, LATENT_DIM + ROPE_DIM))
    start = case.requests.new_zeros(1)

    def run() -> Tensor:
        _custom_ops.cp_gather_and_upconvert_fp8_kv_cache(
            case.cache, expanded, case.page_table, start, 1
        )
        places, lengths = slots(
            HAS_PREFILL_WORKSPACE=True,
            prefill_workspace_request_ids=case.requests,
            prefill_workspace_starts=start,
            return_valid_counts=True,
        )
        return peers.flash_mla(case.parts, expanded[:, None], places, lengths, SOFTMAX_SCALE)[0]

    return run
