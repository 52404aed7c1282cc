"""Lets vLLM choose its sparse MLA backend, and then builds on that choice or leaves it alone."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from thresher.dsa.caches import GROUP, LATENT_DIM, ROPE_DIM
from thresher.integrations.vllm.dsa import attention
from thresher.integrations.vllm.dsa.worker import logger

TIMED_BACKENDS = "FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE"
"""Those whose kernels the warm-up times beside ours."""


def _first(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _unreadable(config: Any) -> str | None:
    """A setting under which the caches or the batch are not laid out as our kernels read them."""
    settings, sizes = config.attention_config, config.model_config.hf_text_config
    dims = (getattr(sizes, name, None) for name in ("kv_lora_rank", "qk_rope_head_dim"))
    return _first(
        {
            "heads of other sizes": (*dims, getattr(sizes, "index_head_dim", None))
            != (LATENT_DIM, ROPE_DIM, GROUP),
            "prefill context parallelism": config.parallel_config.prefill_context_parallel_size > 1,
            "an NVFP4 cache": config.cache_config.cache_dtype == "nvfp4_ds_mla",
            "an FP4 indexer cache": getattr(settings, "use_fp4_indexer_cache", False)  # 0.26
            or getattr(settings, "indexer_kv_dtype", "auto") in ("mxfp4", "nvfp4"),
            "HiSparse": getattr(settings, "hisparse_config", None) is not None,  # 0.35
            "the indexer's MX scales": getattr(deep_gemm, "mqa_logits_use_mx_scales", bool)(),
        }
    )


def _no_gain(config: Any, stock: Any, dtype: torch.dtype) -> str | None:
    """A setting under which our kernels would work, but are not known to be the faster."""
    sizes = config.model_config.hf_text_config
    return _first(
        {
            "a GPU newer than Hopper": current_platform.has_device_capability(100),
            f"its {stock.get_name()} backend": stock.get_name() not in TIMED_BACKENDS,
            "float16": dtype == torch.float16,
            "more than 4096 keys a token": sizes.index_topk > 4096,
            "an indexer of neither 32 nor 64 heads": sizes.index_n_heads not in (32, 64),
            "batch-invariant mode": envs.VLLM_BATCH_INVARIANT,
        }
    )


def _without_stock(config: Any, dtype: torch.dtype, cache_dtype: str) -> Any:
    """On a GPU for which vLLM has no backend, ours takes FlashMLA's caches."""
    base = AttentionBackendEnum.FLASHMLA_SPARSE.get_class()
    capability = current_platform.get_device_capability()
    lacking = (
        capability and capability.major >= 8 and not base.supports_compute_capability(capability)
    )
    fits = base.supports_dtype(dtype) and base.supports_kv_cache_dtype(cache_dtype)
    return attention.derived(base, False) if lacking and fits and not _unreadable(config) else None


def choose(
    original: Callable[..., Any], head_size: int, dtype: torch.dtype, cache_dtype: str, **more: Any
) -> Any:
    """Stands in for vLLM's `get_attn_backend`, which is `original`."""
    if not more.get("use_sparse"):
        return original(head_size, dtype, cache_dtype, **more)
    config = get_current_vllm_config()
    try:
        stock = original(head_size, dtype, cache_dtype, **more)
    except ValueError:
        if ours := _without_stock(config, dtype, cache_dtype):
            return ours
        raise
    if obstacle := _unreadable(config) or _no_gain(config, stock, dtype):
        logger.warning_once("Thresher: DSA runs on vLLM's own kernels (%s).", obstacle)
        return stock
    return attention.derived(stock, True)
