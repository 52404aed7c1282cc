"""Attention, where the engine lays out the caches of all backends."""

from functools import partial
from itertools import chain

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu.attn_utils import (
    get_kv_cache_layer_configs,
    init_attn_backend,
    init_kv_cache,
)

from thresher.collect.operators import dense
from thresher.collect.operators.step import Caches
from thresher.collect.operators.workload import DEVICE


def allocate(config: VllmConfig, tokens: int) -> Caches:
    layers = config.compilation_config.static_forward_context
    needs = get_kv_cache_layer_configs(config)
    page_size = next(iter(needs.values())).spec.block_size
    config.cache_config.num_gpu_blocks_override = tokens // page_size
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], needs.values())
    (plan,) = get_kv_cache_configs(
        config, [needs], [0], get_global_kv_cache_groups(config, [needs])
    )
    groups, _, page_sizes = init_attn_backend(plan, config, DEVICE)
    init_kv_cache(layers, plan, DEVICE, page_sizes, config, attn_groups=list(chain(*groups)))
    return Caches(plan, groups, page_sizes)


prepare = partial(dense.prepare, allocate)
