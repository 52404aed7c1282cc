"""Launches that can be repeated for a fraction of what the first one cost the host."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

FUSED = {"enable_fp_fusion": True}
"""For every Triton launch. Unasked, 3.9 warns, and 3.10 is to stop fusing multiply-adds."""

Run = Callable[[], object]
"""Launches on the current stream."""


class Launch(NamedTuple):
    """A kernel with its grid and arguments. It keeps addresses, and no tensor alive."""

    run: Run
    names: Collection[str]
    values: list[Any]
    bind: Callable[[list[Any]], Run]  # for other values, for which the kernel would compile alike


def current_stream(device: int) -> int:
    """Its handle, as Triton gets it: a `torch.cuda.Stream` costs the host as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def address(value: object) -> object:
    """A Triton kernel's argument as its launch holds it."""
    if isinstance(value, tuple) and isinstance(value[0], Tensor):
        return tuple(map(address, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def launch_triton(kernel: Any, grid: tuple[int, int, int], **arguments: Any) -> Launch:
    """Runs a Triton kernel once. `arguments` may include options such as `num_stages`."""
    compiled, names = kernel[grid](**arguments, **FUSED), kernel.arg_names
    values = [arguments[name] for name in names]
    if compiled is None:  # Triton's interpreter has nothing to keep, and needs the tensors

        def bind(values: list[Any]) -> Run:
            return lambda: kernel[grid](*values)

    else:
        values = [address(value) for value in values]
        run, device = compiled[grid], torch.cuda.current_device()

        def bind(values: list[Any]) -> Run:
            return lambda: run(*values, stream=current_stream(device))

    return Launch(bind(values), names, values, bind)
