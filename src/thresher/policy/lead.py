"""Where our kernels are faster than an engine's dense one, as found by a race between the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from thresher.policy.routing import NEVER, Routing
from thresher.policy.rule import TILE_KEYS, Phase

MARGIN = 1.05
"""Our time counts so many times, since real lists are less even than a race's."""

STEP_MS = 0.25
"""What it costs the host to plan a decode step that is unlike the one before. With drafts that may
be every step, so our layers together must then gain that much."""

MOST_REQUESTS, LONGEST_RACE = 64, 1 << 17
"""Larger batches and longer requests are taken to fare as these do."""

Shortest = list[tuple[int, int]]
"""Rising sizes, each with the shortest length at which we are faster, or NEVER. A size is a chunk's
new tokens in prefill, and the number of requests in decode."""

Times = Callable[[Phase, int, int], tuple[float, float]]
"""Our time and the dense kernel's, for a size and a length."""


def _doubling(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(((last - 1) // first).bit_length())), last]


def _shortest(
    sizes: Sequence[int], lengths: Sequence[int], gain: Callable[[int, int], float]
) -> Shortest:
    """Gains grow with size and with length, so each size starts where the one before it lost."""
    found, best, left = [], NEVER, list(lengths)
    for size in sizes:
        won = None
        while left:
            if (own := gain(size, left[-1])) > 0:
                best = left.pop()
                won = best, own
            else:
                if won:
                    best = round(float(np.interp(0, (own, won[1]), (left[-1], won[0]))))
                break
        found.append((size, best))
    return found


def _between(table: Shortest, sizes: Any) -> Any:
    """The shortest lengths for any sizes, less half a token against rounding."""
    return np.exp(np.interp(np.log(sizes), *np.log(table).T)) - 0.5


@dataclass(frozen=True)
class Lead:
    prefill: Shortest
    decode: Shortest  # where the dense kernel is then spared its launch
    decode_beside: Shortest  # where it runs anyway, for other requests

    @classmethod
    def find(
        cls,
        times: Times,
        routing: Routing,
        limits: tuple[int, int, int],
        most_keys: int,
        layers: int,
    ) -> Self:
        """Within `routing`, and the engine's most requests, new tokens and length. No race has over
        `most_keys` keys. `times` are of one of the model's `layers`."""
        (requests, tokens, longest), times = limits, cache(times)

        def saved(phase: Phase, size: int, length: int) -> float:
            """Too many keys count as two halves."""
            requests = size if phase is Phase.DECODE else 1
            if requests * length > most_keys:
                half = (size // 2, length) if requests > 1 else (size, length // 2)
                return 2 * saved(phase, *half)
            ours, dense = times(phase, size, length)
            return dense - MARGIN * ours

        def table(phase: Phase, sizes: list[int], beside: bool = False) -> Shortest:
            def gain(size: int, length: int) -> float:
                speculates = phase is Phase.DECODE and routing.max_decode_rows > 1
                planning = STEP_MS / layers if speculates else 0
                launch = times(phase, 1, TILE_KEYS)[1] if beside else 0
                return saved(phase, size, length) - planning - launch

            first = routing.min_length(phase)
            lengths = _doubling(first, max(first, min(longest, LONGEST_RACE)))
            return _shortest(sizes, lengths if phase in routing.phases() else [], gain)

        rows = routing.min_prefill_rows
        batches = _doubling(1, min(requests, MOST_REQUESTS))
        return cls(
            table(Phase.PREFILL, _doubling(rows, max(rows, tokens))),
            table(Phase.DECODE, batches),
            table(Phase.DECODE, batches, beside=True),
        )

    @cached_property
    def _by_count(self) -> list[list[float]]:
        """`decode` and `decode_beside` for 1, 2, 3 and more requests, since every step asks."""
        counts = np.arange(1, MOST_REQUESTS + 1)
        return [_between(table, counts).tolist() for table in (self.decode, self.decode_beside)]

    def shortest_decode(self, requests: int, beside: bool = False) -> float:
        """The mean length from which we win. It never rises with `requests`."""
        return self._by_count[beside][min(requests, MOST_REQUESTS) - 1]

    def wins_decode(self, lengths: list[int], beside: bool) -> bool:
        return sum(lengths) >= len(lengths) * self.shortest_decode(len(lengths), beside)

    def loses(self, q_lens: Any, kv_lens: Any, prefill: Any, decode: Any, others: bool) -> Any:
        """Of a step's requests that are ours in either phase, those that the dense kernel should
        take. `others` is whether it has any already. Decode's go together."""
        lost = prefill.copy()
        if np.count_nonzero(prefill):
            lost[prefill] = kv_lens[prefill] < _between(self.prefill, q_lens[prefill])
            others = others or bool(lost.any())
        if np.count_nonzero(decode) and not self.wins_decode(kv_lens[decode].tolist(), others):
            lost |= decode
        return lost
