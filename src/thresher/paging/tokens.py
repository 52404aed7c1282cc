"""Each token of a ragged batch as a (request, visible length) pair. Nothing is ever reshaped."""

from typing import NamedTuple

import torch
from torch import Tensor

from thresher.paging.batch import RaggedBatch


class Tokens(NamedTuple):
    """int64 `[tokens]`. A token that only pads sees no keys, and names a request all the same."""

    requests: Tensor
    visible: Tensor


def requests_of(cu_seqlens_q: Tensor, num_tokens: int) -> Tensor:
    """Each token's request, int32; the last one for tokens past the batch's end."""
    rows = torch.arange(num_tokens, dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
    return torch.searchsorted(cu_seqlens_q[1:-1].contiguous(), rows, right=True, out_int32=True)


def tokens_of(batch: RaggedBatch, num_tokens: int) -> Tokens:
    """Needs no sync with the host. `num_tokens` may pass the batch's end."""
    rows, ends = (
        torch.arange(num_tokens, device=batch.kv_lens.device),
        batch.cu_seqlens_q[1:].long(),
    )
    requests = requests_of(batch.cu_seqlens_q, num_tokens).long()
    visible = (batch.kv_lens[requests] - (ends[requests] - 1 - rows)).clamp(min=0)
    return Tokens(requests, torch.where(rows < ends[-1], visible, 0))


def slots_of(positions: Tensor, pages: Tensor, page_size: int) -> Tensor:
    """Cache slots, int64, of `[rows, n]` positions, given each row's `[rows, max_pages]` pages.

    A negative position, or one past the table, gives -1.
    """
    positions = positions.long()
    real = (positions >= 0) & (positions < pages.shape[1] * page_size)
    page = pages.gather(1, torch.where(real, positions // page_size, 0)).long()
    return torch.where(real & (page >= 0), page * page_size + positions % page_size, -1)
