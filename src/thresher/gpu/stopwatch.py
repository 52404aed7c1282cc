"""Adds up the device's time for pieces of work, without the host's time to launch them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

HEAD_START_CYCLES = 5_000_000
"""The GPU idles for so long before each piece, while the host queues all of it."""


class Stopwatch:
    def __init__(self) -> None:
        self._events: list[list[torch.cuda.Event]] = []
        self._host_ms = 0.0

    @contextmanager
    def running(
        self, device: torch.device, first: Callable[[], object] = lambda: None
    ) -> Iterator[None]:
        """`first` is queued just ahead of the piece, and is not timed."""
        if device.type != "cuda":
            began = time.perf_counter()
            yield
            self._host_ms += 1e3 * (time.perf_counter() - began)
            return
        self._events.append(pair := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
        torch.cuda._sleep(HEAD_START_CYCLES)
        first()
        pair[0].record()
        yield
        pair[1].record()

    def ms(self) -> float:
        for _, end in self._events[-1:]:
            end.synchronize()
        return self._host_ms + sum(start.elapsed_time(end) for start, end in self._events)
