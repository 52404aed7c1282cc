"""Gives each of vLLM's pages room for the key copy.

The copy is part of the page: vLLM's budget counts it, and it is shared and reused with it.
"""

from dataclasses import replace
from typing import Any

from thresher.errors import ThresherError
from thresher.integrations.vllm.serving.layer import FP8_NAMES
from thresher.paging.key_copy import BOX
from thresher.policy.rule import key_copy_bytes


def obstacle(vllm_config: Any) -> str | None:
    """What keeps the pages from having a key copy."""
    cache = vllm_config.cache_config
    reasons = {
        "pages that arrive from a KV connector or from offloading": vllm_config.kv_transfer_config
        or cache.kv_offloading_size,
        "an FP8 cache": cache.cache_dtype in FP8_NAMES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _needed(spec: Any) -> int:
    keys = spec.block_size * spec.num_kv_heads
    return spec.unpadded_page_size_bytes + keys * key_copy_bytes(spec.head_size)


def padded(layer: Any, spec: Any) -> Any:
    """All of a worker's layers alike, as vLLM wants pages of one size."""
    worker = getattr(layer.impl, "worker", None)
    if worker is None or not worker.copies_keys or spec.block_size % BOX:
        return spec
    return replace(spec, page_size_padded=max(spec.page_size_bytes, _needed(spec)))


def check_room(spec: Any) -> None:
    if spec.page_size_bytes < _needed(spec):
        raise ThresherError(
            "vLLM left its pages no room for the int4 decode screen; pass --decode-screen exact"
        )
