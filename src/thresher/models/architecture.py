"""Everything in a model's config.json that takes up GPU memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from thresher.errors import ThresherError
from thresher.models.config import ModelConfig
from thresher.models.families import FAMILIES, MULTIMODAL, Family
from thresher.models.fields import Fields
from thresher.models.rope import Rope, read_rope
from thresher.models.sublayers import Layer, Sublayer
from thresher.models.vision import Tower
from thresher.validation import named

_MAY_BE_NULL = ("sliding_window", "attention_chunk_size", "max_window_layers")


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    model_type: str  # of the language model
    hidden: int
    embedding_width: int
    vocab_size: int
    tied: bool
    layers: tuple[Layer, ...]  # equal ones are one object
    rope: Rope
    tower: Tower | None
    fields: Fields

    @cached_property
    def distinct_layers(self) -> list[Layer]:
        return list(dict.fromkeys(self.layers))

    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.distinct_layers for sublayer in layer]

    def has(self, kind: type) -> bool:
        return any(isinstance(sublayer, kind) for sublayer in self.sublayers())


def _name(document: Fields) -> str:
    """As in vLLM, the `model_type` decides only where no architecture is listed."""
    if listed := document.read("architectures", list[str] | str):
        name = listed if isinstance(listed, str) else listed[0]
    else:
        types = {known.model_type: name for name, known in (FAMILIES | MULTIMODAL).items()}
        model_type = document.require("model_type", str)
        name = types.get(model_type, model_type)
    if name not in FAMILIES and name not in MULTIMODAL:
        raise ThresherError(f"the architecture {name} cannot be sized")
    return name


def _fields(values: dict[str, Any], family: Family) -> Fields:
    """A null stands for the default, unless that is a size: then it could mean either."""
    defaults = {
        name: default
        for name, default in family.defaults.items()
        if name not in values or (values[name] is None and type(default) is not int)
    }
    fields = Fields(values | defaults)
    sizes = [name for name, default in family.defaults.items() if type(default) is int]
    for name in sizes + ["num_key_value_heads"] * (not family.mha_by_default):
        if name not in _MAY_BE_NULL:
            fields.size(name, low=0)
    return fields


def read_architecture(config: ModelConfig) -> Architecture:
    document = config.document
    with named(f"the config of {config.name}"):
        name = _name(Fields(document))
        wrapper = MULTIMODAL.get(name)
        family = wrapper.language_model if wrapper else FAMILIES[name]
        if config.text.get("model_type") == "ministral3":
            family = FAMILIES["Ministral3ForCausalLM"]
        outer = {
            key: document[key] for key in ["tie_word_embeddings"] if document.get(key) is not None
        }
        fields = _fields(config.text | outer, family)
        hidden = fields.size("hidden_size")
        distinct: dict[Layer, Layer] = {}
        layers = tuple(distinct.setdefault(layer, layer) for layer in family.read_layers(fields))
        if not layers:
            raise ThresherError("the model has no layers")
        return Architecture(
            name,
            family.model_type,
            hidden,
            fields.optional("word_embed_proj_dim", hidden),
            fields.size("vocab_size"),
            fields.flag("tie_word_embeddings"),
            layers,
            read_rope(fields),
            wrapper.read_tower(Fields(document).part("vision_config"), hidden) if wrapper else None,
            fields,
        )
