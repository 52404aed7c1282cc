"""Memory that is neither weights nor activations: CUDA's own, the runner's, and the graphs."""

from thresher.models.gpus import Links
from thresher.models.sublayers import Attention, Experts, Latent
from thresher.planner.activations import CUBLAS_BYTES, Peak, context_bytes, received_bytes
from thresher.planner.estimate import GIB, MIB, Estimate
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario

_GRAPH_SPLITS = 32
"""Under a graph, FlashAttention 3 keeps this many partial results for each query."""

_SPAN_BYTES = 22 * MIB
"""The first runner captures two graphs, and charges all the others what the second took. That can
include a new span of each of the allocator's two pools."""

_KERNEL_BYTES, _STACK_BYTES = 70 * MIB, 160 * MIB
"""The code of the kernels that a start loads, and their local memory on a large GPU."""

# NCCL allocates for each channel and algorithm that the links allow. vLLM does not size these
# buffers, so they are rates from real starts; that for NVLink without multicast is a judgement.
_COLLECTIVE_BYTES = {
    Links.MULTICAST: Estimate(2 * GIB, 7 * GIB // 4, 5 * GIB // 2),
    Links.NVLINK: Estimate(GIB // 2, 100 * MIB, 3 * GIB // 2),
    Links.PCIE: Estimate(50 * MIB, 0, GIB // 2),
}


def _links(scenario: Scenario) -> Links:
    return scenario.gpu.links if scenario.gpu else Links.MULTICAST


def _replicas(scenario: Scenario) -> int:
    """Those that exchange tokens. The replicas of a dense model never talk to each other."""
    return scenario.settings.data_parallel_size if scenario.model.has(Experts) else 1


def _stack_bytes(scenario: Scenario) -> int:
    """It grows with the number of multiprocessors."""
    large = scenario.gpu is None or scenario.gpu.memory_bytes >= 70 * GIB
    return _STACK_BYTES if large else _STACK_BYTES // 5


def _collectives(scenario: Scenario) -> Estimate:
    """What the first large all-reduce and all-gather allocate, which is in the profiling run.

    Pipeline stages send nothing in that run, so they are charged nothing.
    """
    settings = scenario.settings
    layers = (settings.tensor_parallel_size, settings.decode_context_parallel_size)
    communicators = sum(ranks > 1 for ranks in (*layers, _replicas(scenario)))
    if not communicators:
        return Estimate.exactly(0)
    value, low, high = _COLLECTIVE_BYTES[_links(scenario)]
    if scenario.release.has(Change.ONE_COMMUNICATOR) or scenario.release.first_engine:
        low //= 4
    return Estimate(value, low, high + (communicators - 1) * high // 2)


def _communicates(scenario: Scenario) -> bool:
    settings = scenario.settings
    return settings.tensor_parallel_size * settings.pipeline_parallel_size * _replicas(scenario) > 1


def context(scenario: Scenario) -> int:
    """What exists before vLLM looks at the free memory: CUDA's context, and NCCL's set-up."""
    assert scenario.gpu
    size = min(530 * MIB, scenario.gpu.memory_bytes // 64)
    if _communicates(scenario):
        size += _stack_bytes(scenario) + _collectives(scenario).value // 4
    return size


def runner_buffers(scenario: Scenario, layers: range) -> int:
    """What the model runner allocates for good, outside both loading and profiling."""
    state, last = scenario.batch_tokens * scenario.dtype_bytes, layers.stop == len(scenario.layers)
    size = state * scenario.drafter.model.hidden if scenario.drafter and last else 0
    if not scenario.second_runner:  # it always has room for a batch of embeddings
        return 2 * size + state * scenario.model.hidden
    # A count of each token for each request's penalties, and two masks.
    logits = scenario.batch_requests * scenario.model.vocab_size * last
    return size + received_bytes(scenario, layers) + 4 * logits + 2 * logits // 8


def overhead(scenario: Scenario, layers: range, peak: Peak) -> Estimate:
    """Kernels, NCCL's buffers and, in the releases that charge them, the runner's."""
    has = scenario.release.has
    # NCCL's kernels have claimed the local memory by the time vLLM starts to count.
    kernels = _KERNEL_BYTES + (0 if _communicates(scenario) else _stack_bytes(scenario))
    parts = [Estimate(kernels, 30 * MIB, 400 * MIB), _collectives(scenario)]
    if has(Change.CHARGES_BUFFERS):
        parts.append(Estimate.exactly(runner_buffers(scenario, layers)))
    if has(Change.CHARGES_BUFFERS) and not has(Change.UNSPLIT_PROFILE):
        # A small tensor that stays may lie in a freed activation's span, which is then charged.
        parts.append(Estimate(0, 0, min(max(peak.estimate.value - peak.kept, 0), GIB)))
    return Estimate.total(parts)


def graphs(scenario: Scenario, layers: range) -> Estimate:
    """A pool that all graphs share, and the driver's record of each, which grows with the layers.

    Mixed batches have piecewise graphs. Batches that only decode have whole ones.
    """
    sizes, chosen = scenario.graph_sizes, scenario.compilation
    decoding = scenario.batch_requests * (1 + scenario.draft_tokens)
    mixed = sizes if chosen.piecewise else []
    whole = [size for size in sizes if size <= decoding] if chosen.whole else []
    if not (mixed or whole):
        return Estimate.exactly(0)
    outputs = [
        one.q_width if isinstance(one, Attention) else one.num_q_heads * one.kv_rank
        for one in scenario.sublayers_of(layers)
        if isinstance(one, Attention) or (isinstance(one, Latent) and not one.sparse)
    ]
    queries = min(sizes[-1], decoding) if whole else 0
    partials = queries * max(outputs, default=0) * 4 * _GRAPH_SPLITS * scenario.hopper
    states = max(mixed or whole) * 24 * scenario.model.hidden * scenario.dtype_bytes
    drafter = scenario.drafter if layers.stop == len(scenario.layers) else None
    depths = [len(layers), *([len(drafter.layers)] if drafter else [])]
    # MiB for each graph. Real starts give these rates, since the driver's source is closed.
    records = sum(len(mixed) * max(n / 8, 1) + len(whole) * max(n / 16, 1) for n in depths)
    records *= 1 + scenario.settings.enable_lora  # each size with adapters, and without
    # The first runner takes the larger of its two first captures for the whole pool.
    pool = (sum if scenario.second_runner else max)((partials, CUBLAS_BYTES + states))
    spans = 0
    if drafter and not scenario.second_runner:
        # The draft runs eagerly after each capture, and what it leaves cached is counted too.
        drafting = drafter.sublayers_of(range(len(drafter.layers)))
        latents = (one for one in drafting if isinstance(one, Latent))
        pool += max((context_bytes(drafter, one) for one in latents), default=0)
        spans = max(len(mixed), len(whole)) * _SPAN_BYTES
    value, low, high = Estimate.around(pool + records * MIB, 0.4, 2.5)
    return Estimate(value, low, max(high, value + spans))
