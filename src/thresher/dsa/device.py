"""Runs the indexer and sparse MLA on a GPU, with the fastest kernels that take the call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from thresher.dsa import dispatch, peers, selection
from thresher.dsa.backends.sm90 import launch as cuda
from thresher.dsa.backends.triton import mla as triton_mla
from thresher.dsa.backends.triton.plan import TILE_KEYS
from thresher.dsa.caches import LATENT_DIM
from thresher.dsa.dispatch import FLASH_ATTENTION, FLASH_MLA, FLASH_MLA_CHUNK, MLA, OWN, Variant
from thresher.dsa.scorer import Scorer
from thresher.gpu.devices import capability, multiprocessors
from thresher.integers import cdiv


def topk(scores: Tensor, indices: Tensor, **options: Tensor | None) -> None:
    """See `selection.fill_best`, which also serves what the kernel does not take."""
    takes = capability(scores.device) >= 80 and indices.shape[1] <= cuda.MAX_K
    (cuda.topk if takes and indices.numel() else selection.fill_best)(scores, indices, **options)


def select(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    scorer: Scorer,
    indices: Tensor,
    *,
    best_scores: Tensor | None = None,
    counter: Tensor | None = None,
) -> None:
    """See `reference.select`."""
    plan, logits = scorer.plan, scorer.logits(q, weights, cache)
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


def own_mla(
    q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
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


MLA_KERNELS: dict[str, Callable[..., tuple[Tensor, Tensor | None]]] = {
    OWN: own_mla,
    FLASH_MLA: peers.flash_mla,
    FLASH_MLA_CHUNK: partial(peers.flash_mla, as_chunk=True),
    FLASH_ATTENTION: peers.flash_attention,
}


def mla_variant(heads: int, cache: Tensor) -> Variant:
    return Variant(MLA, heads, cache.itemsize == 1, capability(cache.device))


def mla_kernel(q: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, with_lse: bool) -> str:
    """The name of the kernel that gets such a call."""
    kernels = OWN, *peers.mla_takers(q, cache, slots, with_lse)
    return dispatch.choose(mla_variant(q[0].shape[1], cache), len(slots), kernels)


def sparse_mla(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    with_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """See `reference.sparse_mla`. `q` is the latent and the rotary part."""
    kernel = mla_kernel(q, cache, slots, with_lse)
    out, lse = MLA_KERNELS[kernel](q, cache, slots, lengths, scale)
    if lse is None or not with_lse:
        return out, None
    if kernel != OWN:  # FlashMLA gives +inf for a row with no key
        lse = lse.masked_fill((lengths == 0)[:, None], -torch.inf).contiguous()
    return out.contiguous(), lse
