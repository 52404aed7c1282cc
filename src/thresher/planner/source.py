"""Gathers what is at hand of a model: its config, its quantization and its checkpoint's size."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from thresher.errors import ThresherError
from thresher.files import read_json
from thresher.models.architecture import Architecture, read_architecture
from thresher.models.config import ModelConfig, load_config
from thresher.models.fields import Fields
from thresher.models.quantization import Quantization, UnknownQuantization, read_quantization
from thresher.models.safetensors import stored_tensors
from thresher.planner.parameters import stored_bytes
from thresher.validation import named

_MODELOPT_FILE = "hf_quant_config.json"
_LEFT_OUT = re.compile(r"(^|\.)(mtp|rotary_emb|g_idx|qzeros|weight_zero_point)(\.|$)")
_LAYER = re.compile(r"(?:model|language_model|backbone)\.layers\.(\d+)\.")


class Source(NamedTuple):
    config: ModelConfig
    model: Architecture
    quantization: Quantization
    stored_ratio: float | None
    notes: list[str]


def _config(model: str) -> ModelConfig:
    path = Path(model)
    if not path.is_file() and (path.is_dir() or path.suffix.lower() != ".json"):
        return load_config(model)
    return ModelConfig(model, read_json(path), path.parent if path.name == "config.json" else None)


def _quantization_document(config: ModelConfig) -> Mapping[str, Any] | None:
    """Older ModelOpt checkpoints keep it in a file of its own."""
    for part in config.document, config.text:
        if found := Fields(part).part("quantization_config", "compression_config").values:
            return found
    if not Path(config.name).exists():
        from huggingface_hub import hf_hub_download

        with suppress(OSError):  # most models have none
            hf_hub_download(config.name, _MODELOPT_FILE)
    path = config.folder and config.folder / _MODELOPT_FILE
    return read_json(path) if path and path.is_file() else None


def _checkpoint_bytes(folder: Path, model: Architecture, dtype_bytes: int) -> int:
    """Without what vLLM skips, such as draft layers, and zero points, which it reshapes."""

    def is_loaded(name: str) -> bool:
        layer = None if "vis" in name else _LAYER.search(name)
        is_draft = layer and int(layer[1]) >= len(model.layers)
        return not (is_draft or _LEFT_OUT.search(name) or (model.tied and "lm_head" in name))

    tensors = stored_tensors(folder)
    return sum(t.floats * dtype_bytes or t.size for t in tensors if is_loaded(t.name))


def read_source(name: str, dtype_bytes: int) -> Source:
    config = _config(name)
    model, stored, notes = read_architecture(config), 0, []
    try:
        stored = _checkpoint_bytes(config.folder, model, dtype_bytes) if config.folder else 0
    except ThresherError as error:
        notes.append(f"The weights are sized from the config alone: {error}.")
    with named(f"the quantization config of {name}"):
        document = _quantization_document(config)
        try:
            quantization = read_quantization(document)
        except UnknownQuantization:
            if not stored:
                raise
            quantization = Quantization()
    ratio = stored / stored_bytes(model, quantization, dtype_bytes) if stored else None
    return Source(config, model, quantization, ratio, notes)
