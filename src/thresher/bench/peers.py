"""The attention that our kernels are measured against."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from thresher.bench.cases import Problem
from thresher.errors import ThresherError


class Peer(NamedTuple):
    name: str
    run: Callable[[], Tensor]


def dense_peer(problem: Problem, scale: float, portable: bool = False) -> Peer:
    """vLLM's FlashAttention over the same pages, or without vLLM, PyTorch's SDPA. If `portable`,
    it is the version that GPUs other than Hopper run."""
    if problem.q.is_cuda and find_spec("vllm"):
        return _flash_attention(problem, scale, portable)
    return _sdpa(problem, scale)


@cache
def _modelopt_kernel() -> Any:
    """Its Triton kernel alone; the packages above it would import much more."""
    spec = find_spec("modelopt")
    if spec is None or not spec.submodule_search_locations:
        raise ThresherError("--modelopt needs nvidia-modelopt 0.49")
    root = Path(spec.submodule_search_locations[0])
    inner = (file.parent for file in (root / "torch/kernels").rglob("__init__.py"))
    for folder in (root, root / "torch", *inner):
        package = ModuleType(".".join(folder.relative_to(root.parent).parts))
        package.__path__ = [str(folder)]
        sys.modules.setdefault(package.__name__, package)
    from modelopt.torch.kernels.common.attention.triton_fa import attention

    return attention


def modelopt_peer(problem: Problem, threshold: float | None, **options: object) -> Peer:
    """The skip-softmax kernel that ModelOpt serves with. It reads a page's unused slots."""
    q, k, v, page_table, starts, kv_lens = problem.tensors
    run = partial(
        _modelopt_kernel(),
        *(q, k[0, :0], v[0, :0], starts[:-1], starts.diff(), int(starts.diff().max())),
        b_start_loc_k=torch.zeros_like(kv_lens),
        b_seq_len_k=kv_lens,
        max_input_len_k=int(kv_lens.max()),
        skip_softmax_threshold=threshold,
        k_cache=k.nan_to_num(),
        v_cache=v.nan_to_num(),
        block_table=page_table,
        page_size=k.shape[1],
        **options,
    )
    return Peer("ModelOpt", run)


def _flash_attention(problem: Problem, scale: float, portable: bool) -> Peer:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, is_fa_version_supported

    version = 3 if is_fa_version_supported(3) and not portable else 2
    q, k, v, page_table, cu_seqlens_q, kv_lens = problem.tensors
    max_q_len, max_kv_len = int(cu_seqlens_q.diff().max()), int(kv_lens.max())
    scales = {}
    if problem.kv.k_scale is not None and problem.kv.v_scale is not None:
        own = torch.ones_like(problem.kv.k_scale), problem.kv.k_scale, problem.kv.v_scale
        scales = {
            f"{x}_descale": s.expand(len(kv_lens), -1) for x, s in zip("qkv", own, strict=True)
        }
        q = q.to(k.dtype)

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
            **scales,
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
