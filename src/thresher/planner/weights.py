"""What vLLM reports as a model's weights: all that torch has allocated once the model is loaded."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from thresher.models.architecture import Origin
from thresher.models.quantization import MXFP4
from thresher.models.sublayers import Attention, Compressed, Latent, Sublayer, with_weights
from thresher.planner import lora
from thresher.planner.allocator import Allocator
from thresher.planner.demands import packs_latents
from thresher.planner.estimate import GIB, MIB, Estimate
from thresher.planner.parameters import Sizes, rest_bytes, scheme_of, stage_tensors
from thresher.planner.scenario import Scenario

_DEEP_GEMM_BYTES = 32 * MIB
"""A workspace that DeepGEMM allocates as soon as anything might be quantized to FP8."""

_OPTIONAL_BYTES = 80 * MIB
"""That workspace and RoPE's table. A Llama on vLLM 0.35's Transformers backend has neither."""


class _Table(NamedTuple):
    """RoPE's cosines and sines. Layers with equal tables share one."""

    values: int
    dtype_bytes: int
    scaled: bool = False
    purpose: str = ""


def _tables(scenario: Scenario, sublayer: Sublayer) -> list[_Table]:
    model, rope, kind = scenario.model, scenario.model.rope, scenario.model.model_type
    size, scaled = 4 if kind == "gpt_oss" else scenario.dtype_bytes, rope.kind == "yarn"
    if isinstance(sublayer, Latent) and not model.fields.get("mla_use_nope"):
        table = _Table(rope.rows * sublayer.rope_dim, size, scaled)
        apart = sublayer.indexer and not model.fields.flag("indexer_rope_interleave")
        return [table, table._replace(purpose="indexer")] if apart else [table]
    if isinstance(sublayer, Compressed):
        return [
            _Table(rope.rows * sublayer.rope_dim, 4, scaled, "summaries" * bool(sublayer.ratio))
        ]
    unrotated = kind == "granitemoehybrid" and model.fields.get("position_embedding_type") != "rope"
    if not isinstance(sublayer, Attention) or unrotated or kind in ("opt", "nemotron_h"):
        return []
    width = model.fields.optional("rotary_dim", int(sublayer.head_dim * rope.rotated_share))
    if sublayer.window and (kind == "gemma3_text" or (kind == "olmo3" and scaled)):
        return [_Table(rope.positions * width, size, purpose="window")]
    return [_Table(rope.rows * width, size, scaled)]


def _in_order(
    scenario: Scenario, layers: range, tensors: list[Sizes], shared: Sequence[_Table]
) -> Iterator[int | _Table]:
    """A table that is not `shared` is made after the matrices of the first layer that needs it."""
    tables = {id(one): _tables(scenario, one) for one in scenario.sublayers_of(layers)}
    weighted = map(with_weights, scenario.layers[layers.start : layers.stop])
    made = list(shared)
    for sublayer, sizes in zip(chain([None], *weighted, [None]), tensors, strict=True):
        new = [table for table in tables.pop(id(sublayer), ()) if table not in made]
        made += new
        yield from sizes
        yield from new
    yield from dict.fromkeys(table for table in chain(*tables.values()) if table not in made)


def _make_table(allocator: Allocator, table: _Table) -> None:
    """It is joined from angles, cosines and sines in float32, whose spans later tensors take."""
    halves = [allocator.take(2 * table.values) for _ in range(3 + table.scaled)]
    joined = allocator.take(4 * table.values)
    for half in halves:
        allocator.release(half)
    if table.dtype_bytes < 4:
        allocator.take(table.values * table.dtype_bytes)
        allocator.release(joined)


@lru_cache(maxsize=256)
def _allocated(*items: int | _Table) -> int:
    allocator = Allocator()
    for item in items:
        if isinstance(item, _Table):
            _make_table(allocator, item)
        else:
            allocator.take(item)
    return allocator.allocated


def sparse_workspace(scenario: Scenario, sublayer: Sublayer) -> int:
    """FlashMLA's, for queries and for the latents of long prompts once they are unpacked."""
    if not (isinstance(sublayer, Latent) and packs_latents(scenario, sublayer)):
        return 0
    rows = scenario.batch_tokens * sublayer.num_q_heads + scenario.sparse_prefill_tokens
    return rows * sublayer.latent_width * 2


def _unpacked_bytes(scenario: Scenario, layers: range) -> int:
    """Decode multiplies by MLA's up projection, so a quantized one is kept unquantized as well."""
    latents = ((i, scenario.layers[i][0]) for i in layers)
    linears = ((i, one.up_projection) for i, one in latents if isinstance(one, Latent))
    return sum(
        linear.outputs * linear.inputs * scenario.dtype_bytes
        for i, linear in linears
        if scheme_of(scenario.quantization, i, linear)
    )


def _sparse_buffers(scenario: Scenario, layers: range) -> int:
    first = scenario.layers[layers.start][0]
    if not (isinstance(first, Compressed) or (isinstance(first, Latent) and first.sparse)):
        return 0
    choices = scenario.batch_tokens * scenario.model.fields.optional("index_topk")
    return _allocated(4 * choices, sparse_workspace(scenario, first))


def _model_bytes(scenario: Scenario, layers: range, shared: Sequence[_Table] = ()) -> int:
    tensors, model = stage_tensors(scenario, layers), scenario.model
    size = sum(map(sum, tensors))
    beyond = _allocated(*_in_order(scenario, layers, tensors, shared)) - size
    size += rest_bytes(model, scenario.dtype_bytes, scenario.settings.tensor_parallel_size)
    if tower := scenario.tower:  # on every stage
        size += tower.parameters * scenario.dtype_bytes // scenario.tower_ranks
    beyond += _unpacked_bytes(scenario, layers) + _sparse_buffers(scenario, layers)
    return int(size * (scenario.stored_ratio or 1)) + beyond


def draft_bytes(scenario: Scenario) -> int:
    """On the last stage. Behind a pipeline, a draft cannot share the target's embeddings."""
    if not (scenario.draft and (drafter := scenario.drafter)):
        return 0
    layers, settings = range(len(drafter.layers)), scenario.settings
    if scenario.draft.standalone:
        target = scenario.sublayers_of(scenario.stages[-1])
        return _model_bytes(drafter, layers, [t for one in target for t in _tables(scenario, one)])
    embeddings, *inner, _ = stage_tensors(drafter, layers)
    size = sum(map(sum, inner)) + sum(embeddings) * (settings.pipeline_parallel_size > 1)
    size += rest_bytes(drafter.model, drafter.dtype_bytes, settings.tensor_parallel_size)
    return size + _unpacked_bytes(drafter, layers)


def _offloaded_bytes(scenario: Scenario, layers: range) -> int:
    """Only the layers' own weights move to the host."""
    if not (allowed := scenario.settings.cpu_offload_gb):
        return 0
    inner = sum(map(sum, stage_tensors(scenario, layers)[1:-1])) * (scenario.stored_ratio or 1)
    return int(min(allowed * GIB, inner))


def _spread(scenario: Scenario) -> tuple[float, float]:
    """The ends of the range, as shares. Kernels pad and repack quantized weights in many ways."""
    origin, repacking = scenario.model.origin, 0.02 * scenario.quantization.quantizes
    if MXFP4 in scenario.quantization.schemes and scenario.release.number != (0, 26):
        repacking += 0.04  # the experts' kernel may pad a side to a multiple of 256
    if origin is Origin.FAMILY:
        return 0.99, 1.01 + repacking
    if origin is Origin.VLLM or scenario.stored_ratio:
        return 0.98, 1.03 + repacking
    return 0.93, 1.08 + repacking


def loaded(scenario: Scenario, layers: range) -> Estimate:
    size = _model_bytes(scenario, layers) + lora.slots_bytes(scenario, layers)
    size += draft_bytes(scenario) if layers.stop == len(scenario.layers) else 0
    fp8 = scenario.kv_dtype.startswith("fp8") or scenario.quantization.has_fp8
    if (fp8 or scenario.model.has(Latent)) and (scenario.hopper or scenario.blackwell):
        size += _DEEP_GEMM_BYTES
    offloaded = _offloaded_bytes(scenario, layers)
    value, low, high = Estimate.around(size, *_spread(scenario))
    if scenario.release.number > (0, 26):
        low -= _OPTIONAL_BYTES
    return Estimate(*(max(end - offloaded, 0) for end in (value, low, high)))
