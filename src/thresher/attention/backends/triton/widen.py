"""Turns a query that an engine has quantised to FP8 back into the kernels' type, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.gpu.launches import FUSED
from thresher.integers import cdiv, next_power_of_2

TOKENS = 4


@triton.jit(do_not_specialize=["tokens", "scale_stride"], do_not_specialize_on_alignment=["scales"])
def _widen(
    query: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    scale_stride: tl.tensor,
    COLUMNS: tl.constexpr,  # of a KV head's queries
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    kv_head, column = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    real = (token < tokens) & (column < COLUMNS)
    values = tl.load(query + token * token_stride + kv_head * COLUMNS + column, real)
    values = values.to(tl.float32) * tl.load(scales + kv_head * scale_stride)
    tl.store(out + (token * tl.num_programs(1) + kv_head) * COLUMNS + column, values, real)


def widen(query: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """See `backends.widener`."""
    rows, out = query.flatten(1), torch.empty(query.shape, dtype=dtype, device=query.device)
    tokens, kv_heads = rows.shape[0], scales.shape[0]
    strides, columns = (rows.stride(0), scales.stride(0)), rows.shape[1] // kv_heads
    sizes = columns, next_power_of_2(columns), TOKENS
    _widen[cdiv(tokens, TOKENS), kv_heads](rows, scales, out, tokens, *strides, *sizes, **FUSED)
    return out
