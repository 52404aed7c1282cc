"""A DSA module, where vLLM has a fused layer for it."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backends.mla.index_group import (
    SparseMLAIndexGroupBuilder,
    get_sparse_mla_index_group_max_rows,
)

from thresher.collect.operators import attention_v2, latent
from thresher.collect.operators.engine import load


def _fused_layer(config: VllmConfig, chosen: Tensor | None) -> Any:
    groups = SparseMLAIndexGroupBuilder(chosen, get_sparse_mla_index_group_max_rows(config))
    arguments = config, config.model_config.hf_text_config, latent.PREFIX, chosen
    return load(config, partial(DeepseekV32Attention, *arguments, index_group_builder=groups))


prepare = partial(latent.prepare, _fused_layer, attention_v2.allocate)
