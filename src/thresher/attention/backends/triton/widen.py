"""Turns a query that an engine has quantised to FP8 back into the kernels' type, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDTH = 2048


@triton.jit(do_not_specialize=["scale_stride"], do_not_specialize_on_alignment=["scales"])
def _widen(
    query: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    scale_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALED_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < COLUMNS
    scale = tl.load(scales + columns // SCALED_COLUMNS * scale_stride, real)
    values = tl.load(query + token * token_stride + columns, real).to(tl.float32)
    tl.store(out + token * COLUMNS + columns, values * scale, real)


def widen(query: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`query` is `[tokens, heads, head_dim]`, and `scales` has one for each KV head."""
    rows, out = query.flatten(1), torch.empty(query.shape, dtype=dtype, device=query.device)
    tokens, columns = rows.shape
    strides, scaled = (rows.stride(0), scales.stride(0)), columns // scales.shape[0]
    _widen[tokens, triton.cdiv(columns, WIDTH)](rows, scales, out, *strides, columns, scaled, WIDTH)
    return out
