"""`thresher serve` beside `vllm serve`: both run at once on one GPU and are asked in turns."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from thresher.bench.comparison import Comparison, over_turns
from thresher.bench.server import Server
from thresher.calibration.engine import Track
from thresher.policy.rule import Phase

DECODE_TOKENS = 512
"""Enough that the first request still decodes when the last one has been prefilled."""

SHORT_PROMPT, SHORT_OUTPUT, SHORT_REQUESTS = 512, 128, 512
MEDIUM_PROMPT = 16384
NEXT_TURNS, TURN_SIZES = (256, 1024), 64
"""Real turns are rarely of one size twice, so each has up to so many tokens more."""

SHORTEST_HISTORY = 3 * max(NEXT_TURNS)
"""A prompt of no more tokens is not timed with next turns."""

LONG_TURNS = 3
"""Of the cases that take seconds each."""

STEADY_S, MOST_TURNS = 10, 500
"""A quick case gets more turns, until it has taken so long or had so many."""

PASSAGE, COPIES = 64, 16

MIXED_REQUESTS, MIXED_AT_ONCE, MIXED_OUTPUT = 16, 8, 200

Texts = Sequence[list[int]]


class Kind(StrEnum):
    FIRST_TOKEN = "first-token"
    OUTPUT_TOKEN = "output-token"
    NEXT_TURN = "next-turn"
    SHORT = "short"
    MIXED = "mixed"


def _ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def first_token_ms(server: Server, prompt: list[int]) -> float:
    return _ms(lambda: server.complete(prompt=prompt, max_tokens=1))


def next_turn_ms(server: Server, text: list[int], new_tokens: int = 0, turn: int = 0) -> float:
    """To the first token. A call without `new_tokens` puts the history in the prefix cache."""
    first = 1 + turn + new_tokens  # no two turns start alike
    prompt = text[: -max(NEXT_TURNS)] + text[first : first + new_tokens + turn % TURN_SIZES]
    return _ms(lambda: server.complete(prompt=prompt, max_tokens=1, cache_salt="history"))


def mixed_ms(server: Server, texts: Texts, at_once: int) -> float:
    """Prompts of one to eight eighths of the texts' length, in a fixed, scattered order."""
    eighth = len(texts[0]) // 8
    prompts = [texts[i % len(texts)][: eighth * (1 + 3 * i % 8)] for i in range(MIXED_REQUESTS)]
    with ThreadPoolExecutor(at_once) as pool:
        replies = partial(pool.map, lambda p: server.complete(prompt=p, max_tokens=MIXED_OUTPUT))
        return _ms(lambda: list(replies(prompts)))


def repeating(text: list[int]) -> list[int]:
    """It ends in copies of a short passage, with which a model then goes on. Speculation's gain
    depends on what is written, so both servers must write the same."""
    end = len(text) - PASSAGE * COPIES
    return text[:end] + text[end : end + PASSAGE] * COPIES


def output_token_ms(server: Server, prompts: Texts) -> float:
    """Over the time in which all requests decode together. Each has pages of its own, which a
    later turn finds in the prefix cache."""

    def arrivals(number: int, prompt: list[int]) -> list[tuple[float, int]]:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        fields = {"stream_options": usage, "cache_salt": f"request {number}"}
        events = server.stream(prompt=prompt, max_tokens=DECODE_TOKENS, **fields)
        return [(time.perf_counter(), event["usage"]["completion_tokens"]) for event in events]

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [
            np.array(stream).T for stream in pool.map(arrivals, range(len(prompts)), prompts)
        ]
    start, end = max(times[0] for times, _ in streams), min(times[-1] for times, _ in streams)
    if end <= start:
        raise RuntimeError(f"the cache does not hold {len(prompts)} requests; lower --requests")
    tokens = [np.diff(np.interp([start, end], *stream))[0] for stream in streams]
    return 1e3 * (end - start) / statistics.mean(tokens)


def short_requests_ms(server: Server, text: list[int]) -> float:
    starts = np.linspace(0, len(text) - SHORT_PROMPT, SHORT_REQUESTS).astype(int)
    prompts = [text[start : start + SHORT_PROMPT] for start in starts]
    return _ms(lambda: server.complete(prompt=prompts, max_tokens=SHORT_OUTPUT))


class Case(NamedTuple):
    kind: Kind
    name: str
    phase: Phase  # whose tiles are reported
    turns: int
    measure: Callable[[Server, int], float]  # of a server, in a turn
    prepare: Callable[[Server], object] = lambda _: None


def cases(texts: Texts, requests: int, caching: bool, speculation: bool = False) -> list[Case]:
    """Without prefix `caching`, a next turn would only time the whole prompt again."""
    length, at_once = len(texts[0]), min(requests, MIXED_AT_ONCE)

    def first_token(tokens: int) -> Case:
        return Case(
            Kind.FIRST_TOKEN,
            f"first token, {tokens} in",
            Phase.PREFILL,
            max(len(texts), 5),
            lambda server, turn: first_token_ms(server, texts[turn % len(texts)][:tokens]),
        )

    def output_token(count: int, tokens: int = length) -> Case:
        batch = [texts[i % len(texts)][:tokens] for i in range(count)]
        name = f"output token, {count} x {tokens} in"
        if speculation and tokens >= PASSAGE * COPIES:  # a shorter prompt is dense on both sides
            batch, name = list(map(repeating, batch)), f"{name}, repeating"
        return Case(
            Kind.OUTPUT_TOKEN,
            name,
            Phase.DECODE,
            LONG_TURNS,
            lambda server, _: output_token_ms(server, batch),
        )

    def next_turn(tokens: int) -> Case:
        return Case(
            Kind.NEXT_TURN,
            f"next turn, {tokens} new",
            Phase.PREFILL,
            7,
            lambda server, turn: next_turn_ms(server, texts[0], tokens, turn),
            lambda server: next_turn_ms(server, texts[0]),
        )

    short = f"{SHORT_REQUESTS} x {SHORT_PROMPT} in, {SHORT_OUTPUT} out"
    mixed = f"mixed, {MIXED_REQUESTS} of up to {length} in, {MIXED_OUTPUT} out, {at_once} at once"
    return [
        first_token(length),
        output_token(requests),
        Case(
            Kind.SHORT,
            short,
            Phase.PREFILL,
            LONG_TURNS,
            lambda server, _: short_requests_ms(server, texts[0]),
        ),
        *[first_token(MEDIUM_PROMPT)] * (length > 1.5 * MEDIUM_PROMPT),
        *[output_token(1)] * (requests > 1),
        *[output_token(1, SHORT_PROMPT)] * (length > SHORT_PROMPT),
        *(next_turn(tokens) for tokens in NEXT_TURNS if caching and length > SHORTEST_HISTORY),
        Case(
            Kind.MIXED,
            mixed,
            Phase.PREFILL,
            LONG_TURNS,
            lambda server, _: mixed_ms(server, texts, at_once),
        ),
    ]


def in_turn(
    measure: Callable[[Server, int], float], ours: Server, stock: Server, turn: int
) -> tuple[float, float]:
    """Each goes first in every other turn, so that a host whose speed drifts favours neither."""
    if turn % 2:
        peer_ms = measure(stock, turn)
        return measure(ours, turn), peer_ms
    return measure(ours, turn), measure(stock, turn)


def bench_serving(
    ours: Server,
    stock: Server,
    texts: Texts,
    requests: int,
    track: Track,
    kinds: Collection[Kind] = tuple(Kind),
    seconds: int = STEADY_S,
) -> Iterator[Comparison]:
    """Both servers first answer one long request, untimed."""
    for server in (ours, stock):
        server.complete(prompt=texts[0], max_tokens=16)
    possible = cases(texts, requests, stock.caches_prefixes(), stock.speculates())
    for _, name, phase, turns, measure, prepare in (c for c in possible if c.kind in kinds):
        for server in (ours, stock):
            prepare(server)
        before, began = ours.tiles(phase), time.perf_counter()
        pairs = [in_turn(measure, ours, stock, turn) for turn in track(range(turns), name)]
        while len(pairs) < MOST_TURNS and time.perf_counter() < began + seconds:
            pairs.append(in_turn(measure, ours, stock, len(pairs)))
        seen, skipped = np.subtract(ours.tiles(phase), before).tolist()
        yield over_turns(name, pairs, seen, skipped)
