"""Decides by measurement, for each number of tokens, whether our kernel or a peer's gets a call."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.errors import first_line

OWN, DEEP_GEMM, FLASH_ATTENTION = "Thresher", "DeepGEMM", "FlashAttention 3"
FLASH_MLA, FLASH_MLA_CHUNK = "FlashMLA", "FlashMLA as one chunk"
"""Over an FP8 cache, FlashMLA takes the tokens as a request each or as one request."""

DECODE_LOGITS, PREFILL_LOGITS, MLA = "decode logits", "prefill logits", "MLA"

Run = Callable[[], Tensor]
logger = logging.getLogger("vllm.thresher")


class Variant(NamedTuple):
    """Calls that differ only in their numbers of tokens and keys."""

    operation: str
    heads: int
    fp8: bool
    capability: int


slowdowns: dict[Variant, dict[int, dict[str, float]]] = {}
"""By rising number of tokens, each kernel's time over the best, at its worst measured length."""


def choose(variant: Variant, tokens: int, kernels: Collection[str]) -> str:
    """Of `kernels`, the one that loses least at the measured sizes on either side of `tokens`."""
    if not (table := slowdowns.get(variant)):
        return OWN
    sizes = list(table)
    above = min(bisect_left(sizes, tokens), len(sizes) - 1)
    below = max(above - 1, 0) if tokens < sizes[above] else above
    first, second = table[sizes[below]], table[sizes[above]]
    usable = (name for name in first if name in kernels and name in second)
    return min(usable, key=lambda name: max(first[name], second[name]), default=OWN)


def _milliseconds(run: Callable[[], object]) -> float:
    """In a graph, so that the host's time does not count."""
    from triton.testing import do_bench

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    return do_bench(graph.replay, warmup=1, rep=4, return_mode="median")


def measure(
    variant: Variant,
    trials: Iterable[tuple[int, Mapping[str, Run]]],
    agree: Callable[[Tensor, Tensor], bool],
) -> None:
    """Times trials, each a number of tokens and every kernel's call. A peer that fails, or gives
    another result than ours, gets no call of this variant."""
    table: dict[int, dict[str, float]] = {}
    dropped: set[str] = set()
    for tokens, runs in trials:
        own, times = runs[OWN]().clone(), {OWN: _milliseconds(runs[OWN])}
        for name in [name for name in runs if name not in (OWN, *dropped)]:
            try:
                if not agree(runs[name](), own):
                    raise RuntimeError("it gives another result")
                times[name] = _milliseconds(runs[name])
            except Exception as error:
                dropped.add(name)
                logger.warning(
                    "DSA's %s will not go to %s: %s", variant.operation, name, first_line(error)
                )
        worst, best = table.setdefault(tokens, {}), min(times.values())
        worst |= {name: max(ms / best, worst.get(name, 1.0)) for name, ms in times.items()}
    slowdowns[variant] = {
        tokens: {name: ratio for name, ratio in table[tokens].items() if name not in dropped}
        for tokens in sorted(table)
    }


def describe(variant: Variant) -> str:
    """Which kernel was fastest at which numbers of tokens."""
    table = slowdowns[variant]
    spans = groupby(table, lambda tokens: choose(variant, tokens, table[tokens]))
    winners = ", ".join(f"{name} from {next(sizes)}" for name, sizes in spans)
    return f"{variant.operation} with {variant.heads} heads, by tokens: {winners}"
