"""One layer's paged keys and values."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from thresher.errors import ThresherError
from thresher.paging.key_copy import bits_of, shape_for

PAGE_MULTIPLE = 16

Location = tuple[int, torch.Size, tuple[int, ...], torch.dtype]


def location(tensor: Tensor | None) -> Location | None:
    """All that a kernel's launch takes from a tensor."""
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether every row starts on its own 16-byte boundary."""
    return not tensor.data_ptr() % 16 and all(
        step and not step * tensor.itemsize % 16 for step in tensor.stride()[:-1]
    )


def row_units(pages: Tensor) -> tuple[int, int, int]:
    """The most bytes that a head's rows are all a multiple of apart, and the strides of pages and
    of rows in that unit. A kernel can then name a row in 32 bits."""
    (count, rows), strides = pages.shape[:2], pages.stride()[:2]
    unit = math.gcd(*strides)
    per_page, per_row = (stride // unit for stride in strides)
    if (count - 1) * per_page + (rows - 1) * per_row >> 32:
        raise ThresherError(f"a cache this large needs rounder strides than {strides}")
    return unit * pages.itemsize, per_page % 2**32, per_row % 2**32


@dataclass(frozen=True)
class PagedKV:
    """Keys and values as `[pages, page_size, num_kv_heads, head_dim]`, any strides but the last.

    An FP8 cache comes with float32 scales, `[num_kv_heads]`: real value = stored value * scale.
    `key_copy` is of the real keys, and laid out as `paging.key_copy` says.
    """

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    key_copy: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def copy_bits(self) -> int:
        return 0 if self.key_copy is None else bits_of(self.key_copy, self.k.shape[3])

    @cached_property
    def location(self) -> tuple[Location | None, ...]:
        return tuple(map(location, (self.k, self.v, self.k_scale, self.v_scale, self.key_copy)))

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

    def store(self, page: Tensor, row: Tensor, keys: Tensor, values: Tensor) -> None:
        """`[tokens, kv_heads, head_dim]`. What is too large for FP8 becomes its largest number."""
        for cache, scale, new in (self.k, self.k_scale, keys), (self.v, self.v_scale, values):
            if scale is not None:
                largest = torch.finfo(cache.dtype).max
                new = (new / scale[:, None]).clamp(-largest, largest).to(cache.dtype)
            cache[page, row] = new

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
        for name, scale in ("k_scale", self.k_scale), ("v_scale", self.v_scale):
            if self.k_scale is not None or scale is not None:
                check_by_head(name, scale, self.num_kv_heads, q.device)
        if (copy := self.key_copy) is not None and (
            (copy.ndim, copy.dtype, copy.device) != (4, torch.uint8, k.device)
            or copy.shape != shape_for(k, self.copy_bits)
            or not copy[:1].is_contiguous()
        ):
            raise ThresherError("key_copy is not of these pages; `new_key_copy` makes one")


def check_by_head(name: str, values: Tensor | None, heads: int, device: torch.device) -> None:
    if (
        values is None
        or (values.shape, values.dtype, values.device) != ((heads,), torch.float32, device)
        or not values.is_contiguous()
    ):
        raise ThresherError(
            f"{name} must be a contiguous float32 tensor of shape [{heads}] on {device}"
        )
