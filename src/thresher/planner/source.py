"""Gathers what is at hand of a model: its layers, its quantization and its checkpoint's size."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from thresher.errors import ThresherError
from thresher.files import read_json
from thresher.models.architecture import Architecture, Origin, is_known, read_architecture
from thresher.models.config import ModelConfig, find_config
from thresher.models.fields import Fields
from thresher.models.quantization import (
    Quantization,
    UnknownQuantization,
    on_loading,
    read_quantization,
)
from thresher.models.safetensors import Stored, hub_tensors, stored_tensors
from thresher.planner import built
from thresher.planner.parameters import stored_bytes
from thresher.planner.releases import Release, find_release, installed_version
from thresher.planner.settings import DTYPE_BYTES, EngineSettings
from thresher.planner.speculation import Draft, read_draft
from thresher.validation import named

_MODELOPT_FILE = "hf_quant_config.json"
_LEFT_OUT = re.compile(r"(^|\.)(mtp\w*|rotary_emb|g_idx|qzeros|weight_zero_point)(\.|$)")
_LAYER = re.compile(r"(?:model|language_model|backbone)\.layers\.(\d+)\.")


class Source(NamedTuple):
    config: ModelConfig
    model: Architecture
    quantization: Quantization
    stored_ratio: float | None
    draft: Draft | None
    notes: list[str]


def _on_hub(config: ModelConfig) -> bool:
    return not Path(config.name).exists()


def _quantization_document(config: ModelConfig, revision: str | None) -> Mapping[str, Any] | None:
    """Older ModelOpt checkpoints keep it in a file of its own."""
    for part in config.document, config.text:
        if found := Fields(part).part("quantization_config", "compression_config").values:
            return found
    if _on_hub(config):
        from huggingface_hub import hf_hub_download

        with suppress(OSError):  # most models have none
            hf_hub_download(config.name, _MODELOPT_FILE, revision=revision)
    path = config.folder and config.folder / _MODELOPT_FILE
    return read_json(path) if path and path.is_file() else None


def read_checkpoint_quantization(config: ModelConfig, revision: str | None = None) -> Quantization:
    """That of the checkpoint. Raises UnknownQuantization for a method that cannot be read."""
    usual = "fp4" if config.text.get("model_type") == "deepseek_v4" else None
    fp4_experts = config.text.get("expert_dtype", usual) == "fp4"
    try:
        return read_quantization(_quantization_document(config, revision), fp4_experts)
    except UnknownQuantization:
        raise
    except ThresherError as error:
        raise ThresherError(f"the quantization config of {config.name}: {error}") from None


def _loaded_bytes(tensors: Iterable[Stored], model: Architecture, dtype_bytes: int) -> int:
    """Without what vLLM skips, such as draft layers, and zero points, which it reshapes."""

    def is_loaded(name: str) -> bool:
        layer = None if "vis" in name else _LAYER.search(name)
        is_draft = layer and int(layer[1]) >= len(model.layers)
        return not (is_draft or _LEFT_OUT.search(name) or (model.tied and "lm_head" in name))

    return sum(t.floats * dtype_bytes or t.size for t in tensors if is_loaded(t.name))


def _checkpoint_bytes(
    config: ModelConfig, model: Architecture, settings: EngineSettings, ask_hub: bool
) -> int:
    """0 if no weights are at hand. Asking the Hub takes a request for each file."""
    if ask_hub and _on_hub(config):
        tensors = hub_tensors(config.name, settings.revision)
    else:
        tensors = stored_tensors(config.folder) if config.folder else iter(())
    return _loaded_bytes(tensors, model, DTYPE_BYTES[settings.dtype])


def find_architecture(
    config: ModelConfig, settings: EngineSettings, release: Release, notes: list[str]
) -> Architecture:
    """A known family's, or else what the installed vLLM builds, or else the standard fields'."""
    if is_known(config):
        return read_architecture(config)
    why = f"With vLLM {release} installed, it would be asked for them."
    if installed_version() and find_release(None) == release:
        try:
            model, excess = built.ask_vllm(config, settings, release)
        except built.NotBuilt as error:
            why = f"vLLM could not build it here ({error})."
        else:
            notes.append(
                f"{model.name} is sized as vLLM built it on the meta device. Its activations are "
                "estimated from its config's standard fields, so their range is wider."
            )
            if abs(excess) > 0.001:
                notes.append(
                    "vLLM lays out this model's cache in a way that the planner does not follow. "
                    f"On one GPU, the planner's count of tokens is off by {excess:+.1%}."
                )
            return model
    try:
        model = read_architecture(config)
    except ThresherError as error:
        raise ThresherError(f"{error}. Its layers are of no known family. {why}") from None
    notes.append(
        f"{model.name} is of no known family. Its layers and cache are read from its config's "
        f"standard fields, so the ranges are wider. {why}"
    )
    return model


def read_source(name: str, settings: EngineSettings, release: Release) -> Source:
    notes: list[str] = []
    config = find_config(name, settings.revision).overridden(settings.hf_overrides or {})
    stored, unknown = 0, None
    try:
        quantization = read_checkpoint_quantization(config, settings.revision)
    except UnknownQuantization as error:
        quantization, unknown = Quantization(), error
    kv_dtype = (
        quantization.kv_dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    )
    model = find_architecture(config, replace(settings, kv_cache_dtype=kv_dtype), release, notes)
    try:
        ask_hub = unknown is not None or model.origin is not Origin.FAMILY
        stored = _checkpoint_bytes(config, model, settings, ask_hub)
    except ThresherError as error:
        notes.append(f"The weights are sized from the config alone: {error}.")
    if unknown and not stored:
        with named(f"the quantization config of {name}"):
            raise unknown
    implied = stored_bytes(model, quantization, DTYPE_BYTES[settings.dtype])
    if settings.quantization and not (unknown or quantization.quantizes):
        quantization = on_loading(settings.quantization)
    draft = read_draft(
        settings.speculative_config, model, quantization, read_checkpoint_quantization
    )
    return Source(config, model, quantization, stored / implied or None, draft, notes)
