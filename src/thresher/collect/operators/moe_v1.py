"""Experts, where vLLM builds them with `FusedMoE`."""

from functools import partial

from vllm.model_executor.layers.fused_moe.layer import FusedMoE

from thresher.collect.operators import experts

prepare = partial(experts.prepare, FusedMoE)
