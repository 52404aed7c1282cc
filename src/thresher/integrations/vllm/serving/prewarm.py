"""Compiles every kernel that a group of layers can need. No new length compiles another."""

import logging

import torch

from thresher.attention import backends
from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.call import Step
from thresher.integrations.vllm.serving.layer import Layer
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import BLOCK_ROWS

logger = logging.getLogger("vllm.thresher")


def prewarm(attention: SparseAttention, layers: list[Layer], page_size: int) -> None:
    """Runs each variant on a batch of one empty request."""
    spec, routing = attention.spec, attention.routing
    heads, kv_heads, head_dim, _, max_tokens, max_kv_len = spec.capacity
    tokens = min(max_tokens, max(routing.min_prefill_rows, BLOCK_ROWS))
    q = torch.zeros(tokens, heads, head_dim, dtype=spec.dtype, device=spec.device)
    cache = q.new_zeros((2, page_size, kv_heads, head_dim), dtype=spec.kv_dtype)
    scale = q.new_ones(1, dtype=torch.float32).expand(kv_heads) if layers[0].fp8 else None
    zeros = q.new_zeros(2, dtype=torch.int32)
    batch = RaggedBatch(zeros[None], zeros, zeros[:1])
    variants = {
        (phase, "skipping" if layer.skipping.of(phase) else "dense"): layer
        for phase in routing.phases()
        for layer in layers
    }
    for (phase, kind), layer in variants.items():
        try:
            if scale is not None:
                backends.widener(q.device)(q.to(spec.kv_dtype), scale, q.dtype)
            kv = PagedKV(cache, cache, scale, scale)
            kv = with_key_copy(kv, layer.copy_bits)
            for continues in zeros[:1].bool(), None:  # a shorter batch would launch no plan
                attention.plan_step(Step(batch, (phase,), max_kv_len, None, continues))
            attention.plan_step(Step(batch, (phase,), 1))
            attention.attend(layer.index, q, kv, q.clone(), layer.softmax, layer.stats)
        except Exception as error:
            logger.warning(
                "Thresher could not prewarm its %s %s kernels; they compile on demand: %s",
                kind,
                phase,
                error,
            )
