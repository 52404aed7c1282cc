"""The driver's calls on the nodes of a CUDA graph."""

import weakref
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from cuda.bindings import driver

from thresher.gpu.launches import current_stream
from thresher.gpu.runtime import checked

KERNEL = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL


def captured() -> tuple[int, list[int]]:
    """How many nodes the current stream's graph has so far, and those that the next will follow."""
    result = driver.cuStreamGetCaptureInfo(current_stream(torch.cuda.current_device()))
    count, (graph, last) = checked(result), result[3:5]
    return checked(driver.cuGraphGetNodes(graph)), [int(node) for node in last[:count]]


def of(graph: int) -> list[Any]:
    return driver.cuGraphGetNodes(graph, checked(driver.cuGraphGetNodes(graph)))[1]


def enable(instance: int, nodes: list[Any], on: bool) -> None:
    """For the launches to come. Only kernels, fills and copies can be disabled, so other nodes
    stay on, such as the allocations that PyTorch's `cudaMallocAsync` backend captures."""
    for node in nodes:
        result = driver.cuGraphNodeSetEnabled(instance, node, on)
        if result[0] != driver.CUresult.CUDA_ERROR_INVALID_VALUE:
            checked(result)


def _edges(ask: Callable[..., Any], node: Any) -> list[tuple[Any, Any]]:
    """Its neighbours on one side, each with the kind of their dependency."""
    count = checked(ask(node))
    return list(zip(*ask(node, count)[1:3], strict=True)) if count else []


def _remove(graph: Any, node: Any) -> None:
    """What followed it then follows what preceded it, as if it had never been launched."""
    before = _edges(driver.cuGraphNodeGetDependencies, node)
    after = _edges(driver.cuGraphNodeGetDependentNodes, node)
    checked(driver.cuGraphDestroyNode(node))
    for (first, _), (second, kind) in product(before, after):
        if checked(driver.cuGraphNodeGetType(first)) != KERNEL:  # only one lets others start early
            kind = driver.CUgraphEdgeData()
        checked(driver.cuGraphAddDependencies(graph, [first], [second], [kind], 1))


class Pruned:
    """An instance of a graph without some of its nodes. The driver refuses a graph that allocates,
    with a RuntimeError."""

    def __init__(self, graph: int, nodes: list[Any]) -> None:
        clone = checked(driver.cuGraphClone(graph))
        try:
            for node in nodes:
                _remove(clone, checked(driver.cuGraphNodeFindInClone(node, clone)))
            self._instance = checked(driver.cuGraphInstantiate(clone, 0))
        finally:
            driver.cuGraphDestroy(clone)
        self._device = torch.cuda.current_device()
        weakref.finalize(self, driver.cuGraphExecDestroy, self._instance)

    def replay(self) -> None:
        checked(driver.cuGraphLaunch(self._instance, current_stream(self._device)))
