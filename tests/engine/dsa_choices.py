"""Prints the sparse MLA backend of each setting: `python dsa_choices.py MODEL`.

vLLM's own choice for a GPU cannot run without one, so each setting says what it would be.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import cpu_dsa
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

HOPPER = {"major": 9, "stock": "FLASH_ATTN_MLA_SPARSE", "dtype": torch.bfloat16, "cache": "auto"}
SETTINGS = {
    "Hopper": {},
    "FP8": {"stock": "FLASHMLA_SPARSE", "cache": "fp8_ds_mla"},
    "float16": {"dtype": torch.float16},
    "Blackwell": {"major": 10, "stock": "FLASHMLA_SPARSE"},
    "FlashInfer": {"stock": "FLASHINFER_MLA_SPARSE"},
    "NVFP4": {"stock": "FLASHMLA_SPARSE", "cache": "nvfp4_ds_mla"},
    "Ampere": {"major": 8, "stock": None},
    "Ampere in float16": {"major": 8, "stock": None, "dtype": torch.float16},
    "refused on Hopper": {"stock": None},
}


def outcome(config, major, stock, dtype, cache):
    from thresher.integrations.vllm.dsa import choice

    def vllm_s_choice(*_, **__):
        if stock is None:
            raise ValueError("No valid attention backend")
        if "FLASHINFER" in stock:  # which is not installed
            return SimpleNamespace(get_name=lambda: stock, __name__=stock)
        return AttentionBackendEnum[stock].get_class()

    config.cache_config.cache_dtype = cache
    capability = staticmethod(lambda *_, **__: DeviceCapability(major, 0))
    with patch.object(type(current_platform), "get_device_capability", capability):
        try:
            backend = choice.choose(vllm_s_choice, 576, dtype, cache, use_sparse=True)
        except ValueError as error:
            return str(error)
    return "ours over " * backend.__name__.startswith("Thresher") + backend.get_name()


if __name__ == "__main__":
    cpu_dsa.register()
    config = EngineArgs(sys.argv[1], dtype="float32").create_engine_config()
    with set_current_vllm_config(config):
        outcomes = {name: outcome(config, **HOPPER | own) for name, own in SETTINGS.items()}
    print(json.dumps(outcomes))
