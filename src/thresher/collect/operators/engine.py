"""As much of a vLLM engine as single layers need: its configuration, and loaded weights."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import vllm.ir
from torch import nn
from vllm import ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from thresher.collect.operators.values import fill_weights
from thresher.collect.operators.workload import DEVICE
from thresher.collect.shapes import FP8, FP8_BLOCK, FP8_GROUP, MXFP4
from thresher.integers import round_up

PAGE_SIZE = 64
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
"""Stands for the model where a layer takes its sizes as arguments."""

COMPILATION = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "fast_moe_cold_start": False}
"""No torch.compile, decode planned as for a graph, and an expert layer that can be called twice."""

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    FP8: _FP8,
    FP8_BLOCK: _FP8 | {"weight_block_size": [FP8_GROUP] * 2},
    MXFP4: {"quant_method": "gpt_oss_mxfp4"},
}


@cache
def _register(architecture: str) -> None:
    """Otherwise vLLM starts another interpreter to look at the class."""
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def _configure(document: dict[str, Any], **arguments: Any) -> VllmConfig:
    """vLLM reads a private copy, which names no code of the model's own."""
    private = {name: value for name, value in document.items() if name != "auto_map"}
    _register(private["architectures"][0])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(private))
        return EngineArgs(
            model=folder,
            trust_remote_code=False,
            skip_tokenizer_init=True,
            dtype="bfloat16",
            block_size=PAGE_SIZE,
            enable_prefix_caching=False,
            compilation_config=dict(COMPILATION),
            **arguments,
        ).create_engine_config()


def _join_world(config: VllmConfig) -> None:
    """A world of one process, which never communicates."""
    if not distributed.model_parallel_is_initialized():
        with tempfile.TemporaryDirectory() as folder:
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)


@contextmanager
def engine(
    document: dict[str, Any],
    *,
    tokens: int,
    length: int,
    requests: int = 1,
    quantization: dict[str, Any] | None = None,
    kv_cache_dtype: str = "bfloat16",
) -> Iterator[VllmConfig]:
    """The current configuration, for one step of `tokens` in `requests` of at most `length`."""
    length = round_up(length, 4096)
    config = _configure(
        document | {"num_hidden_layers": 1, "max_position_embeddings": length},
        max_model_len=length,
        max_num_seqs=requests,
        max_num_batched_tokens=max(tokens, 512),
        kv_cache_dtype="fp8" if kv_cache_dtype == FP8 else "auto",
    )
    if quantization:
        method = get_quantization_config(quantization["quant_method"])
        config.quant_config = method.from_config(quantization)
    with set_current_vllm_config(config):
        _join_world(config)
        init_workspace_manager(DEVICE)
        try:
            yield config
        finally:
            reset_workspace_manager()
            config.compilation_config.static_forward_context.clear()


def load(config: VllmConfig, build: Callable[[], nn.Module]) -> Any:
    """The layer, filled, and then laid out for its kernels as after loading a checkpoint."""
    with set_default_torch_dtype(torch.bfloat16):
        with DEVICE:
            layer = build()
        fill_weights(layer)
        process_weights_after_loading(nn.ModuleList([layer]), config.model_config, DEVICE)
    return layer
