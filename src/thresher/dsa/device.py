"""Runs the indexer and sparse MLA on a GPU, with the fastest kernels that take the call."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from thresher.dsa import peers, selection
from thresher.dsa.backends.sm90 import launch as cuda
from thresher.dsa.backends.triton import indexer as triton_indexer
from thresher.dsa.backends.triton import mla as triton_mla
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan
from thresher.dsa.caches import LATENT_DIM
from thresher.dsa.dispatch import DEEP_GEMM, FLASH_MLA, Variant, to_peers
from thresher.gpu.devices import capability, multiprocessors
from thresher.integers import cdiv


def topk(scores: Tensor, indices: Tensor, **options: Tensor | None) -> None:
    """See `selection.fill_best`, which also serves what the kernel does not take."""
    takes = capability(scores.device) >= 80 and indices.shape[1] <= cuda.MAX_K
    (cuda.topk if takes and indices.numel() else selection.fill_best)(scores, indices, **options)


def own_logits(q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, rows: range) -> Tensor:
    """`[rows, plan.width]`. What a token does not see is not defined."""
    logits = weights.new_empty((len(rows), plan.width))
    kernels = cuda if cuda.takes_indexer(q, weights, cache) else triton_indexer
    kernels.index_logits(q, weights, cache, plan, rows, logits)
    return logits


def _logits(
    q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, starts: Sequence[int]
) -> Iterator[Tensor]:
    """For each of the plan's pieces in turn."""
    variant = Variant.of(DEEP_GEMM, q, cache)
    to_peer = variant in to_peers and cache.shape[1] == TILE_KEYS

    def sole_request(rows: range) -> int | None:
        after = bisect_right(starts, rows.start)
        return after - 1 if after < len(starts) and rows.stop <= starts[after] else None

    for request, pieces in groupby(plan.pieces(), sole_request):
        if to_peer and variant.prefill and request is not None:
            yield from peers.prefill_logits(q, weights, cache, plan, request, list(pieces))
            continue
        score = peers.decode_logits if to_peer and not variant.prefill else own_logits
        for rows in pieces:
            yield score(q, weights, cache, plan, rows)


def select(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    plan: Plan,
    indices: Tensor,
    *,
    best_scores: Tensor | None = None,
    counter: Tensor | None = None,
    starts: Sequence[int] = (),
) -> None:
    """See `reference.select`. DeepGEMM's prefill needs `starts`, the host's `cu_seqlens_q`."""
    logits = _logits(q, weights, cache, plan, starts)
    for rows in plan.pieces():
        part = slice(rows.start, rows.stop)
        scores = None if best_scores is None else best_scores[part]
        # No name holds the logits, so the next piece gets their memory.
        topk(
            next(logits),
            indices[part],
            lengths=plan.visible[part],
            best_scores=scores,
            counter=counter,
        )


def sparse_mla(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """See `reference.sparse_mla`. `q` is the latent and the rotary part."""
    if Variant.of(FLASH_MLA, q[0], cache) in to_peers and peers.takes_mla(q, cache, slots):
        return peers.sparse_mla(q, cache, slots, lengths, scale)
    num_tokens, num_heads, _ = q[0].shape
    on_hopper = cuda.takes_mla(*q, cache)
    blocks = num_tokens * cdiv(
        num_heads, cuda.mla_heads(num_heads) if on_hopper else triton_mla.HEADS
    )
    most = min(triton_mla.MAX_SPLITS, cdiv(slots.shape[1], TILE_KEYS))
    splits = max(1, min(most, multiprocessors(cache.device) // blocks))
    out = q[0].new_empty((splits, num_tokens, num_heads, LATENT_DIM))
    lse = out.new_empty(out.shape[:3], dtype=torch.float32)
    (cuda if on_hopper else triton_mla).sparse_mla(q, cache, slots, lengths, scale, out, lse)
    return (out[0], lse[0]) if splits == 1 else triton_mla.join(out, lse)
