"""Keeps our state out of the memory that vLLM's sleep mode releases."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Made = TypeVar("Made")


def outside_pools(device: torch.device, make: Callable[[], Made]) -> Made:
    """What `make` allocates stays mapped, and keeps its values, while the engine sleeps.

    vLLM builds layers and metadata builders inside pools that it unmaps. A pool takes only the
    allocations of the thread that entered it, so `make` runs on another.
    """

    def run() -> Made:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # which also gives this thread the device's context
            made = make()
            torch.cuda.synchronize()
        return made

    if device.type != "cuda":
        return make()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
