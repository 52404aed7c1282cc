"""Predicts what a policy gains in a server, from times taken in the engine that calibrated it.

A first token is timed whole. An output token is not, since a server replays it from a CUDA graph
and that engine runs it eagerly. Its attention and the rest of its step are each replayed from
graphs of their own, and added up.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from thresher.calibration.measure import mean, standard_error
from thresher.policy.checkpoint import Policy
from thresher.policy.speed import Gain, Speed

REQUESTS = 1, 8, 32
"""Output tokens are timed for so many requests at once."""

SECONDS = 15
"""No further text is begun that would end later than this."""

SHORT_MS, SHORT_RUNS = 100, 3
"""A first token that comes sooner is timed so many times, and the quickest counts."""

Batch = tuple[int, int]
"""The length of its requests, and their number."""


@runtime_checkable
class Timed(Protocol):
    """An engine that can run as a server does. Times are milliseconds."""

    def serve(self, policy: Policy | None) -> str:
        """From now on skips where a server with `policy` would. Returns the device's name."""

    def first_token_ms(self, prompt: list[int]) -> float:
        """With nothing of `prompt` cached."""

    def attention_ms(
        self, text: list[int], lengths: Sequence[int], requests: Sequence[int]
    ) -> dict[Batch, tuple[float, float]]:
        """Of all layers in a decode step, ours and dense, for the batches that the cache holds."""

    def rest_ms(self, text: list[int], requests: int) -> float | None:
        """Of a decode step without that attention. None if no step has so many requests."""


def _first_tokens(engine: Timed, text: list[int], lengths: Sequence[int]) -> dict[Batch, float]:
    """The longest comes first, where the time to allocate memory matters least."""
    times = {}
    for length in reversed(lengths):
        prompt = text[: length - 1]  # the last place is the new token's
        runs = [engine.first_token_ms(prompt)]
        while min(runs) < SHORT_MS and len(runs) < SHORT_RUNS:
            runs.append(engine.first_token_ms(prompt))
        times[length, 1] = min(runs)
    return times


def _gains(by_text: Mapping[Batch, list[tuple[float, float]]]) -> tuple[Gain, ...]:
    return tuple(
        Gain(
            *batch,
            mean([ms for ms, _ in pairs]),
            mean([dense_ms for _, dense_ms in pairs]),
            standard_error([[dense_ms / ms] for ms, dense_ms in pairs]),
        )
        for batch, pairs in sorted(by_text.items())
    )


def forecasts(
    engine: Timed,
    policy: Policy,
    texts: Sequence[list[int]],
    lengths: Sequence[int],
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Speed]:
    """Each rests on more than the one before, so a failure loses only what was still to come."""
    deadline, texts = clock() + SECONDS, sorted(texts, key=len, reverse=True)
    engine.serve(None)
    dense = _first_tokens(engine, texts[0], lengths)
    device = engine.serve(policy)
    engine.first_token_ms(texts[0][: lengths[-1] // 2])  # loads the kernels
    first, output = (defaultdict[Batch, list[tuple[float, float]]](list) for _ in range(2))
    rest: dict[int, float | None] = {}
    for count, text in enumerate(texts, 1):
        began, reached = clock(), [length for length in lengths if length <= len(text)]
        for batch, ms in _first_tokens(engine, text, reached).items():
            first[batch].append((ms, dense[batch]))
        yield Speed(device, count, _gains(first), _gains(output))
        attention = engine.attention_ms(text, reached, REQUESTS)
        seconds = clock() - began
        for (length, requests), (ms, dense_ms) in attention.items():
            if requests not in rest:
                rest[requests] = engine.rest_ms(text, requests)
            if (shared := rest[requests]) is not None:
                output[length, requests].append((ms + shared, dense_ms + shared))
        yield Speed(device, count, _gains(first), _gains(output))
        if clock() + seconds > deadline:
            return
