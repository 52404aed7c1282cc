"""One layer's paged keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from thresher.errors import ThresherError

PAGE_MULTIPLE = 16


@dataclass(frozen=True)
class PagedKV:
    """Keys and values as `[pages, page_size, num_kv_heads, head_dim]`, any strides but the last.

    An FP8 cache comes with float32 scales, `[num_kv_heads]`: real value = stored value * scale.
    Given a `sketch` of the keys, decode is screened from it.
    """

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    sketch: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[2]

    def places(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The page and the row of each of a request's first `length` keys."""
        positions = torch.arange(length, device=pages.device)
        return pages[positions // self.page_size].long(), positions % self.page_size

    def gather(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """A request's first `length` keys and values: float32 `[kv_heads, length, head_dim]`."""
        page, row = self.places(pages, length)

        def read(cache: Tensor, scale: Tensor | None) -> Tensor:
            rows = cache[page, row].transpose(0, 1).float().contiguous()
            return rows if scale is None else rows * scale[:, None, None]

        return read(self.k, self.k_scale), read(self.v, self.v_scale)

    def check(self, q: Tensor) -> None:
        """Raises unless `q`, `[tokens, num_q_heads, head_dim]`, can attend to this cache."""
        k, v = self.k, self.v
        if q.ndim != 3 or k.ndim != 4 or k.shape != v.shape or q.shape[2] != k.shape[3]:
            raise ThresherError(
                "q must be [tokens, num_q_heads, head_dim] and k_pages and v_pages [pages, "
                f"page_size, num_kv_heads, head_dim]; got {list(q.shape)}, {list(k.shape)} and "
                f"{list(v.shape)}"
            )
        if not self.num_kv_heads or q.shape[1] % self.num_kv_heads:
            raise ThresherError(
                f"{q.shape[1]} query heads are not a multiple of {self.num_kv_heads} KV heads"
            )
        if not q.device == k.device == v.device:
            raise ThresherError(f"q is on {q.device}, k_pages on {k.device}, v_pages on {v.device}")
        if k.dtype != v.dtype or (self.k_scale is None and q.dtype != k.dtype):
            raise ThresherError(f"q is {q.dtype}, k_pages {k.dtype} and v_pages {v.dtype}")
        if q.stride(2) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
            raise ThresherError("q, k_pages and v_pages need stride 1 along head_dim")
