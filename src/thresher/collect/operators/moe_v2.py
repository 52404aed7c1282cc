"""Experts, where vLLM builds them with `FusedMoEFactory`."""

from functools import partial

from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

from thresher.collect.operators import experts

prepare = partial(experts.prepare, FusedMoEFactory)
