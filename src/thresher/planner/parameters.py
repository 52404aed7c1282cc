"""The tensors that hold a model's parameters, in a checkpoint and on one GPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from thresher.integers import round_up
from thresher.models.architecture import Architecture
from thresher.models.quantization import MXFP4, WHOLE, Quantization, Scheme
from thresher.models.sublayers import Experts, Layer, Linear, Sublayer, with_weights
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario

# The models whose every pipeline stage has the embeddings and the head, and those before 0.35.
_ENDS_EVERYWHERE = ("cohere", "cohere2", "gemma2", "gemma4_text", "granitemoe", "mixtral", "opt")
_ENDS_ONCE_EVERYWHERE = (
    *("gemma", "gemma3_text", "gpt_neox", "gpt_oss", "granitemoehybrid", "nemotron_h"),
    *("olmo3", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next"),
)

Sizes = tuple[int, ...]
"""The bytes of each of a sublayer's tensors."""


class Packing(NamedTuple):
    """How weights are laid out. The defaults are a checkpoint's, without its zero points."""

    dtype_bytes: int
    wide_zero_points: bool | None = None  # of 16 bits, outside the experts
    mxfp4_steps: tuple[int, int] = (1, 1)  # to which experts pad their width and the hidden size


def _packing(scenario: Scenario) -> Packing:
    own = scenario.hopper_kernels
    steps = (64, 1) if own else (256, 256) if scenario.blackwell else (128, 256)
    return Packing(scenario.dtype_bytes, own, steps)


def scheme_of(quantization: Quantization, layer: int, linear: Linear) -> Scheme | None:
    return quantization.scheme(f"layers.{layer}.{linear.name}") if linear.quantizable else None


def _tensors(linear: Linear, scheme: Scheme | None, packing: Packing) -> Sizes:
    outputs, inputs, copies = linear.outputs, linear.inputs, linear.copies
    if scheme is None:
        return (copies * outputs * inputs * packing.dtype_bytes,)
    scale_bits = scheme.scale_bits
    if scheme.zero_points and packing.wide_zero_points is not None:
        scale_bits += 16 if packing.wide_zero_points and copies == 1 else scheme.bits
    sizes = outputs * inputs * scheme.bits, scheme.scales(outputs, inputs) * scale_bits
    return tuple(copies * bits // 8 for bits in sizes)


def _sublayer_tensors(
    quantization: Quantization, layer: int, sublayer: Sublayer, hidden: int, packing: Packing
) -> Sizes:
    linears, vectors = sublayer.linears(hidden), hidden * packing.dtype_bytes  # the norm before it
    if isinstance(sublayer, Experts):
        routed = sublayer.routed(hidden)
        vectors += sublayer.bias * sum(linear.copies * linear.outputs * 4 for linear in routed)
        if scheme_of(quantization, layer, routed[0]) == MXFP4:
            width, padded = map(round_up, (sublayer.expert.width, hidden), packing.mxfp4_steps)
            wider = replace(sublayer, expert=replace(sublayer.expert, width=width)).routed(padded)
            linears = [linear for linear in linears if linear not in routed] + wider
    matrices = (_tensors(one, scheme_of(quantization, layer, one), packing) for one in linears)
    return sum(matrices, (vectors,))


@lru_cache(maxsize=8)
def _first_alike(model: Architecture, quantization: Quantization) -> list[int]:
    """For each layer, the first one of the same shape and quantization."""
    firsts: dict[object, int] = {}
    alike = []
    for index, layer in enumerate(model.layers):
        linears = (
            linear for sublayer in with_weights(layer) for linear in sublayer.linears(model.hidden)
        )
        schemes = tuple(scheme_of(quantization, index, linear) for linear in linears)
        alike.append(firsts.setdefault((layer, schemes), index))
    return alike


def _inner_tensors(
    model: Architecture,
    quantization: Quantization,
    packing: Packing,
    shards: Sequence[Layer],
    layers: range,
) -> list[Sizes]:
    alike = _first_alike(model, quantization)[layers.start : layers.stop]
    sizes = {
        i: [
            _sublayer_tensors(quantization, i, sublayer, model.hidden, packing)
            for sublayer in with_weights(shards[i])
        ]
        for i in set(alike)
    }
    return [sublayer for i in alike for sublayer in sizes[i]]


def _outer_tensors(
    model: Architecture, quantization: Quantization, packing: Packing, ranks: int
) -> tuple[Sizes, Sizes]:
    """The embeddings and the head, which are divided by vocabulary."""
    table = Linear("lm_head", round_up(model.vocab_size, 64) // ranks, model.embedding_width)
    embeddings = _tensors(table, None, packing)
    if model.model_type == "opt":  # learned positions, and projections to and from the embeddings
        projections = 2 * model.embedding_width * (model.embedding_width != model.hidden)
        rows = model.rope.positions + 2 + projections
        embeddings += (rows * model.hidden * packing.dtype_bytes,)
    return embeddings, () if model.tied else _tensors(
        table, quantization.scheme(table.name), packing
    )


def rest_bytes(model: Architecture, dtype_bytes: int, ranks: int = 1) -> int:
    """Of the weights outside the layers, the embeddings, the head and the tower."""
    linears = model.rest.shard(ranks).linears(model.hidden) if model.rest else []
    return sum(sum(_tensors(linear, None, Packing(dtype_bytes))) for linear in linears)


def stored_bytes(model: Architecture, quantization: Quantization, dtype_bytes: int) -> int:
    """The size of the checkpoint that a config describes."""
    packed, tower = (model, quantization, Packing(dtype_bytes)), model.tower
    inner = _inner_tensors(*packed, model.layers, range(len(model.layers)))
    size = sum(map(sum, [*inner, *_outer_tensors(*packed, ranks=1)]))
    return size + rest_bytes(model, dtype_bytes) + (tower.parameters * dtype_bytes if tower else 0)


def stage_tensors(scenario: Scenario, layers: range) -> list[Sizes]:
    """The language model on one rank of a stage: the embeddings, each sublayer, and the head."""
    model, ranks = scenario.model, scenario.settings.tensor_parallel_size
    kinds = _ENDS_EVERYWHERE + _ENDS_ONCE_EVERYWHERE * (not scenario.release.has(Change.ENDS_ONCE))
    everywhere, last = model.model_type in kinds, layers.stop == len(model.layers)
    has_embeddings = everywhere or not layers.start or (last and model.tied)
    has_head = last or (everywhere and not model.name.startswith("Qwen3_5"))
    packed = model, scenario.quantization, _packing(scenario)
    embeddings, head = _outer_tensors(*packed, ranks)
    inner = _inner_tensors(*packed, scenario.layers, layers)
    return [embeddings * has_embeddings, *inner, head * has_head]


def uneven_split(scenario: Scenario) -> str | None:
    """Why the quantized kernels cannot take this layout's slices, if they cannot."""
    last, hidden = len(scenario.model.layers) - 1, scenario.model.hidden
    for whole, part in zip(scenario.model.layers[last], scenario.layers[last], strict=True):
        for before, linear in zip(whole.linears(hidden), part.linears(hidden), strict=True):
            scheme = scheme_of(scenario.quantization, last, linear)
            # The experts' 4-bit kernels pad a slice, or make its groups smaller.
            if scheme is None or (scheme.bits < 8 and linear.copies > 1):
                continue
            group = scheme.group[1]
            if linear.inputs != before.inputs and group != WHOLE and linear.inputs % group:
                fix = "; --enable-expert-parallel keeps experts whole" * (linear.copies > 1)
                return f"{scheme.name} groups of {group} do not divide {linear.inputs} inputs{fix}"
    return None
