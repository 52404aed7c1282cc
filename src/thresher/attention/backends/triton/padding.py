"""Zeroes the rows that belong to no request, which is cheaper than zeroing all."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.gpu.launches import FUSED
from thresher.paging.batch import RaggedBatch


@triton.jit(
    do_not_specialize=["num_requests", "num_tokens", "max_kv_len", "row_size"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "kv_lens"],
)
def _clear(
    out: tl.tensor,
    cu_seqlens_q: tl.tensor,
    kv_lens: tl.tensor,
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    max_kv_len: tl.tensor,
    row_size: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    request = tl.program_id(0) - 1  # the rows before the first and after the last count as two more
    start = tl.load(cu_seqlens_q + request, request >= 0, 0)
    end = tl.load(cu_seqlens_q + request + 1, request < num_requests, num_tokens)
    kv_len = tl.load(kv_lens + request, (request >= 0) & (request < num_requests), 0)
    if (kv_len < end - start) | (kv_len > max_kv_len) | (end > num_tokens):
        stop = tl.minimum(end, num_tokens).to(tl.int64) * row_size
        for first in range(start.to(tl.int64) * row_size, stop, WIDTH):
            places = first + tl.arange(0, WIDTH)
            tl.store(out + places, 0, places < stop)


def clear_padding(out: Tensor, batch: RaggedBatch, max_kv_len: int) -> None:
    """`out` is contiguous."""
    count = batch.num_requests
    _clear[(count + 2,)](
        out,
        batch.cu_seqlens_q,
        batch.kv_lens,
        count,
        len(out),
        max_kv_len,
        out[0].numel(),
        4096,
        **FUSED,
    )
