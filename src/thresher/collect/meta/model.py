"""Builds a model without memory, and has vLLM's own functions turn its caches into pages."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from vllm import distributed
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backends
from vllm.v1.core import kv_cache_utils

SPECS_HOLD_LIFETIMES = hasattr(AttentionLayerBase, "get_kv_cache_spec")
"""Later releases keep a cache's shape and its manager's settings apart."""

HAS_LAYOUTS = hasattr(backends, "get_supported_kv_cache_layouts")
"""If so, the backends choose how layers and pages are ordered in one allocation."""


class Stage(NamedTuple):
    model: torch.nn.Module
    layers: dict[str, Any]  # those that may have a cache


def configure(model: str, options: dict[str, Any]) -> VllmConfig:
    arguments = EngineArgs(model, skip_tokenizer_init=True, enforce_eager=True, **options)
    arguments.compilation_config.custom_ops = ["none"]
    return arguments.create_engine_config()


def _need(config: VllmConfig, name: str, layer: Any) -> Any:
    """As the model runner asks for it."""
    if getattr(layer, "kv_sharing_target_layer_name", None):
        return None
    backend = layer.get_attn_backend()
    if not SPECS_HOLD_LIFETIMES:
        from vllm.v1.worker.utils import customize_layer_config

        need = layer.get_kv_cache_config(config)
        return need and customize_layer_config(backend, need, name)
    spec = layer.get_kv_cache_spec(config)
    if hasattr(spec, "indexes_kv_by_block_stride"):  # as all of Hopper's backends do
        spec = replace(spec, indexes_kv_by_block_stride=True)
    customized = hasattr(spec, "head_size") and hasattr(backend, "customize_spec")
    return backend.customize_spec(spec) if customized else spec


def cached_layers(config: VllmConfig, model: torch.nn.Module) -> Stage:
    """Of all that has been built under `config`."""
    current_platform.update_block_size_for_backend(config)
    modules = config.compilation_config.static_forward_context.items()
    layers = {name: one for name, one in modules if isinstance(one, AttentionLayerBase)}
    return Stage(model, layers)


def needs(config: VllmConfig, stage: Stage) -> dict[str, Any]:
    """What each layer with a cache asks for."""
    return {name: need for name, one in stage.layers.items() if (need := _need(config, name, one))}


def build(config: VllmConfig, stage: int = 0) -> Stage:
    """As the first rank of a pipeline stage. `config` must be the current one."""
    parallel, pipeline = config.parallel_config, distributed.get_pp_group()
    distributed.get_tp_group().world_size = parallel.tensor_parallel_size
    pipeline.world_size = parallel.pipeline_parallel_size
    pipeline.ranks, pipeline.rank, pipeline.rank_in_group = range(pipeline.world_size), stage, stage
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        return cached_layers(config, loading.initialize_model(config))


def is_packed(config: VllmConfig, stages: list[Stage]) -> bool:
    """Whether vLLM lays caches of unlike sizes side by side in a page."""
    if not HAS_LAYOUTS:
        kinds = {type(spec).__name__ for spec in needs(config, stages[0]).values()}
        return "SlidingWindowMLASpec" in kinds
    return bool(_layout(stages).is_block_outermost)


def _layout(stages: list[Stage]) -> Any:
    used = {layer.get_attn_backend() for stage in stages for layer in stage.layers.values()}
    return backends.get_supported_kv_cache_layouts(list(used))[0]


def _caches(config: VllmConfig, stages: list[Stage], budget: int) -> list[Any]:
    asked, budgets = [needs(config, stage) for stage in stages], [budget] * len(stages)
    if HAS_LAYOUTS:
        config.cache_config.kv_cache_layout = _layout(stages).name
    if not find_spec("vllm.v1.core.kv_cache_planning"):
        return list(kv_cache_utils.get_kv_cache_configs(config, asked, budgets))
    from vllm.v1.core import kv_cache_planning

    groups = kv_cache_planning.get_global_kv_cache_groups(config, asked)
    return list(kv_cache_planning.get_kv_cache_configs(config, asked, budgets, groups))


def capacity(config: VllmConfig, stages: list[Stage], budget: int) -> dict[str, int]:
    """What vLLM makes of `budget` bytes on each GPU, under the keys of a plan."""
    caches = _caches(config, stages, budget)
    shared = is_packed(config, stages) or HAS_LAYOUTS  # all layers lie in one allocation
    sizes = [[tensor.size for tensor in cache.kv_cache_tensors] for cache in caches]
    pages = caches[0].num_blocks
    return {
        "block_bytes": max(map(max if shared else sum, sizes)) // pages,
        "gpu_blocks": pages,
        "kv_tokens": kv_cache_utils.get_kv_cache_capacity(config, caches[0])[0],
    }
