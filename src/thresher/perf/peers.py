"""The dense attention that our kernels are measured against."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from thresher.perf.cases import Problem


class Peer(NamedTuple):
    name: str
    run: Callable[[], Tensor]


def dense_peer(problem: Problem, scale: float) -> Peer:
    """vLLM's FlashAttention over the same pages, or without vLLM, PyTorch's SDPA."""
    if problem.q.is_cuda and find_spec("vllm"):
        return _flash_attention(problem, scale)
    return _sdpa(problem, scale)


def _flash_attention(problem: Problem, scale: float) -> Peer:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, is_fa_version_supported

    version = 3 if is_fa_version_supported(3) else 2
    q, k, v, page_table, cu_seqlens_q, kv_lens = problem.tensors
    max_q_len, max_kv_len = int(cu_seqlens_q.diff().max()), int(kv_lens.max())

    def run() -> Tensor:
        return flash_attn_varlen_func(
            q,
            k,
            v,
            max_q_len,
            cu_seqlens_q,
            max_kv_len,
            seqused_k=kv_lens,
            block_table=page_table,
            softmax_scale=scale,
            causal=True,
            fa_version=version,
        )

    return Peer(f"FlashAttention {version}", run)


def _sdpa(problem: Problem, scale: float) -> Peer:
    """SDPA reads no pages, so it is given contiguous copies, outside the timing."""
    q, requests = problem.q, []
    for number, token, q_len, kv_len in problem.batch.requests():
        k, v = problem.kv.gather(problem.batch.page_table[number], kv_len)
        rows = q[token : token + q_len].transpose(0, 1)
        mask = causal_lower_right(q_len, kv_len) if q_len > 1 else None
        requests.append((rows[None], k.to(q.dtype)[None], v.to(q.dtype)[None], mask))

    def run() -> Tensor:
        outs = [scaled_dot_product_attention(*r, scale=scale, enable_gqa=True) for r in requests]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    return Peer("PyTorch SDPA", run)
