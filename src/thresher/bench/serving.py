"""`thresher serve` beside `vllm serve`: both run at once on one GPU and are asked in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from thresher.bench.server import Server
from thresher.calibration.engine import Track
from thresher.policy.rule import Phase

DECODE_TOKENS = 512
"""Enough that the first request still decodes when the last one has been prefilled."""

SHORT_PROMPT, SHORT_OUTPUT, SHORT_REQUESTS = 512, 128, 512

Texts = Sequence[list[int]]


@dataclass(frozen=True)
class Comparison:
    """Median milliseconds. `sparsity` is read from the server's metrics."""

    case: str
    ms: float
    peer_ms: float
    tiles_seen: int
    sparsity: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


def first_token_ms(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    server.complete(prompt=prompt, max_tokens=1)
    return 1e3 * (time.perf_counter() - start)


def output_token_ms(server: Server, prompts: Texts) -> float:
    """Over the time in which all requests decode together."""

    def arrivals(prompt: list[int]) -> list[tuple[float, int]]:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        events = server.stream(prompt=prompt, max_tokens=DECODE_TOKENS, stream_options=usage)
        return [(time.perf_counter(), event["usage"]["completion_tokens"]) for event in events]

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [np.array(stream).T for stream in pool.map(arrivals, prompts)]
    start, end = max(times[0] for times, _ in streams), min(times[-1] for times, _ in streams)
    if end <= start:
        raise RuntimeError(f"the cache does not hold {len(prompts)} requests; lower --requests")
    tokens = [np.diff(np.interp([start, end], *stream))[0] for stream in streams]
    return 1e3 * (end - start) / statistics.mean(tokens)


def short_requests_ms(server: Server, text: list[int]) -> float:
    starts = np.linspace(0, len(text) - SHORT_PROMPT, SHORT_REQUESTS).astype(int)
    prompts = [text[start : start + SHORT_PROMPT] for start in starts]
    start = time.perf_counter()
    server.complete(prompt=prompts, max_tokens=SHORT_OUTPUT)
    return 1e3 * (time.perf_counter() - start)


def bench_serving(
    ours: Server, stock: Server, texts: Texts, requests: int, track: Track
) -> list[Comparison]:
    """Each case is run once on each server before it is timed."""
    length, batch = len(texts[0]), [texts[i % len(texts)] for i in range(requests)]

    def compare(
        case: str, phase: Phase, turns: int, measure: Callable[[Server, int], float]
    ) -> Comparison:
        for server in (ours, stock):
            measure(server, 0)
        before = ours.tiles(phase)
        pairs = [(measure(ours, turn), measure(stock, turn)) for turn in track(range(turns), case)]
        seen, skipped = np.subtract(ours.tiles(phase), before).tolist()
        ms, peer_ms = np.median(pairs, 0).tolist()
        return Comparison(case, ms, peer_ms, seen, skipped / max(seen, 1))

    return [
        compare(
            f"first token, {length} in",
            Phase.PREFILL,
            2 * len(texts),
            lambda server, turn: first_token_ms(server, texts[turn % len(texts)]),
        ),
        compare(
            f"output token, {requests} x {length} in",
            Phase.DECODE,
            1,
            lambda server, _: output_token_ms(server, batch),
        ),
        compare(
            f"{SHORT_REQUESTS} x {SHORT_PROMPT} in, {SHORT_OUTPUT} out",
            Phase.PREFILL,
            9,
            lambda server, _: short_requests_ms(server, texts[0]),
        ),
    ]
