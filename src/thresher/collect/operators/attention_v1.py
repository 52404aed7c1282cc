"""Attention, where each backend declares the shape of its cache."""

from functools import partial

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec, init_attn_backend, init_kv_cache

from thresher.collect.operators import dense
from thresher.collect.operators.step import Caches
from thresher.collect.operators.workload import DEVICE


def allocate(config: VllmConfig, tokens: int) -> Caches:
    layers = config.compilation_config.static_forward_context
    needs = get_kv_cache_spec(config)
    config.cache_config.num_gpu_blocks_override = tokens // next(iter(needs.values())).block_size
    (plan,) = get_kv_cache_configs(config, [needs], [0])
    groups, _, page_sizes = init_attn_backend(plan, config, DEVICE)
    dtype = config.cache_config.cache_dtype
    init_kv_cache([], layers, plan, groups, DEVICE, dtype, page_sizes, config)
    return Caches(plan, groups, page_sizes)


prepare = partial(dense.prepare, allocate)
