"""A vLLM plugin for tests, under which its CUDA wheels run on a CPU.

The scheduler, cache, model code and attention layer stay vLLM's own. The plugin supplies the
platform, the few compiled operators that the CPU runner calls, and a dense backend in PyTorch.
"""

import os
import time


def platform():
    return "cpu_vllm.platforms.PlainCpu"


def register():
    import torch
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from cpu_vllm import operators

    # On a CPU with these extensions, vLLM packs weights for kernels that only its CPU build has.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    os.sched_yield = lambda: time.sleep(0.001)  # a rank that waits would spin on a core
    operators.install()
    for slot in ("CPU_ATTN", "FLASH_ATTN", "FLASHINFER"):
        name = "HeadsFirstBackend" if slot == "FLASHINFER" else "DenseBackend"
        register_backend(AttentionBackendEnum[slot], f"cpu_vllm.dense.{name}")
