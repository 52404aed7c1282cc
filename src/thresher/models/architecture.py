"""Everything in a model's config.json that takes up GPU memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from thresher.errors import ThresherError
from thresher.models import standard, vision
from thresher.models.config import ModelConfig
from thresher.models.families import FAMILIES, MULTIMODAL, Family
from thresher.models.fields import Fields
from thresher.models.rope import Rope, read_rope
from thresher.models.sublayers import Cache, Compressed, Layer, Matrices, Sublayer, caches_of
from thresher.validation import named

_MAY_BE_NULL = ("sliding_window", "attention_chunk_size", "max_window_layers")
_NO_DECODER = re.compile(r"MaskedLM|Classification|QuestionAnswering|(?i:bert)")


class Origin(StrEnum):
    """Where the shapes of the layers come from."""

    FAMILY = "family"
    FIELDS = "fields"
    VLLM = "vllm"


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
    tower: vision.Tower | None
    fields: Fields
    origin: Origin = Origin.FAMILY
    page_size: int = 0  # the only one that its kernels take, if there is one
    packed: bool = False  # whether caches of unlike page sizes lie side by side in a page
    rest: Matrices | None = None  # outside the layers, the embeddings, the head and the tower

    @cached_property
    def distinct_layers(self) -> list[Layer]:
        return list(dict.fromkeys(self.layers))

    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.distinct_layers for sublayer in layer]

    def caches(self) -> list[Cache]:
        return [cache for layer in self.distinct_layers for cache in caches_of(layer)]

    @cached_property
    def _kinds(self) -> set[type]:
        return {type(part) for part in (*self.sublayers(), *self.caches())}

    def has(self, *kinds: type) -> bool:
        return not self._kinds.isdisjoint(kinds)


def interned(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    distinct: dict[Layer, Layer] = {}
    return tuple(distinct.setdefault(layer, layer) for layer in layers)


def _name(document: Fields) -> str:
    """As in vLLM, the `model_type` decides only where no architecture is listed."""
    if listed := document.read("architectures", list[str] | str):
        return listed if isinstance(listed, str) else listed[0]
    types = {known.model_type: name for name, known in (FAMILIES | MULTIMODAL).items()}
    model_type = document.read("model_type", str) or "an unnamed model"
    return types.get(model_type, model_type)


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


def _family(name: str, config: ModelConfig) -> Family | None:
    """Of the language model, which may be a known one inside an unknown multimodal model."""
    if config.text.get("model_type") == "ministral3":
        return FAMILIES["Ministral3ForCausalLM"]
    if name in MULTIMODAL:
        return MULTIMODAL[name].language_model
    return FAMILIES.get(name) or FAMILIES.get(_name(Fields(config.text)) if config.nested else "")


def is_known(config: ModelConfig) -> bool:
    with named(f"the config of {config.name}"):
        return _name(Fields(config.document)) in FAMILIES | MULTIMODAL


def read_architecture(config: ModelConfig, layers: Iterable[Layer] | None = None) -> Architecture:
    """`layers` are taken in place of those that the config describes."""
    document, known = Fields(config.document), is_known(config)
    with named(f"the config of {config.name}"):
        name = _name(document)
        if document.get("is_encoder_decoder") or _NO_DECODER.search(name):
            raise ThresherError(f"{name} is no causal language model, and cannot be sized")
        values, family = dict(config.text), _family(name, config)
        if document.get("tie_word_embeddings") is not None:
            values["tie_word_embeddings"] = document.get("tie_word_embeddings")
        fields = _fields(values, family) if family else standard.in_common_words(values)
        hidden = fields.size("hidden_size")
        layers = interned(layers or (family or standard).read_layers(fields))
        if not layers:
            raise ThresherError("the model has no layers")
        wrapper, tower = MULTIMODAL.get(name), document.part("vision_config")
        read_tower = wrapper.read_tower if wrapper else vision.any_tower
        packed = isinstance(layers[0][0], Compressed)
        sparse = fields.part("sparse_attention_config")
        return Architecture(
            name,
            family.model_type if family else fields.word("model_type"),
            hidden,
            fields.optional("word_embed_proj_dim", hidden),
            fields.size("vocab_size"),
            fields.flag("tie_word_embeddings"),
            layers,
            read_rope(fields),
            None if name in FAMILIES else read_tower(tower, hidden),
            fields,
            Origin.FAMILY if known else Origin.FIELDS,
            256 if packed else sparse.optional("sparse_block_size"),
            packed,
        )
