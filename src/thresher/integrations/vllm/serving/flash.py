"""Calls vLLM's FlashAttention 3 as its own layer would, at less cost to the host.

That layer makes its views of the cache anew in every call. Ours are kept, which makes up for our
own work in a step that passes through.
"""

from typing import Any

from torch import Tensor
from vllm import __version__ as vllm_version
from vllm.v1.attention.backends import fa_utils

from thresher.integrations.vllm import compat
from thresher.paging.cache import PagedKV


def stands_in_for(impl: Any, kv_heads: int) -> bool:
    """A single KV head needs its strides mended, and an untested vLLM may pass more than we do."""
    is_third = getattr(impl, "vllm_flash_attn_version", None) == 3
    return is_third and kv_heads > 1 and not compat.version_warning(vllm_version)


def attend(impl: Any, layer: Any, query: Tensor, kv: PagedKV, step: Any, output: Tensor) -> None:
    """Causal and without a window. `step` is the dense backend's metadata."""
    if (tokens := step.num_actual_tokens) < query.shape[0]:
        query, output = query[:tokens], output[:tokens]
    scales = {}
    if kv.k_scale is not None:
        shape = step.query_start_loc.shape[0] - 1, impl.num_kv_heads
        scales = {f"{n}_descale": getattr(layer, f"_{n}_scale").expand(shape) for n in "qkv"}
    fa_utils.flash_attn_varlen_func(
        q=query,
        k=kv.k,
        v=kv.v,
        out=output,
        cu_seqlens_q=step.query_start_loc,
        max_seqlen_q=step.max_query_len,
        seqused_k=step.seq_lens,
        max_seqlen_k=step.max_seq_len,
        block_table=step.block_table,
        scheduler_metadata=step.scheduler_metadata,
        num_splits=step.max_num_splits,
        softmax_scale=impl.scale,
        softcap=impl.logits_soft_cap,
        s_aux=impl.sinks,
        causal=True,
        fa_version=3,
        **scales,
    )
