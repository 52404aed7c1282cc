"""Gives each of vLLM's pages room for the 4-bit copy of its keys.

The copy is part of the page: vLLM's budget counts it, and it is shared and reused with it.
"""

from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.attention import Attention

from thresher.errors import ThresherError
from thresher.integrations.vllm.layer import FP8_NAMES
from thresher.integrations.vllm.options import Options
from thresher.models.config import ModelConfig
from thresher.paging.key_copy import BOX
from thresher.policy.rule import DecodeScreen, key_copy_bytes

_active: bool | None = None


def is_active(vllm_config: Any) -> bool:
    """Decided when the first layer is built, for all that follow."""
    global _active
    if _active is None:
        options, model = Options.from_environment(), vllm_config.model_config
        screen = options.decode_screen
        if not options.calibrating:
            screen = options.policy(
                ModelConfig(model.model, model.hf_config.to_dict())
            ).decode_screen
        _active = screen == DecodeScreen.INT4
        if _active:
            _check(vllm_config)
            _pad_without_hook()
    return _active


def _check(vllm_config: Any) -> None:
    cache = vllm_config.cache_config
    reasons = {
        "pages that arrive from a KV connector or from offloading": vllm_config.kv_transfer_config
        or cache.kv_offloading_size,
        "an FP8 cache": cache.cache_dtype in FP8_NAMES,
    }
    for reason, holds in reasons.items():
        if holds:
            raise ThresherError(
                f"the int4 decode screen does not take {reason}; pass --decode-screen exact"
            )


def _needed(spec: Any) -> int:
    return spec.unpadded_page_size_bytes + spec.block_size * spec.num_kv_heads * key_copy_bytes(
        spec.head_size
    )


def padded(spec: Any) -> Any:
    """All layers alike, as vLLM wants pages of one size. It also asks of single tokens."""
    if not _active or spec is None or spec.block_size % BOX:
        return spec
    return replace(spec, page_size_padded=max(spec.page_size_bytes, _needed(spec)))


def _pad_without_hook() -> None:
    """0.26 does not ask the backend to customise a page."""
    if original := vars(Attention).get("get_kv_cache_spec"):
        Attention.get_kv_cache_spec = lambda layer, config: padded(original(layer, config))


def check_room(spec: Any) -> None:
    if spec.page_size_bytes < _needed(spec):
        raise ThresherError(
            "vLLM left its pages no room for the int4 decode screen; pass --decode-screen exact"
        )
