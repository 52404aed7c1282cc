"""A whole MLA layer, from hidden states to hidden states, with its indexer if it has one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

from thresher.collect.operators.engine import QUANTIZATIONS, load
from thresher.collect.operators.step import Allocate, engine_for, step
from thresher.collect.operators.values import gaussian
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.tables import Case

PREFIX = "model.layers.0.self_attn"

Build = Callable[[VllmConfig, Tensor | None], Callable[[Tensor, Tensor], Tensor]]
"""Given DSA's buffer of chosen tokens, loads a layer that takes positions and hidden states."""


def generic_layer(config: VllmConfig, chosen: Tensor | None) -> Callable[[Tensor, Tensor], Tensor]:
    model = config.model_config.hf_text_config
    sizes = (
        *("hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        *("q_lora_rank", "kv_lora_rank", "max_position_embeddings"),
    )
    build = partial(
        DeepseekV2MLAAttention,
        config,
        model,
        num_heads=model.num_attention_heads,
        cache_config=config.cache_config,
        quant_config=config.quant_config,
        prefix=PREFIX,
        topk_indices_buffer=chosen,
        **{name: getattr(model, name) for name in sizes},
    )
    return partial(load(config, build), llama_4_scaling=None)


def _document(case: Case) -> dict[str, Any]:
    """vLLM serves the attention of all these models with DeepSeek's code."""
    version = "32" if "index_topk" in case.config else "3"
    per_layer = "layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern"
    return {name: value for name, value in case.config.items() if name not in per_layer} | {
        "architectures": [f"DeepseekV{version}ForCausalLM"],
        "model_type": f"deepseek_v{version}",
        "num_attention_heads": case.key["num_heads"],
        "num_key_value_heads": case.key["num_heads"],
    }


@contextmanager
def prepare(build: Build, allocate: Allocate, case: Case) -> Iterator[Workload]:
    with engine_for(case.key, _document(case), QUANTIZATIONS.get(case.key["gemm_type"])) as config:
        chosen = None
        if topk := case.config.get("index_topk"):
            rows = config.scheduler_config.max_num_batched_tokens
            chosen = torch.empty(rows, topk, dtype=torch.int32, device=DEVICE)
        layer = build(config, chosen)
        attention = config.compilation_config.static_forward_context[f"{PREFIX}.attn"]
        with step(config, case.key, allocate) as positions:
            hidden = gaussian(len(positions), case.config["hidden_size"])
            call = partial(layer, positions, hidden)
            yield Workload([call], attention.get_attn_backend().get_name())
