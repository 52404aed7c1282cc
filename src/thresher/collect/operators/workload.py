"""What an operator's `prepare` gives the worker to time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from thresher.integers import cdiv

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
MAX_COPIES = 8


class Workload(NamedTuple):
    calls: Sequence[Callable[[], torch.Tensor]]  # alike, and timed in turns
    kernel_source: str


def copies(nbytes: int) -> int:
    """How many copies of this much data push each other out of L2, as a model's layers do."""
    if DEVICE.type != "cuda":
        return 1
    return min(MAX_COPIES, cdiv(2 * torch.cuda.get_device_properties(DEVICE).L2_cache_size, nbytes))
