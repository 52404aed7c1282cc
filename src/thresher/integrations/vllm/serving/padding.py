"""Gives each of vLLM's pages room for the key copy.

The copy is part of the page: vLLM's budget counts it, and it is shared and reused with it.
"""

import os
from dataclasses import replace
from typing import Any

from thresher.errors import ThresherError
from thresher.paging.key_copy import BOX
from thresher.policy.rule import key_copy_bytes

_WHOLE_PAGES = "NHD", "HND", "LBNHC", "LBHNC", "BLNHC", "BLHNC"
"""The layouts in which a layer's page lies in one piece."""


def obstacle(vllm_config: Any) -> str | None:
    """What keeps the pages from having a key copy."""
    cache, layout = vllm_config.cache_config, os.environ.get("VLLM_KV_CACHE_LAYOUT") or "NHD"
    reasons = {
        "pages that arrive from a KV connector or from offloading": vllm_config.kv_transfer_config
        or cache.kv_offloading_size,
        f"the cache layout {layout}": layout not in _WHOLE_PAGES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _needed(spec: Any, bits: int) -> int:
    keys = spec.block_size * spec.num_kv_heads
    return spec.unpadded_page_size_bytes + keys * key_copy_bytes(spec.head_size, bits)


def padded(layer: Any, spec: Any) -> Any:
    """All of a worker's layers alike, as vLLM wants pages of one size."""
    worker = getattr(layer.impl, "worker", None)
    if worker is None or not (bits := worker.keeps_copy()) or spec.block_size % BOX:
        return spec
    return replace(spec, page_size_padded=max(spec.page_size_bytes, _needed(spec, bits)))


def check_room(spec: Any, bits: int) -> None:
    if spec.page_size_bytes < _needed(spec, bits):
        raise ThresherError(
            "vLLM left its pages no room for the key copy; pass --decode-screen exact"
        )
