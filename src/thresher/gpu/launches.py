"""Launches that can be repeated for a fraction of what the first one cost the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Launch = Callable[[], object]
"""Repeats a launch on the current stream. It keeps addresses, and no tensor alive."""


def current_stream(device: int) -> int:
    """Its handle, as Triton gets it: a `torch.cuda.Stream` costs the host as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def _address(value: object) -> object:
    if isinstance(value, tuple) and isinstance(value[0], Tensor):
        return tuple(map(_address, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def launch_triton(kernel: Any, grid: tuple[int, int, int], **arguments: Any) -> Launch:
    """Runs a Triton kernel once. `arguments` may include options such as `num_stages`."""
    compiled = kernel[grid](**arguments)
    if compiled is None:  # Triton's interpreter has nothing to keep
        return lambda: kernel[grid](**arguments)
    values = [arguments[name] for name in kernel.arg_names]
    values = [_address(value) for value in values]
    run, device = compiled[grid], torch.cuda.current_device()
    return lambda: run(*values, stream=current_stream(device))
