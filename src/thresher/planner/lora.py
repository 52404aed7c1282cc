"""The slots that `--enable-lora` reserves for adapters, which vLLM counts with the weights."""

from thresher.integers import cdiv
from thresher.models.sublayers import Linear, with_weights
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario

_ADAPTS_EMBEDDINGS = (
    *("cohere", "cohere2", "granite", "granitemoe", "granitemoehybrid", "llama", "ministral3"),
    *("mistral", "mixtral", "nemotron_h", "phi3", "qwen3", "qwen3_moe"),
)
_SLICED_BY_INPUTS = ("o_proj", "down_proj", "out_proj")


def _values(linear: Linear, shards: int) -> int:
    """For each unit of rank: a matrix from the inputs for each fused part, and one to the outputs.

    `shards` divides the side that tensor parallelism has left whole.
    """
    inputs, outputs = linear.fused * linear.inputs, linear.outputs
    if linear.name.endswith(_SLICED_BY_INPUTS):
        return linear.copies * (inputs + cdiv(outputs, shards))
    return linear.copies * (cdiv(inputs, shards) + outputs)


def slots_bytes(scenario: Scenario, layers: range) -> int:
    settings, model = scenario.settings, scenario.model
    if not settings.enable_lora:
        return 0
    shards = settings.tensor_parallel_size if settings.fully_sharded_loras else 1
    values = sum(
        _values(linear, shards)
        for layer in scenario.layers[layers.start : layers.stop]
        for sublayer in with_weights(layer)
        for linear in sublayer.linears(model.hidden)
    )
    adapts_ends = not scenario.release.has(Change.NO_EMBEDDING_ADAPTERS)
    if adapts_ends and model.model_type in _ADAPTS_EMBEDDINGS:  # they are whole on every rank
        ends = (not layers.start) + (layers.stop == len(model.layers))
        values += ends * (model.vocab_size + model.hidden)
    return values * settings.max_lora_rank * settings.max_loras * scenario.dtype_bytes
