"""Cuts a chunk of a sample into the prefill and the decode steps that it stands for."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from thresher.calibration.samples import Sample, Window
from thresher.paging.batch import RaggedBatch
from thresher.policy.rule import BLOCK_ROWS

MAX_REQUESTS = 512
"""In one of a segment's `calls`, which bounds the kernels' workspace."""


@dataclass(frozen=True)
class Layer:
    """An attention layer, of which this rank holds the query `heads`."""

    index: int
    name: str
    heads: range


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a chunk inside one window: prefill from `start`, decode from `middle`."""

    window: Window
    start: int
    middle: int
    end: int
    pages: Tensor

    def _batch(self, q_lens: list[int], kv_lens: list[int]) -> RaggedBatch:
        table, starts = self.pages.expand(len(q_lens), -1), np.cumsum([0, *q_lens])
        return RaggedBatch(table, self.pages.new_tensor(starts), self.pages.new_tensor(kv_lens))

    @cached_property
    def prefill(self) -> RaggedBatch:
        return self._batch([self.middle - self.start], [self.middle])

    def continues(self, batch: RaggedBatch) -> Tensor | None:
        """As `SparseAttention.plan` takes it. Only a segment with no decode has any that does."""
        if self.middle + BLOCK_ROWS > self.window.decode_start:
            return None
        return torch.ones_like(batch.kv_lens, dtype=torch.bool)

    def steps(self, positions: Tensor) -> RaggedBatch:
        """Each of `positions` as a decode step of its own, all on the same pages."""
        starts = torch.arange(len(positions) + 1, dtype=torch.int32, device=positions.device)
        return RaggedBatch(self.pages.expand(len(positions), -1), starts, (positions + 1).int())

    @cached_property
    def calls(self) -> list[tuple[slice, RaggedBatch]]:
        """The prefill, each decode step and each of the window's `prompts` as a request.

        The rows count from `start`. Only the first call has the prefill before `middle`.
        """
        inside = {end for start, stop in self.window.prompts for end in range(start + 1, stop)}
        steps = range(self.middle + 1, self.end + 1)
        ends = [self.middle, *(end for end in steps if end not in inside or end == self.end)]
        chat = min((start for start, _ in self.window.prompts), default=self.end)
        plain, bounds = bisect_right(ends, max(chat, self.middle)), [self.start, *ends]
        cuts = [*range(0, plain, MAX_REQUESTS), *range(plain, len(ends), MAX_REQUESTS), len(ends)]
        return [
            (
                slice(bounds[first] - self.start, bounds[last] - self.start),
                self._batch(np.diff(bounds[first : last + 1]).tolist(), ends[first:last]),
            )
            for first, last in pairwise(cuts)
            if bounds[first] < bounds[last]
        ]

    @cached_property
    def counted(self) -> tuple[Tensor, RaggedBatch] | None:
        """The rows that are also screened as decode steps, only to be counted, and their batch."""
        own = [p for p in self.window.counted_positions if self.start <= p < self.end]
        if not own:
            return None
        positions = self.pages.new_tensor(own).long()
        return positions - self.start, self.steps(positions)


def segments(sample: Sample, start: int, end: int, pages: Tensor) -> Iterator[Segment]:
    previous = 0
    for window in sample.windows:
        low, high = max(start, previous), min(end, window.length)
        if low < high:
            yield Segment(window, low, min(max(window.decode_start, low), high), high, pages)
        previous = window.length
