"""A model's config.json, from a folder or the Hugging Face Hub, and its attention's shape."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from thresher.errors import ThresherError
from thresher.files import read_json
from thresher.models.families import FAMILIES, MULTIMODAL
from thresher.models.fields import Fields
from thresher.models.rope import has_positions, read_rope
from thresher.policy.record import AttentionShape
from thresher.validation import count, named

_DEFAULTS = {family.model_type: family.defaults for family in FAMILIES.values()} | {
    wrapper.model_type: wrapper.language_model.defaults for wrapper in MULTIMODAL.values()
}
_PER_LAYER = "layers_block_type", "layer_types", "hybrid_override_pattern"
"""Fields with an entry for each layer, which some configs have in place of a count."""

SELECTING_FIELDS = "index_topk", "index_topk_blocks", "indexer_budget", "dsa_config"


def _updated(
    document: dict[str, Any], overrides: Mapping[str, Any], nested: bool = False
) -> dict[str, Any]:
    updated = dict(document)
    if "rope_parameters" in overrides and "rope_scaling" in updated:  # its older name
        updated["rope_parameters"] = updated.pop("rope_scaling")
    for name, value in overrides.items():
        merges = nested or (name.endswith("_config") and name != "quantization_config")
        if merges and isinstance(updated.get(name), dict) and isinstance(value, dict):
            value = _updated(updated[name], value, nested=True)
        updated[name] = value
    return updated


@dataclass(frozen=True)
class ModelConfig:
    name: str
    document: dict[str, Any]
    folder: Path | None = None  # where the model's other files are, if any are at hand
    revision: str | None = None
    edited: bool = False  # whether `document` is not the model's own config.json

    @property
    def text(self) -> dict[str, Any]:
        """The language model's part, which multimodal models nest."""
        nested = (self.document.get(key) for key in ("text_config", "llm_config"))
        return next((part for part in nested if isinstance(part, dict)), self.document)

    @property
    def nested(self) -> bool:
        return self.text is not self.document

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        """As by vLLM's `--hf-overrides`: nested configs are updated, and other fields replaced."""
        document = _updated(self.document, overrides)
        return replace(self, document=document, edited=self.edited or bool(overrides))

    @property
    def _completed(self) -> dict[str, Any]:
        """`text` with what transformers fills in, so that a file reads as a loaded config does."""
        types = (str(part.get("model_type")) for part in (self.document, self.text))
        defaults = next((_DEFAULTS[name] for name in types if name in _DEFAULTS), {})
        given = {name: value for name, value in self.text.items() if value is not None}
        listed = (given.get(name) for name in _PER_LAYER)
        layers = next((len(own) for own in listed if isinstance(own, list | str)), None)
        return {"num_hidden_layers": layers} | defaults | given

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these fields that is set."""
        fields = self._completed
        for name in names:
            if fields.get(name) is not None:
                return count(fields[name], name, high=1 << 30)
        if default is None:
            raise ThresherError(f"the field {names[0]!r} is missing")
        return default

    @property
    def max_len(self) -> int:
        """The longest length that some release of vLLM takes, RoPE scaling included."""
        fields = Fields(self._completed)
        if not has_positions(fields):
            return 1 << 30
        with named(f"the config.json of {self.name}"):
            rope = read_rope(fields)
            scaled = "gemma3" not in fields.word("model_type")  # its positions count the scaling
            return max(rope.positions, rope.stretched * scaled, fields.optional("model_max_length"))

    @property
    def uses_mla(self) -> bool:
        return bool(self.text.get("kv_lora_rank"))

    @property
    def selects_keys(self) -> bool:
        """Whether it has sparse attention of its own, as all with an indexer do."""
        for part in self.text, self.document:
            # ModelOpt keeps its thresholds under MiniMax's name too, and vLLM ignores MiniCPM's
            # section, which has the name of Step's.
            minimax, step = part.get("sparse_attention_config"), part.get("sparse_config")
            is_step = str(part.get("model_type")).startswith("step")
            if (
                any(part.get(name) for name in SELECTING_FIELDS)
                or (isinstance(minimax, dict) and minimax.get("sparse_index_dim"))
                or (is_step and isinstance(step, dict) and step.get("enabled", True))
            ):
                return True
        return False

    @property
    def attention(self) -> AttentionShape:
        if self.uses_mla:
            raise ThresherError(f"{self.name} uses MLA, which skip-softmax does not cover")
        if self.selects_keys:
            raise ThresherError(f"{self.name} has sparse attention of its own; serve it as it is")
        if self.document.get("is_encoder_decoder"):
            raise ThresherError(f"{self.name} is an encoder-decoder, not a causal language model")
        with named(f"{self.name} is no transformer language model, by its config.json"):
            heads = self.size("num_attention_heads", "n_head")
            return AttentionShape(
                self.size("num_hidden_layers", "n_layer"),
                heads,
                self.size("num_key_value_heads", default=heads),
                self.size("head_dim", default=self.size("hidden_size", "n_embd") // heads),
            )


def load_config(model: str, revision: str | None = None) -> ModelConfig:
    """`model` is a folder or a name on the Hub."""
    if Path(model).is_dir():
        return ModelConfig(model, read_json(Path(model, "config.json")), Path(model))
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(model, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        raise ThresherError(
            f"{model} is not a folder, and the Hugging Face Hub gave no model of that name "
            f"{f'at the revision {revision} ' if revision else ''}({type(error).__name__})"
        ) from None
    return ModelConfig(model, read_json(Path(path)), Path(path).parent, revision)


def local_folder(model: str, revision: str | None) -> Path | None:
    """Where the model's files lie on this machine, if they do. The Hub is not asked."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # no name on the Hub, such as a file's or a bucket's
        if isinstance(path := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return Path(path).parent
    return None


def find_config(model: str, revision: str | None = None) -> ModelConfig:
    """For commands that load no weights, `model` may also be the config's own file."""
    path = Path(model)
    if not path.is_file() and (path.is_dir() or path.suffix.lower() != ".json"):
        return load_config(model, revision)
    return ModelConfig(model, read_json(path), path.parent if path.name == "config.json" else None)
