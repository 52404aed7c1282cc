"""torch's CUDA allocator as it is set while vLLM loads a model.

It counts a whole span as allocated where it did not split off the rest. For a model of under a
gigabyte, that is a few percent.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

from thresher.integers import round_up
from thresher.planner.estimate import MIB

_SMALL = MIB
"""Tensors up to this size have a pool of their own, and a rest up to this size is not split off."""

_SEGMENT = 20 * MIB
"""Tensors of under half of this share a segment. Those of this size and more split no span."""


class Span(NamedTuple):
    size: int
    address: int


class Allocator:
    def __init__(self) -> None:
        self.allocated = 0
        self._free: list[Span] = []  # by size
        self._end = 0

    def _best_fit(self, size: int) -> Span:
        """The smallest free span that may be used, or else a new segment."""
        index = bisect_left(self._free, (size, 0))
        limit = size + _SEGMENT if size >= _SEGMENT else _SEGMENT
        if index < len(self._free) and self._free[index].size < limit:
            return self._free.pop(index)
        segment = Span(_SEGMENT if size < _SEGMENT // 2 else round_up(size, 2 * MIB), self._end)
        self._end += segment.size + 1  # no two segments touch
        return segment

    def take(self, size: int) -> Span:
        span = Span(size, -1) if size <= _SMALL else self._best_fit(size)
        if size < _SEGMENT and span.size - size > _SMALL:
            insort(self._free, Span(span.size - size, span.address + size))
            span = Span(size, span.address)
        self.allocated += span.size
        return span

    def release(self, span: Span) -> None:
        self.allocated -= span.size
        if span.size <= _SMALL:
            return
        for other in [*self._free]:
            if (
                other.address + other.size == span.address
                or span.address + span.size == other.address
            ):
                self._free.remove(other)
                span = Span(span.size + other.size, min(span.address, other.address))
        insort(self._free, span)
