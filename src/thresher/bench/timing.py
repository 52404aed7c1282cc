"""Times competitors in turns, so that all meet the same clocks, or one operator on its own."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROUNDS = 3
FLUSH_BYTES = 256 << 20
"""Several times any GPU's L2, which is emptied before each run."""

GRAPH_MS, EAGER_MS = 0.5, 10.0
"""Against this much work, the launch of a graph, and of kernels one by one, is negligible."""


def graphed(run: Callable[[], object]) -> Callable[[], object]:
    """`run` captured in a CUDA graph, as an engine runs decode."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _times(
    run: Callable[[], object], repeats: int, device: torch.device, flush_bytes: int = FLUSH_BYTES
) -> list[float]:
    if device.type != "cuda":
        marks = [time.perf_counter()]
        for _ in range(repeats):
            run()
            marks.append(time.perf_counter())
        return [1e3 * (end - start) for start, end in zip(marks, marks[1:], strict=False)]  # noqa: RUF007
    flush = torch.empty(flush_bytes, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) for start, end in events]


def median_ms(
    runs: Sequence[Callable[[], object]],
    device: torch.device,
    budget_ms: float = 150.0,
    *,
    in_graphs: bool = False,
) -> list[float]:
    """The median milliseconds of each, from about `budget_ms` of warm runs apiece."""
    runs = [graphed(run) for run in runs] if in_graphs else runs
    repeats = [
        max(1, min(100, int(budget_ms / ROUNDS / min(_times(run, 2, device))))) for run in runs
    ]
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for own, run, count in zip(times, runs, repeats, strict=True):
            own += _times(run, count, device)
    return [statistics.median(own) for own in times]


def steady_ms(
    calls: Sequence[Callable[[], object]], device: torch.device, budget_ms: float = 40.0
) -> list[float]:
    """Samples of the milliseconds per call, with `calls` back to back as a model's layers are.

    L2 is not emptied. To keep data out of it, pass calls that each have their own.
    """
    laps = 1

    def all_laps() -> None:
        for call in [*calls] * laps:
            call()

    def quickest(run: Callable[[], object]) -> float:
        return min(_times(run, 2, device, 0))

    run: Callable[[], object] = all_laps
    ms = quickest(run)
    if device.type == "cuda" and ms < EAGER_MS * len(calls):
        ms = quickest(run := graphed(all_laps))
        if ms < GRAPH_MS:
            laps = math.ceil(GRAPH_MS / ms)
            ms = quickest(run := graphed(all_laps))
    # The first sample starts on an idle GPU, and so includes the launch.
    _, *samples = _times(run, 1 + max(5, min(50, int(budget_ms / ms))), device, 0)
    return [sample / (laps * len(calls)) for sample in samples]
