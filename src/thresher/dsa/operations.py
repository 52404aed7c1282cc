"""DSA's operations on any device and rank. Callers have checked their arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thresher.dsa import caches, reference, selection
from thresher.dsa.shard import Shard
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import slots_of, tokens_of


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
        self.shard, self.scratch_bytes, self.plan = shard, scratch_bytes, None
        if device.type == "cuda":
            from thresher.dsa.backends.triton.plan import Plan

            self.plan = Plan(max_tokens, heads, shard, scratch_bytes, device)

    def prepare(
        self, batch: RaggedBatch, num_tokens: int, max_len: int, starts: Sequence[int] = ()
    ) -> None:
        """`max_len` bounds this rank's keys of a request. `starts` is `cu_seqlens_q`, if known."""
        self.batch, self.num_tokens, self.starts = batch, num_tokens, starts
        if self.plan is not None:
            self.plan.fill(batch, num_tokens, max_len)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        indices: Tensor,
        counter: Tensor | None = None,
    ) -> None:
        """Fills `indices` with positions in the whole request, the same on every rank."""
        if self.shard.world == 1:
            return self.select_locally(q, weights, cache, indices, None, counter)
        # One collective: the scores travel as their bits, so positions stay exact at any length.
        pairs = indices.new_empty((2, *indices.shape))
        self.select_locally(q, weights, cache, pairs[1], pairs[0].view(torch.float32), counter)
        pairs[1] = self.shard.to_global(pairs[1])
        merge(self.shard.gather(pairs), indices)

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
        if self.plan is not None:
            from thresher.dsa import device

            return device.select(
                q,
                weights,
                cache,
                self.plan,
                indices,
                best_scores=best_scores,
                counter=counter,
                starts=self.starts,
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
) -> tuple[Tensor, Tensor]:
    """Sparse MLA over those of each token's `positions` that this rank holds.

    `counter` is raised by the tokens that have any.
    """
    if not cache.is_cuda:
        slots = slots_of(shard.to_local(positions), page_table[requests], cache.shape[1])
        if counter is not None:
            counter += (slots >= 0).any(1).sum()
        return reference.sparse_mla(torch.cat(q, -1), cache, slots, scale)
    from thresher.dsa import device
    from thresher.dsa.backends.triton.slots import find_slots

    slots, lengths = find_slots(positions, page_table, requests, cache.shape[1], shard, counter)
    return device.sparse_mla(q, cache, slots, lengths, scale)


def combine(shard: Shard, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over all ranks' keys, from each rank's over its own."""
    parts = torch.stack(shard.gather(torch.cat([out, lse[..., None]], -1)))
    outs, lses = parts[..., :-1], parts[..., -1:]
    lse = lses.logsumexp(0)
    return (reference.shares(lses, lse) * outs).sum(0).to(out.dtype), lse[..., 0]
