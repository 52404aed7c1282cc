"""A GPU backend's memory. `policy.workspace` sizes it."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from thresher.policy.workspace import Sizes


class Workspace:
    """Addresses never change, so a CUDA graph may capture a layer while planning runs outside it.

    A buffer exists only if the rule needs it.
    """

    # The plan, in int32. `plan.cuh` declares the structures.
    totals: Tensor  # a `Totals`
    blocks: Tensor  # [n] `WorkItem`, of prefill
    splits: Tensor  # [n] `WorkItem`, of decode
    probes: Tensor  # [n], block * BLOCK_PROBES + the remainder of its rows, or -1
    left_kv_lens: Tensor  # [requests], `kv_lens` with 0 for the requests that we take
    next_item: Tensor  # [1], from which a persistent grid claims work
    next_split: Tensor  # [1], the same for decode; 0 between kernels
    cuts: Tensor  # a `Cuts`
    arrivals: Tensor  # [requests, teams], splits that have finished; 0 between kernels

    # Scratch, which holds nothing from one layer to the next.
    scores: Tensor  # room for [pass_blocks, num_q_heads, entries]
    lists: Tensor  # as scores: the entries kept, newest first
    counts: Tensor  # [pass_blocks, num_q_heads], the lengths of the lists
    order: Tensor  # [pass_blocks * num_q_heads], the lists in the order to attend to them
    seeds: Tensor  # [probes, num_q_heads, PROBE_ROWS], each voter's reference logit
    voters: Tensor  # [pass_blocks, num_q_heads, voters, head_dim], in the bits of the queries' type
    voter_seeds: Tensor  # [pass_blocks, num_q_heads, voters]
    first_parts: Tensor  # [cut lists + 1], where each one's parts start
    part_outs: Tensor  # [parts, BLOCK_ROWS, head_dim], as `voters`: the output of a part of a list
    part_sums: Tensor  # [parts, BLOCK_ROWS], log2 of its softmax's sum
    partials: Tensor  # [splits, rows, head_dim + tail]: unnormalised output, top logit and sum
    listed: Tensor  # [requests, num_kv_heads, tiles], whether the int4 screen lists a tile
    listed_counts: Tensor  # [splits, num_kv_heads], a list's length at its first split, else 0
    maxima: Tensor  # [requests, rows, tiles / 2], the best logit of each `blasst` tile

    def __init__(self, sizes: Sizes, device: torch.device, share: Self | None = None) -> None:
        """It takes the scratch of `share`, whose layers never run at the same time as its own."""
        self.sizes, self.device, words = sizes, device, sizes.plan_words
        self._narrowed: dict[int, Self] = {}
        plan = torch.zeros(sum(words.values()), dtype=torch.int32, device=device)
        vars(self).update(zip(words, plan.split_with_sizes(list(words.values())), strict=True))
        for name, (shape, dtype) in sizes.scratch.items():
            own = (
                torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                if share is None
                else getattr(share, name)
            )
            setattr(self, name, own)

    def narrowed(self, max_kv_len: int) -> Self:
        """The same buffers under `Sizes.narrowed`."""
        if (keys := self.sizes.line_keys(max_kv_len)) not in self._narrowed:
            self._narrowed[keys] = other = copy(self)
            other.sizes, other._narrowed = self.sizes.narrowed(max_kv_len), {}
        return self._narrowed[keys]
