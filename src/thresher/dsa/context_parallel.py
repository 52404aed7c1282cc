"""Decode context parallelism: ranks hold a request's keys by turns, and agree on one result."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from thresher.dsa import reference
from thresher.dsa.selection import best
from thresher.paging.tokens import Tokens, slots_of


@dataclass(frozen=True)
class Shard:
    """This rank's part, where each of `world` ranks takes `interleave` positions in its turn."""

    rank: int
    world: int
    interleave: int = 1
    group: "distributed.ProcessGroup | None" = None

    def local_length(self, lengths: Tensor) -> Tensor:
        """How many of the first `lengths` positions are this rank's."""
        size, cycle = self.interleave, self.interleave * self.world
        return lengths // cycle * size + (lengths % cycle - self.rank * size).clamp(0, size)

    def to_local(self, positions: Tensor) -> Tensor:
        """-1 for -1, and for other ranks' positions."""
        owned = (positions >= 0) & (positions // self.interleave % self.world == self.rank)
        return torch.where(owned, self.local_length(positions), -1)

    def to_global(self, indices: Tensor) -> Tensor:
        """Keeps their order, so a tie that is broken locally is broken as on one rank."""
        turn = indices // self.interleave * self.world + self.rank
        return torch.where(indices >= 0, turn * self.interleave + indices % self.interleave, -1)

    def gather(self, own: Tensor) -> list[Tensor]:
        """Every rank must call it, also one that holds no keys."""
        parts = [own.new_empty(own.shape) for _ in range(self.world)]
        distributed.all_gather(parts, own.contiguous(), self.group)
        return parts


def select(
    shard: Shard,
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    tokens: Tokens,
    k: int,
) -> Tensor:
    """`reference.select` over this rank's cache. `tokens` and the result are in whole positions."""
    own = Tokens(tokens.requests, shard.local_length(tokens.visible))
    scores, indices = reference.select(q, weights, cache, page_table, own, k)
    # One collective: the scores travel as their bits, so positions stay exact at any length.
    pairs = torch.stack([scores.view(torch.int32), shard.to_global(indices)])
    bits, positions = torch.cat(shard.gather(pairs), 2)
    return best(bits.view(torch.float32), positions, k)[1]


def sparse_mla(
    shard: Shard, q: Tensor, cache: Tensor, pages: Tensor, positions: Tensor, softmax_scale: float
) -> tuple[Tensor, Tensor]:
    """`reference.sparse_mla` over `select`'s positions, given each token's `pages` on this rank."""
    slots = slots_of(shard.to_local(positions), pages, cache.shape[1])
    out, lse = reference.sparse_mla(q.float(), cache, slots, softmax_scale)
    parts = torch.stack(shard.gather(torch.cat([out, lse[..., None]], -1)))
    outs, lses = parts[..., :-1], parts[..., -1:]
    lse = lses.logsumexp(0)
    return (reference.shares(lses, lse) * outs).sum(0).to(q.dtype), lse[..., 0]
