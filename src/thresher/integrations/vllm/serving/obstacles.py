"""What leaves a whole engine to stock vLLM."""

from typing import Any

from vllm.platforms import current_platform

from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serving.layer import CACHE_NAMES, FP8_NAMES
from thresher.models.config import ModelConfig
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy


def model_of(vllm_config: Any) -> ModelConfig:
    model = vllm_config.model_config
    return ModelConfig(model.model, model.hf_config.to_dict())


def _older_than(capability: int) -> bool:
    return current_platform.is_cuda() and not current_platform.has_device_capability(capability)


def of_fp8() -> str | None:
    return "an FP8 cache on a GPU without FP8 arithmetic" if _older_than(89) else None


def of_settings(vllm_config: Any) -> str | None:
    platform, cache = current_platform, vllm_config.cache_config.cache_dtype
    reasons = {
        f"the {platform.device_name} platform": not (platform.is_cuda() or platform.is_cpu()),
        "a GPU older than Ampere": _older_than(80),
        f"the cache type {cache}": cache not in CACHE_NAMES,
        of_fp8(): cache in FP8_NAMES,
    }
    found = (reason for reason, holds in reasons.items() if reason and holds)
    return next(found, None) or compat.model_obstacle(vllm_config)


def policy_or_obstacle(vllm_config: Any, options: Options) -> Policy | str:
    """Raises only for a calibration that is damaged or belongs to another model."""
    model = model_of(vllm_config)
    if model.selects_keys:
        return "the model's own sparse attention"
    if model.uses_mla:
        return "MLA"
    if not options.calibration and checkpoint.parse(model.document, model.name) is None:
        return "no calibration was named, and the model's config.json holds none"
    policy = options.policy(model)
    return of_settings(vllm_config) or policy
