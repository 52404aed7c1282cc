"""A batch of requests with different numbers of new and cached tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.errors import ThresherError
from thresher.integers import cdiv
from thresher.paging.cache import PAGE_MULTIPLE, PagedKV


class Request(NamedTuple):
    """A request's row in the batch, its first row in `q`, its new tokens and all its tokens."""

    number: int
    token: int
    q_len: int
    kv_len: int


@dataclass(frozen=True)
class RaggedBatch:
    """Causal and aligned at the end: the last new token of request i sees `kv_lens[i]` keys."""

    page_table: Tensor  # [requests, max_pages] int32
    cu_seqlens_q: Tensor  # [requests + 1] int32
    kv_lens: Tensor  # [requests] int32

    @property
    def num_requests(self) -> int:
        return self.kv_lens.shape[0]

    def requests(self) -> Iterator[Request]:
        """The requests that have work, read on the host. Padding requests are left out."""
        starts = self.cu_seqlens_q.tolist()
        for number, kv_len in enumerate(self.kv_lens.tolist()):
            q_len = starts[number + 1] - starts[number]
            if q_len and kv_len:
                yield Request(number, starts[number], q_len, kv_len)

    def check(self, device: torch.device) -> None:
        """Checks shapes and types."""
        for name, ndim in (("page_table", 2), ("cu_seqlens_q", 1), ("kv_lens", 1)):
            tensor = getattr(self, name)
            if tensor.ndim != ndim or tensor.dtype != torch.int32 or tensor.device != device:
                raise ThresherError(
                    f"{name} must be a {ndim}-D int32 tensor on {device}; "
                    f"got {tensor.ndim}-D {tensor.dtype} on {tensor.device}"
                )
        if not len(self.page_table) == len(self.cu_seqlens_q) - 1 == self.num_requests:
            raise ThresherError(
                f"kv_lens has {self.num_requests} requests, so page_table needs as many rows and "
                f"cu_seqlens_q one more; got {len(self.page_table)} and {len(self.cu_seqlens_q)}"
            )

    def check_against(self, q: Tensor, kv: PagedKV) -> None:
        """On a CPU, where that costs no sync, it checks the values too."""
        if kv.page_size % PAGE_MULTIPLE and self.page_table.shape[1] > 1:
            raise ThresherError(f"page size {kv.page_size} is not a multiple of {PAGE_MULTIPLE}")
        if q.device.type == "cpu":
            for request in self.requests():
                self._check_request(request, len(q), kv)

    def _check_request(self, request: Request, num_tokens: int, kv: PagedKV) -> None:
        number, token, q_len, kv_len = request
        if token < 0 or q_len < 0 or token + q_len > num_tokens:
            raise ThresherError(f"cu_seqlens_q must rise from 0 to at most {num_tokens} tokens")
        capacity = self.page_table.shape[1] * kv.page_size
        if not q_len <= kv_len <= capacity:
            raise ThresherError(
                f"kv_lens[{number}] is {kv_len}: it must include the request's {q_len} new tokens "
                f"and fit its {capacity} page slots"
            )
        pages = self.page_table[number, : cdiv(kv_len, kv.page_size)]
        if pages.min() < 0 or pages.max() >= len(kv.k):
            raise ThresherError(f"page_table[{number}] names a page outside the {len(kv.k)} pages")
