"""Work that a CUDA graph holds, and that the host can leave out of a replay.

A kernel that finds nothing to do still costs a few microseconds in every layer, and a
disabled node a third of one. So a short graph also gets an instance for each side alone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self
from unittest.mock import patch

import torch


class Switch:
    """Its work must be harmless while it is off, since other graphs than ours always run it."""

    def __init__(self, side: str = "") -> None:
        self.on, self.side = True, side
        self.prunes = False  # whether a graph that is captured now is worth more instances

    def run(self, work: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        if graph := SwitchedGraph.capturing:
            first, _ = graph.driver.captured()
            work(*args, **kwargs)
            end, last = graph.driver.captured()
            graph.spans.append((self, first, end, last))
        elif self.on or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            work(*args, **kwargs)


class SwitchedGraph(torch.cuda.CUDAGraph):
    """Each replay follows the switches that ran while it was captured."""

    capturing: ClassVar["SwitchedGraph | None"] = None

    def __new__(cls, keep_graph: bool = True) -> Self:
        return super().__new__(cls, True)  # nodes are named by the graph that they came from

    def __init__(self, keep_graph: bool = True) -> None:
        from thresher.gpu import nodes  # which needs CUDA's bindings

        super().__init__(True)  # type: ignore[call-arg]
        self.driver: Any = nodes
        self.spans: list[tuple[Switch, int, int, list[int]]] = []
        self._nodes: dict[Switch, list[Any]] = defaultdict(list)
        self._on: dict[Switch, bool] = {}
        self._pruned: dict[tuple[bool, ...], Any] = {}  # by the switches that are on

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        super().capture_begin(*args, **kwargs)
        SwitchedGraph.capturing = self

    def capture_end(self) -> None:
        SwitchedGraph.capturing = None
        super().capture_end()
        self.instantiate()
        nodes = self.driver.of(self.raw_cuda_graph()) if self.spans else []
        # The driver lists nodes in the order of their making, but does not promise to.
        if all([int(nodes[end - 1])] == last for _, _, end, last in self.spans):
            for switch, first, end, _ in self.spans:
                self._nodes[switch] += nodes[first:end]
            self._on = dict.fromkeys(self._nodes, True)
        if all(switch.prunes for switch in self._nodes):
            for side in {switch.side for switch in self._nodes}:
                self._prune(side)

    def _prune(self, side: str) -> None:
        others = [n for switch, own in self._nodes.items() if switch.side != side for n in own]
        on = tuple(switch.side == side for switch in self._nodes)
        with suppress(RuntimeError):  # disabling the nodes gives the same results
            self._pruned[on] = self.driver.Pruned(self.raw_cuda_graph(), others)

    def replay(self) -> None:
        if self._pruned and (pruned := self._pruned.get(tuple(s.on for s in self._nodes))):
            return pruned.replay()
        for switch, on in self._on.items():
            if switch.on != on:
                self._on[switch] = switch.on
                self.driver.enable(self.raw_cuda_graph_exec(), self._nodes[switch], switch.on)
        super().replay()


@contextmanager
def switched_graphs() -> Iterator[None]:
    """The graphs that others make meanwhile are of our kind."""
    with patch.object(torch.cuda, "CUDAGraph", SwitchedGraph):
        yield
