"""Times work as an engine runs decode: replayed from a CUDA graph, with no Python in between."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from thresher.gpu.stopwatch import Stopwatch
from thresher.gpu.switches import SwitchedGraph

REPLAYS = 3


def replay_ms(
    run: Callable[[], object],
    device: torch.device,
    capturing: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> float:
    """Of one warm run. `capturing` surrounds the capture. A CPU runs the work as it is."""
    run()
    replay, stopwatch = run, Stopwatch()
    if device.type == "cuda":
        graph = SwitchedGraph()
        # An engine's other threads may call CUDA meanwhile.
        with capturing(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        replay = graph.replay
        replay()  # the first one also uploads the graph
    with stopwatch.running(device):
        for _ in range(REPLAYS):
            replay()
    return stopwatch.ms() / REPLAYS
