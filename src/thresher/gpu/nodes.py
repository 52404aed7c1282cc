"""The driver's calls on the nodes of a CUDA graph."""

from typing import Any

import torch
from cuda.bindings import driver

from thresher.gpu.launches import current_stream
from thresher.gpu.runtime import checked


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
