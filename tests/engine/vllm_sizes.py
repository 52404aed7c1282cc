"""Asks vLLM for its own sizes: python vllm_sizes.py cases.json results.json

vLLM builds each model on the meta device as one rank of its layout, and its own functions turn the
layers' cache specs into blocks. Backends are those of a Hopper GPU, with their kernels left out.
"""

import gc
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers.processing_utils  # noqa: F401  (sees that torchvision is absent)
import vllm
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import registry
from vllm.platforms import Platform, current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import kv_cache_utils

IS_026 = vllm.__version__ == "0.26.0"


def hopper_backend(selected_backend, attn_selector_config, **_):
    if attn_selector_config.use_sparse:
        backend = AttentionBackendEnum.FLASHMLA_SPARSE
    elif attn_selector_config.use_mla:
        backend = AttentionBackendEnum.TRITON_MLA
    else:
        backend = AttentionBackendEnum.TRITON_ATTN
    kernels = MagicMock(
        dcp_world_size=1, pcp_world_size=1, **{"get_fp8_ds_mla_row_bytes.return_value": 656}
    )
    backend.get_class().get_impl_cls = staticmethod(lambda: lambda *_, **__: kernels)
    return backend.get_path()


def leave_the_cpu_out():
    platform = type(current_platform)
    platform.get_attn_backend_cls = staticmethod(hopper_backend)
    platform.check_and_update_config = staticmethod(lambda config: None)
    platform.support_hybrid_kv_cache = staticmethod(lambda: True)
    platform.uses_standalone_cpu_model_runner = staticmethod(lambda: False)
    mla_attention.get_mla_prefill_backend = MagicMock()
    vllm.config.vllm.HAS_TRITON = True  # which the choice of runner asks
    # These three only save time.
    VllmConfig._get_v2_model_runner_unsupported_features = lambda _: []
    loading.record_metadata_for_reloading = lambda _: None
    registry._run_in_subprocess = lambda inspect: inspect()
    for name in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules[f"torchvision{name}"] = MagicMock()
    if not IS_026:  # DeltaNet's CUDA kernels save a state after each chunk
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

        qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda _: (
            64
        )


def build(config, stage):
    """The parameter bytes and the cached layers of one pipeline stage's first rank."""
    parallel = config.parallel_config
    distributed.get_tp_group().world_size = parallel.tensor_parallel_size
    pipeline = distributed.get_pp_group()
    pipeline.world_size, pipeline.ranks = (
        parallel.pipeline_parallel_size,
        range(parallel.pipeline_parallel_size),
    )
    pipeline.rank = pipeline.rank_in_group = stage
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        model = loading.initialize_model(config)
    Platform.update_block_size_for_backend.__func__(type(current_platform), config)
    modules = config.compilation_config.static_forward_context.items()
    layers = {name: module for name, module in modules if isinstance(module, AttentionLayerBase)}
    return sum(parameter.nbytes for parameter in model.parameters()), layers


def needs(config, name, layer):
    """As the model runner asks for them."""
    if IS_026:
        return layer.get_kv_cache_spec(config)
    from vllm.v1.worker.utils import customize_layer_config

    return customize_layer_config(layer.get_attn_backend(), layer.get_kv_cache_config(config), name)


def caches(config, stages, budget):
    stages = [
        {name: needs(config, name, layer) for name, layer in layers.items()} for layers in stages
    ]
    budgets = [budget] * len(stages)
    if IS_026:
        return kv_cache_utils.get_kv_cache_configs(config, stages, budgets)
    from vllm.v1.core import kv_cache_planning

    config.cache_config.kv_cache_layout = "LBNHC"
    groups = kv_cache_planning.get_global_kv_cache_groups(config, stages)
    return kv_cache_planning.get_kv_cache_configs(config, stages, budgets, groups)


def sizes(case, folder):
    (folder / "config.json").write_text(json.dumps(case["config"]))
    arguments = EngineArgs(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, **case["options"]
    )
    arguments.compilation_config.custom_ops = ["none"]
    config = arguments.create_engine_config()
    config.scheduler_config.async_scheduling = True
    with set_current_vllm_config(config):
        stages = [build(config, stage) for stage in range(arguments.pipeline_parallel_size)]
        per_stage = caches(
            config, [layers for _, layers in stages], arguments.kv_cache_memory_bytes
        )
    cache = kv_cache_utils.generate_scheduler_kv_cache_config(per_stage)
    tokens, concurrency = kv_cache_utils.get_kv_cache_capacity(config, cache)
    groups = cache.kv_cache_groups
    held = [[tensor.size for tensor in stage.kv_cache_tensors] for stage in per_stage]
    return {
        "parameter_bytes": [size for size, _ in stages],
        "max_model_len": config.model_config.max_model_len,
        "block_size": min((g.kv_cache_spec if IS_026 else g).block_size for g in groups),
        "block_bytes": max(map(sum if IS_026 else max, held)) // cache.num_blocks,
        "gpu_blocks": cache.num_blocks,
        "kv_tokens": tokens,
        "max_concurrency": concurrency,
    }


def main(cases, results):
    leave_the_cpu_out()
    distributed.init_distributed_environment(1, 0, f"file://{results}.store", 0, "gloo")
    with set_current_vllm_config(VllmConfig()):
        distributed.initialize_model_parallel(1, 1)
    gc.disable()
    answers = {}
    for name, case in json.loads(Path(cases).read_text()).items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                answers[name] = sizes(case, Path(folder))
            except Exception:
                answers[name] = {"error": traceback.format_exc()}
    Path(results).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
