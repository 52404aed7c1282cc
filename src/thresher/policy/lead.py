"""Where our kernels are faster than an engine's dense one, as found by a race between the two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np

from thresher.policy.pace import COLD_HOST, LAYER_WEIGHTS, MARGIN, Costs
from thresher.policy.routing import MIN_PREFILL_BLOCKS, NEVER, Routing
from thresher.policy.rule import BLOCK_ROWS, TILE_KEYS, Phase

STEP_MS = 0.25
"""What it costs the host to plan a step that is unlike the one before. A small model's steps wait
for the host, so our layers together must gain that much."""

FLOPS_PER_MS = 1e12
"""No Hopper GPU is faster."""

MOST_REQUESTS, LONGEST_RACE = 64, 1 << 17
"""Larger batches and longer requests are taken to fare as these do."""

Shortest = list[tuple[int, int]]
"""Rising sizes, each with the shortest length at which we are faster, or NEVER. A size is a chunk's
new tokens in prefill, and the number of requests in decode."""


class Timing(NamedTuple):
    """A layer's attention, in milliseconds."""

    gpu: float
    host: float = 0  # to launch it
    again: float = 0  # to repeat those launches

    def outside_graphs(self, rest_ms: float) -> float:
        """The host launches while the GPU is busy with it, and with the rest of the layer."""
        return max(self.gpu, COLD_HOST * self.host - rest_ms)


Times = Callable[[Phase, int, int], tuple[Timing, Timing]]
"""Ours and the dense kernel's, for a size and a length."""


def _doubling(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(((last - 1) // first).bit_length())), last]


def _graphed_chunks(first: int, last: int) -> list[int]:
    """Half an octave apart, since few sizes would leave the first win far from the last loss. Each
    has one token in its last block, which is our worst case: the block before it is then dense."""
    least = max(first, MIN_PREFILL_BLOCKS * BLOCK_ROWS)
    if last <= least:
        return []
    sizes = (halves * size // 2 + 1 for size in _doubling(least, last) for halves in (2, 3))
    return [*(size for size in sizes if size < last), last]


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


def _costs(timed: Mapping[tuple[Phase, int, int], tuple[Timing, Timing]], tokens: int) -> Costs:
    """The dense kernel's best rates, since a small race leaves the GPU partly idle."""
    scores, keys, hosts, agains = [], [], [], []
    for (phase, size, length), (ours, dense) in timed.items():
        if phase is Phase.DECODE:
            keys.append(dense.gpu / (size * length))
            continue
        rows = min(size, length)
        scores.append(dense.gpu / (rows * (length - rows / 2)))
        hosts += [ours.host] * (size < tokens)
        agains.append(ours.again)
    rates = (min(own, default=0) for own in (scores, keys))
    return Costs(*rates, *(median(own or [0]) for own in (hosts, agains)))


@dataclass(frozen=True)
class Lead:
    prefill: Shortest  # where a chunk alone is worth the host's time to launch our kernels
    prefill_beside: Shortest  # where they run anyway, for another chunk
    decode: Shortest  # where the dense kernel is then spared its launch
    decode_beside: Shortest  # where it runs anyway, for other requests
    prefill_again: Shortest  # where a step's only chunk repeats the launches of an earlier one
    costs: Costs = field(default_factory=Costs)

    @classmethod
    def find(
        cls,
        times: Times,
        routing: Routing,
        limits: tuple[int, int, int],
        most_keys: int,
        layers: int,
        width: int,
        graphed: int = 0,
    ) -> Self:
        """Within `routing`, and the engine's most requests, new tokens and length. No race has over
        `most_keys` keys. `times` are of one of the model's `layers`, whose queries have `width`
        numbers a token. Chunks of up to `graphed` tokens find their tensors in a graph's places."""
        requests, tokens, longest = limits
        timed: dict[tuple[Phase, int, int], tuple[Timing, Timing]] = {}

        def once(phase: Phase, size: int, length: int) -> tuple[Timing, Timing]:
            if (key := (phase, size, length)) not in timed:
                timed[key] = times(*key)
            return timed[key]

        def saved(
            phase: Phase, size: int, length: int, launched: bool, again: bool = False
        ) -> float:
            """Too many keys count as two halves."""
            requests = size if phase is Phase.DECODE else 1
            if requests * length > most_keys:
                half = (size // 2, length) if requests > 1 else (size, length // 2)
                return 2 * saved(phase, *half, launched, again)
            ours, dense = once(phase, size, length)
            if not launched:
                return dense.gpu - MARGIN * ours.gpu
            ours = ours._replace(host=ours.again) if again else ours
            rest_ms = 2 * LAYER_WEIGHTS * width**2 * min(size, length) / FLOPS_PER_MS
            return dense.outside_graphs(rest_ms) - MARGIN * ours.outside_graphs(rest_ms)

        def table(
            phase: Phase, sizes: list[int], beside: bool = False, again: bool = False
        ) -> Shortest:
            def gain(size: int, length: int) -> float:
                if phase is Phase.PREFILL:
                    return saved(phase, size, length, not beside, again) - again * STEP_MS / layers
                launch = once(phase, 1, TILE_KEYS)[1].gpu if beside else 0
                return saved(phase, size, length, False) - STEP_MS / layers - launch

            first = routing.min_length(phase)
            lengths = _doubling(first, max(first, min(longest, LONGEST_RACE)))
            return _shortest(sizes, lengths if phase in routing.phases() else [], gain)

        chunks = _doubling(routing.min_prefill_rows, max(routing.min_prefill_rows, tokens))
        batches = _doubling(1, min(requests, MOST_REQUESTS))
        return cls(
            table(Phase.PREFILL, chunks),
            table(Phase.PREFILL, chunks, beside=True),
            table(Phase.DECODE, batches),
            table(Phase.DECODE, batches, beside=True),
            table(Phase.PREFILL, _graphed_chunks(chunks[0], min(graphed, tokens)), again=True),
            _costs(timed, tokens),
        )

    @cached_property
    def _by_rows(self) -> list[float]:
        """For a step's only chunk, of 1, 2, 3 and more tokens."""
        rows = np.arange(1, self.prefill[-1][0] + 1)
        shortest = _between(self.prefill, rows)
        if again := self.prefill_again:
            graphed = slice(again[0][0] - 1, again[-1][0])
            shortest[graphed] = _between(again, rows[graphed])
        return shortest.tolist()

    def wins_alone(self, rows: int, length: int) -> bool:
        return length >= self._by_rows[min(rows, len(self._by_rows)) - 1]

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
            rows, lengths = q_lens[prefill], kv_lens[prefill]
            won = lengths >= _between(self.prefill, rows)
            if won.any() and not won.all():
                won |= lengths >= _between(self.prefill_beside, rows)
            lost[prefill] = ~won
            others = others or bool(lost.any())
        if np.count_nonzero(decode) and not self.wins_decode(kv_lens[decode].tolist(), others):
            lost |= decode
        return lost
