"""Sets up one case, checks its output and times it."""

import gc
from functools import cache
from importlib import import_module
from typing import Any

import torch

from thresher.bench.timing import steady_ms
from thresher.collect.operators.workload import DEVICE
from thresher.collect.tables import Case


@cache
def _operator(module: str) -> Any:
    operator = import_module(f"{__package__}.{module}")
    gc.freeze()  # or each collection would walk all of vLLM, for longer than a case takes
    return operator


def _timed(prepare: Any, case: Case) -> tuple[list[float], str]:
    with torch.no_grad(), prepare(case) as (calls, kernel_source), torch.inference_mode():
        low, high = calls[0]().aminmax()
        if not -torch.inf < low < high < torch.inf:
            raise ArithmeticError(f"the output runs from {low} to {high}, so it was not timed")
        return steady_ms(calls, DEVICE), kernel_source


def measure(module: str, case: Case) -> tuple[list[float], str]:
    """Samples in milliseconds, and the kernel or backend that vLLM chose."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return _timed(_operator(module).prepare, case)
    finally:
        if DEVICE.type == "cuda":  # a fault surfaces in its own case, and in PyTorch's words
            torch.cuda.synchronize()
