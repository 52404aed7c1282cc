"""What vLLM reports as a model's weights: all that torch has allocated once the model is loaded."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from thresher.models.sublayers import Attention, Latent, Sublayer
from thresher.planner.allocator import Allocator
from thresher.planner.cache import packs_latents
from thresher.planner.estimate import MIB, Estimate
from thresher.planner.parameters import Sizes, scheme_of, stage_tensors
from thresher.planner.scenario import Scenario

_DEEP_GEMM_BYTES = 32 * MIB
"""A workspace that DeepGEMM allocates as soon as anything might be quantized to FP8."""


class _Table(NamedTuple):
    """RoPE's cosines and sines. Layers with equal tables share one."""

    values: int
    dtype_bytes: int
    scaled: bool = False
    purpose: str = ""


def _tables(scenario: Scenario, sublayer: Sublayer) -> list[_Table]:
    model, rope, kind = scenario.model, scenario.model.rope, scenario.model.model_type
    size, scaled = 4 if kind == "gpt_oss" else scenario.dtype_bytes, rope.kind == "yarn"
    if isinstance(sublayer, Latent):
        table = _Table(rope.rows * sublayer.rope_dim, size, scaled)
        apart = sublayer.indexer and not model.fields.flag("indexer_rope_interleave")
        return [table, table._replace(purpose="indexer")] if apart else [table]
    unrotated = kind == "granitemoehybrid" and model.fields.get("position_embedding_type") != "rope"
    if not isinstance(sublayer, Attention) or unrotated or kind in ("opt", "nemotron_h"):
        return []
    width = model.fields.optional("rotary_dim", int(sublayer.head_dim * rope.rotated_share))
    if sublayer.window and (kind == "gemma3_text" or (kind == "olmo3" and scaled)):
        return [_Table(rope.positions * width, size, purpose="window")]
    return [_Table(rope.rows * width, size, scaled)]


def _in_order(scenario: Scenario, layers: range, tensors: list[Sizes]) -> Iterator[int | _Table]:
    """A table is made after the matrices of the first layer that needs it."""
    tables = {
        id(sublayer): _tables(scenario, sublayer) for sublayer in scenario.sublayers_of(layers)
    }
    sublayers = chain([None], *scenario.layers[layers.start : layers.stop], [None])
    made: list[_Table] = []
    for sublayer, sizes in zip(sublayers, tensors, strict=True):
        new = [table for table in tables.pop(id(sublayer), ()) if table not in made]
        made += new
        yield from sizes
        yield from new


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


def _mla_buffers(scenario: Scenario, layers: range) -> int:
    """Decode multiplies by the up projection, so a quantized one is kept unquantized as well."""
    sublayer = scenario.layers[layers.start][0]
    if not isinstance(sublayer, Latent):
        return 0
    linear = sublayer.up_projection
    copies = sum(scheme_of(scenario.quantization, layer, linear) is not None for layer in layers)
    choices = scenario.batch_tokens * scenario.model.fields.optional("index_topk") * sublayer.sparse
    unpacked = copies * linear.outputs * linear.inputs * scenario.dtype_bytes
    return unpacked + _allocated(4 * choices, sparse_workspace(scenario, sublayer))


def loaded(scenario: Scenario, layers: range) -> Estimate:
    tensors, quantization = stage_tensors(scenario, layers), scenario.quantization
    size = sum(map(sum, tensors))
    beyond = _allocated(*_in_order(scenario, layers, tensors)) - size
    if tower := scenario.tower:  # on every stage
        size += tower.parameters * scenario.dtype_bytes // scenario.settings.tensor_parallel_size
    size = int(size * (scenario.stored_ratio or 1)) + beyond + _mla_buffers(scenario, layers)
    fp8 = scenario.kv_dtype.startswith("fp8") or quantization.has_fp8 or scenario.model.has(Latent)
    if fp8 and (scenario.hopper or scenario.blackwell):
        size += _DEEP_GEMM_BYTES
    # Other kernels pad and repack quantized weights in other ways.
    return Estimate.around(size, 0.99, 1.03 if quantization.quantizes else 1.01)
