"""What `--speculative-config` adds to a model: draft tokens, and the layers that propose them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from thresher.errors import ThresherError
from thresher.models.architecture import Architecture, read_architecture
from thresher.models.config import ModelConfig, find_config
from thresher.models.fields import MAX_LAYERS, Fields
from thresher.models.quantization import DraftQuantization, Quantization
from thresher.models.sublayers import (
    Attention,
    Compressed,
    Experts,
    Latent,
    Layer,
    Linear,
    Matrices,
    Mlp,
)
from thresher.validation import named

_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")
_HEADS = ("eagle", "eagle3", "dflash")
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
MAX_DRAFT_TOKENS = 128


@dataclass(frozen=True)
class Draft:
    method: str
    tokens: int  # that are proposed in a step
    model: Architecture | None = None
    quantization: Quantization | None = None
    taps: int = 0  # how many of the target's inner hidden states it reads

    @property
    def modelled(self) -> bool:
        return self.model is not None or self.method in _WITHOUT_WEIGHTS

    @property
    def standalone(self) -> bool:
        """If not, it uses the target's embeddings and head, but for those in `model.rest`."""
        return self.method == "draft_model"


def _method(config: Fields) -> str:
    """As in vLLM, the draft's name tells where no method is given."""
    method, model = config.word("method"), config.word("model")
    if method.endswith("mtp"):
        return "mtp"
    if method not in ("", "draft_model"):
        return method
    if model in ("ngram", "[ngram]"):
        return "ngram"
    hints = {"eagle-": "eagle", "eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark"}
    return next((name for hint, name in hints.items() if hint in model), "draft_model")


def _mtp_layer(target: Architecture) -> Layer:
    """Attention over every token, with an indexer of its own if any layer has one, then an MLP."""
    sublayers = target.sublayers()
    mixers = [one for one in sublayers if isinstance(one, Attention | Latent | Compressed)]
    dense = [one for one in sublayers if isinstance(one, Mlp)]
    mlp = ([one for one in sublayers if isinstance(one, Experts)] or dense)[-1:]
    if not mixers:
        raise ThresherError(f"the draft layers of {target.name} cannot be sized")
    if isinstance(mixers[0], Compressed):
        return replace(mixers[0], ratio=0, indexer=None), *mlp
    indexed = [one for one in mixers if isinstance(one, Latent) and one.indexer]
    full = [one for one in mixers if isinstance(one, Attention) and not one.window]
    return (indexed or full or mixers)[-1], *mlp


def _mtp(target: Architecture, quantization: Quantization, tokens: int) -> Draft:
    if not any(map(target.fields.get, _MTP_LAYERS)) and "qwen3" not in target.model_type:
        raise ThresherError(f"{target.name} has no layers for multi-token prediction")
    names = filter(target.fields.get, _MTP_LAYERS)
    count = next((target.fields.size(name, high=MAX_LAYERS) for name in names), 1)
    joining = (Linear("eh_proj", target.hidden, 2 * target.hidden, count),)
    rest = Matrices(sliced=joining) if "qwen3" in target.model_type else Matrices(joining)
    model = replace(target, layers=(_mtp_layer(target),) * count, tower=None, rest=rest)
    return Draft("mtp", tokens, model, DraftQuantization(quantization, len(target.layers)))


def _head(method: str, config: ModelConfig, target: Architecture) -> tuple[Architecture, int]:
    """EAGLE or DFlash: a few layers that read the target's hidden states, and how many of them."""
    outer = Fields(config.document)
    inner = outer.part("transformer_layer_config").values  # the format of `speculators`
    model = read_architecture(replace(config, document=dict(inner)) if inner else config)
    listed = outer.part("eagle_config", "dflash_config").values or outer.values
    names = "eagle_aux_hidden_state_layer_ids", "target_layer_ids", "aux_hidden_state_layer_ids"
    ids = next(filter(None, (Fields(listed).read(name, list[int]) for name in names)), ())
    taps = 0 if method == "eagle" else len(ids) or (3 if method == "eagle3" else len(model.layers))
    joining = Linear("fc", model.hidden, taps * target.hidden or 2 * model.hidden)
    own, first = [], model.layers[0][0]
    if method == "eagle3" and isinstance(first, Attention):  # it reads the embeddings too
        own.append(Linear("q_proj", first.qkv_width, model.hidden))
    rows = outer.optional("draft_vocab_size", target.vocab_size)
    if model.hidden != target.hidden:
        own.append(Linear("embed_tokens", target.vocab_size, model.hidden))
    if rows != target.vocab_size or model.hidden != target.hidden or method == "eagle3":
        own.append(Linear("lm_head", rows, model.hidden))
    return replace(model, tower=None, rest=Matrices((joining,), tuple(own))), taps


def read_draft(
    document: Mapping[str, Any] | None,
    target: Architecture,
    quantization: Quantization,
    quantization_of: Callable[[ModelConfig], Quantization],
) -> Draft | None:
    if not document:
        return None
    config = Fields(document)
    with named("--speculative-config"):
        method = _method(config)
        if method == "mtp" and config.get("num_speculative_tokens") is None:
            return _mtp(target, quantization, 1)
        tokens = config.size("num_speculative_tokens", high=MAX_DRAFT_TOKENS)
        if method == "mtp" and not (config.get("model") and target.model_type.startswith("gemma")):
            return _mtp(target, quantization, tokens)
        if method not in (*_HEADS, "draft_model"):
            return Draft(method, tokens)
        found = find_config(config.require("model", str), config.read("revision", str))
        model, taps = _head(method, found, target) if method in _HEADS else (None, 0)
        return Draft(
            method, tokens, model or read_architecture(found), quantization_of(found), taps
        )
