"""Says what a calibration's verification does not cover about a model and its cache."""

import hashlib
from pathlib import Path
from typing import Any

from thresher.models.config import ModelConfig
from thresher.policy.checkpoint import Policy
from thresher.policy.provenance import Setup
from thresher.policy.rule import Phase

SAMPLED_TENSORS, SAMPLED_SIDE = 256, 16
"""The fingerprint covers a corner of this side, of up to so many tensors."""

SIXTEEN_BITS = "auto", "bfloat16", "float16"
"""vLLM's names for a cache of the model's own type."""


def fingerprint(folder: Path | None) -> str | None:
    """Of the weights, however they are split into files. None if they are not at hand."""
    import torch
    from safetensors import SafetensorError, safe_open

    files = sorted(folder.glob("*.safetensors")) if folder else []
    files = [file for file in files if file.name.startswith("model")] or files
    digest = hashlib.sha256()
    try:
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        holders = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        for name in sorted(holders)[:: len(holders) // SAMPLED_TENSORS + 1]:
            tensor = holders[name].get_slice(name)
            if shape := tensor.get_shape():
                corner = tensor[tuple(slice(min(size, SAMPLED_SIDE)) for size in shape)]
                digest.update(f"{name} {shape}".encode())
                digest.update(corner.contiguous().view(torch.uint8).numpy().tobytes())
    except (OSError, SafetensorError):  # the engine that loads them says what is wrong
        return None
    return digest.hexdigest()[:16] if files else None


def _rope(config: ModelConfig) -> tuple[str, float | None]:
    """Alike from a config.json and from what transformers makes of it."""
    given = config.text.get("rope_scaling") or config.text.get("rope_parameters") or {}
    given = given.get("full_attention") or given.get("compress") or given
    kind = given.get("rope_type") or given.get("type") or "default"
    factor = f" x{given['factor']:g}" if given.get("factor") else ""
    theta = given.get("rope_theta") or config.text.get("rope_theta")
    return "none" if kind in ("default", "mrope") else kind + factor, theta and float(theta)


def setup_of(
    config: ModelConfig, kv_cache_dtype: str = "auto", quantization: str | None = None
) -> Setup:
    """The arguments are as vLLM takes them. `config.folder` should hold the weights by now."""
    folder = config.folder
    stored = (config.document.get("quantization_config") or {}).get("quant_method")
    cache = "auto" if kv_cache_dtype in SIXTEEN_BITS else kv_cache_dtype.removesuffix("_e4m3")
    return Setup(
        fingerprint(folder),
        folder.name if folder and folder.parent.name == "snapshots" else None,
        *_rope(config),
        kv_cache_dtype=cache,
        quantization=stored or quantization or "none",
    )


def not_verified(
    policy: Policy, setup: Setup, max_len: int | None = None, *, lora: bool = False
) -> list[str]:
    """What differs from the verification of `policy`, a clause each, for a warning.

    `max_len` is the longest request, and `lora` whether adapters may change the weights.
    """
    record = policy.record
    if record is None or not record.quality:
        return []  # nothing was said to be verified
    found = record.provenance.setup.differences(setup) if record.provenance else []
    if lora:
        found.append("it was verified without a LoRA adapter")
    if max_len and max_len > (longest := record.quality[-1].length):
        found.append(f"it was verified up to {longest} tokens, not {max_len}")
    for phase in Phase:
        # Rounding alone leaves some KL wherever a position was compared.
        if policy.min_length(phase) and not any(getattr(r, f"{phase}_kl") for r in record.quality):
            found.append(f"its {phase} was verified on no positions")
    return found
