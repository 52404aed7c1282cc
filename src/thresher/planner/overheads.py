"""Memory that is neither weights nor activations: CUDA's own, the runner's, and the graphs."""

from thresher.models.graphs import sizes
from thresher.models.sublayers import Attention, Experts, Latent
from thresher.planner.activations import CUBLAS_BYTES
from thresher.planner.estimate import GIB, MIB, Estimate
from thresher.planner.scenario import Scenario

_GRAPH_SPLITS = 32
"""Under a graph, FlashAttention 3 keeps this many partial results for each query."""


def context(scenario: Scenario) -> int:
    """CUDA's context, which exists before vLLM looks at what is free. It grows with the GPU."""
    assert scenario.gpu
    return min(530 * MIB, scenario.gpu.memory_bytes // 64)


def overhead(scenario: Scenario) -> Estimate:
    """Kernels, their local memory and NCCL's buffers; from 0.35 on, the runner's buffers too."""
    large = scenario.gpu is None or scenario.gpu.memory_bytes >= 70 * GIB
    parts = [Estimate((230 if large else 100) * MIB, 30 * MIB, 400 * MIB)]
    replicas = 1 if scenario.model.has(Experts) else scenario.settings.data_parallel_size
    if scenario.settings.gpus > replicas:  # those of a dense model never talk to each other
        parts.append(Estimate(GIB // 2, 0, 2 * GIB))
    if scenario.release.measures:  # a count of each token for each request's penalties, two masks
        logits = scenario.batch_requests * scenario.model.vocab_size
        parts.append(Estimate.exactly(4 * logits + 2 * logits // 8))
    return Estimate.total(parts)


def graphs(scenario: Scenario, layers: range) -> Estimate:
    """A pool that all graphs share, and the driver's record of each, which grows with the layers.

    Mixed batches have piecewise graphs. Batches that only decode have whole ones.
    """
    mixed = scenario.graph_tokens
    if not mixed:
        return Estimate.exactly(0)
    decoding = min(mixed, scenario.batch_requests)
    outputs = [
        sublayer.q_width
        if isinstance(sublayer, Attention)
        else sublayer.num_q_heads * sublayer.kv_rank
        for sublayer in scenario.sublayers_of(layers)
        if isinstance(sublayer, Attention) or (isinstance(sublayer, Latent) and not sublayer.sparse)
    ]
    partials = decoding * max(outputs, default=0) * 4 * _GRAPH_SPLITS * scenario.hopper
    states = mixed * 24 * scenario.model.hidden * scenario.dtype_bytes
    # MiB for each graph. Real starts give these rates, since the driver's source is closed.
    records = len(sizes(mixed, scenario.chunk_graphs)) * max(len(layers) / 8, 1)
    records += len(sizes(decoding, scenario.chunk_graphs)) * max(len(layers) / 16, 1)
    # The first runner takes the larger of its two first captures for the whole pool.
    pool = (sum if scenario.second_runner else max)((partials, CUBLAS_BYTES + states))
    return Estimate.around(pool + records * MIB, 0.4, 2.5)
