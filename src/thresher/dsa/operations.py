"""DSA's operations on any device and rank. Callers have checked their arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thresher.dsa import caches, reference, selection
from thresher.dsa.shard import Shard
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import slots_of, tokens_of

MERGE_BYTES = reference.SCRATCH_BYTES
"""The same on every rank, as it decides how many collectives a step has."""


def topk(scores: Tensor, indices: Tensor, **options: Tensor) -> None:
    """See `selection.fill_best`."""
    if not scores.is_cuda:
        return selection.fill_best(scores, indices, **options)
    from thresher.dsa import device

    device.topk(scores, indices, **options)


def write_index_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    if not cache.is_cuda:
        return caches.write_index_keys(cache, slots, keys)
    from thresher.dsa.backends.triton import writes

    writes.write_index_keys(cache, slots, keys)


def write_latents(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    if not cache.is_cuda:
        return caches.write_latents(cache, slots, rows)
    from thresher.dsa.backends.triton import writes

    writes.write_latents(cache, slots, rows)


def quantise_queries(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    if not q.is_cuda:
        return caches.quantise_queries(q, weights)
    from thresher.dsa.backends.triton import writes

    return writes.quantise_queries(q, weights)


def merge(pairs: Sequence[Tensor], indices: Tensor) -> None:
    """Fills `indices` from each rank's `[2, tokens, k]`: its scores' bits and their positions."""
    bits, positions = torch.cat(list(pairs), 2)
    topk(bits.view(torch.float32), indices, labels=positions)


class Indexer:
    """Chooses keys for batches of up to `max_tokens`. One `prepare` serves all layers."""

    def __init__(
        self,
        max_tokens: int,
        heads: int,
        device: torch.device,
        shard: Shard,
        scratch_bytes: int = reference.SCRATCH_BYTES,
    ) -> None:
        self.shard, self.scratch_bytes, self.scorer = shard, scratch_bytes, None
        if device.type == "cuda":
            from thresher.dsa.backends.triton.plan import Plan
            from thresher.dsa.scorer import Scorer

            self.scorer = Scorer(Plan(max_tokens, heads, shard, scratch_bytes, device))

    def prepare(
        self,
        batch: RaggedBatch,
        num_tokens: int,
        max_len: int,
        starts: Sequence[int] = (),
        one_each: bool = False,
    ) -> None:
        """`max_len` bounds this rank's keys of a request. DeepGEMM needs the host to know the
        batch: `starts`, which is `cu_seqlens_q`, or that token i is of request i (`one_each`)."""
        self.batch, self.num_tokens = batch, num_tokens
        if self.scorer is not None:
            self.scorer.plan.fill(batch, num_tokens, max_len)
            self.scorer.prepare(starts, one_each)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        indices: Tensor,
        counter: Tensor | None = None,
    ) -> None:
        """Fills `indices` with positions in the whole request, the same on every rank.

        Rows past the step's tokens are neither read nor written.
        """
        q, weights, indices = (rows[: self.num_tokens] for rows in (q, weights, indices))
        if self.shard.world == 1:
            return self.select_locally(q, weights, cache, indices, None, counter)
        # The scores travel as their bits, so positions stay exact at any length.
        pairs = indices.new_empty((2, *indices.shape))
        self.select_locally(q, weights, cache, pairs[1], pairs[0].view(torch.float32), counter)
        # All ranks' pairs are held twice, as gathered and as joined.
        step = max(1, MERGE_BYTES // (2 * self.shard.world * pairs[:, 0].nbytes))
        for own, rows in zip(pairs.split(step, 1), indices.split(step), strict=True):
            own[1] = self.shard.to_global(own[1])
            merge(self.shard.gather(own), rows)

    def select_locally(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        indices: Tensor,
        best_scores: Tensor | None = None,
        counter: Tensor | None = None,
    ) -> None:
        """Among this rank's keys. `counter` is raised by the tokens that see any."""
        if self.scorer is not None:
            from thresher.dsa import device

            return device.select(
                q, weights, cache, self.scorer, indices, best_scores=best_scores, counter=counter
            )
        tokens = tokens_of(self.batch, self.num_tokens)
        tokens = tokens._replace(visible=self.shard.local_length(tokens.visible))
        table, k = self.batch.page_table, indices.shape[1]
        scores, indices[:] = reference.select(
            q, weights, cache, table, tokens, k, scratch_bytes=self.scratch_bytes
        )
        if best_scores is not None:
            best_scores.copy_(scores)
        if counter is not None:
            counter += (tokens.visible > 0).sum()


def attend_locally(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    page_table: Tensor,
    requests: Tensor,
    positions: Tensor,
    scale: float,
    shard: Shard,
    counter: Tensor | None = None,
    with_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Sparse MLA over those of each token's `positions` that this rank holds.

    `counter` is raised by the tokens that have any.
    """
    if not cache.is_cuda:
        slots = slots_of(shard.to_local(positions), page_table[requests], cache.shape[1])
        if counter is not None:
            counter += (slots >= 0).any(1).sum()
        out, lse = reference.sparse_mla(torch.cat(q, -1), cache, slots, scale)
        return out, lse if with_lse else None
    from thresher.dsa import device
    from thresher.dsa.backends.triton.slots import find_slots

    slots, lengths = find_slots(positions, page_table, requests, cache.shape[1], shard, counter)
    return device.sparse_mla(q, cache, slots, lengths, scale, with_lse)


def combine(shard: Shard, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over all ranks' keys, from each rank's over its own."""
    parts = torch.stack(shard.gather(torch.cat([out, lse[..., None]], -1)))
    outs, lses = parts[..., :-1], parts[..., -1:]
    lse = lses.logsumexp(0)
    return (reference.shares(lses, lse) * outs).sum(0).to(out.dtype), lse[..., 0]
