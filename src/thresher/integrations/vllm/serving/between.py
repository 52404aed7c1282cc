"""Times the host between one layer's attention and the next, in vLLM's own warm-up runs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median_low
from typing import Any
from unittest.mock import patch


def _runs_without_graphs() -> bool:
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context

    return get_forward_context().cudagraph_runtime_mode is CUDAGraphMode.NONE


class Between:
    def __init__(self) -> None:
        self._gaps: list[tuple[float, int]] = []
        self._last: tuple[float, int] | None = None  # when which layer's attention ended

    @contextmanager
    def timing(self, impls: Mapping[int, Any]) -> Iterator[None]:
        """`impls` are by layer. Later steps run no code of this class."""
        with ExitStack() as stack:
            for index, impl in impls.items():
                timed = partial(self._forward, index, impl.forward)
                stack.enter_context(patch.object(impl, "forward", timed))
            yield

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        now = time.perf_counter()
        if self._last and index > self._last[1]:
            self._gaps.append((1e3 * (now - self._last[0]), index - self._last[1]))
        output = forward(*args, **kwargs)
        self._last = (time.perf_counter(), index) if _runs_without_graphs() else None
        return output

    def usual(self) -> tuple[float, int] | None:
        """Milliseconds, and the model's layers in them. A median leaves out what was compiled."""
        return median_low(self._gaps) if self._gaps else None
