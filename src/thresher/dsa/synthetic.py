"""Random DSA problems over shuffled pages. They leave the global generators as they were."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thresher.dsa import operations
from thresher.dsa.caches import GROUP, INDEX_BYTES, LATENT_DIM, MLA_FIELDS, ROPE_DIM
from thresher.integers import cdiv
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import tokens_of

DISTINCT_PAGES = 2048
"""Further pages repeat these."""


@dataclass(frozen=True)
class Source:
    """`requests` with `new` tokens each, of `length` in all. Page 0 is no one's and holds NaN."""

    requests: int
    new: int
    length: int
    device: torch.device
    page_size: int = 64

    @property
    def num_tokens(self) -> int:
        return self.requests * self.new

    @property
    def starts(self) -> range:
        return range(0, self.num_tokens + 1, self.new)

    def _draw(self, function: Callable[..., Tensor], *sizes: int, seed: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        dtype = torch.int32 if function is torch.randperm else torch.float32
        return function(*sizes, dtype=dtype, device=self.device, generator=generator)

    def batch(self) -> RaggedBatch:
        pages = self.requests * cdiv(self.length, self.page_size)
        table = 1 + self._draw(torch.randperm, pages, seed=0).view(self.requests, -1)
        starts = self.new * torch.arange(self.requests + 1, device=self.device).int()
        return RaggedBatch(table, starts, torch.full_like(starts[1:], self.length))

    def _cache(self, write: Callable[..., None], dim: int, size: int, dtype: torch.dtype) -> Tensor:
        pages = self.batch().page_table.numel()
        cache = torch.empty(1 + pages, self.page_size, size, dtype=dtype, device=self.device)
        cache[0].view(torch.uint8).fill_(255)
        first, *others = cache[1:].split(DISTINCT_PAGES)
        slots = torch.arange(len(first) * self.page_size, device=self.device)
        write(first, slots, self._draw(torch.randn, len(slots), dim, seed=1).bfloat16())
        for part in others:
            part.copy_(first[: len(part)])
        return cache

    def index_cache(self) -> Tensor:
        return self._cache(operations.write_index_keys, GROUP, INDEX_BYTES, torch.uint8)

    def mla_cache(self, fp8: bool) -> Tensor:
        dim = LATENT_DIM + ROPE_DIM
        layout = (sum(MLA_FIELDS), torch.uint8) if fp8 else (dim, torch.bfloat16)
        return self._cache(operations.write_latents, dim, *layout)

    def index_queries(self, heads: int) -> tuple[Tensor, Tensor]:
        """Quantised, and their weights."""
        q = self._draw(torch.randn, self.num_tokens, heads, GROUP, seed=2).bfloat16()
        weights = self._draw(torch.randn, self.num_tokens, heads, seed=3) * (heads * GROUP) ** -0.5
        return operations.quantise_queries(q, weights)

    def mla_queries(self, heads: int) -> Tensor:
        return self._draw(
            torch.randn, self.num_tokens, heads, LATENT_DIM + ROPE_DIM, seed=4
        ).bfloat16()

    def mla_parts(self, heads: int, apart: bool = False) -> tuple[Tensor, Tensor]:
        """The latent and rotary parts. Kept `apart`, they lie as vLLM's projections leave them."""
        latent, rope = self.mla_queries(heads).split([LATENT_DIM, ROPE_DIM], -1)
        return latent.transpose(0, 1).contiguous().transpose(0, 1) if apart else latent, rope

    def positions(self, k: int) -> Tensor:
        """For each token, `k` of the keys it sees, scattered evenly and in no order; else all."""
        visible = tokens_of(self.batch(), self.num_tokens).visible[:, None]
        order = self._draw(torch.rand, self.num_tokens, k, seed=5).argsort(1)
        first, end = (step * visible.clamp(min=k) // k for step in (order, order + 1))
        chosen = first + (self._draw(torch.rand, self.num_tokens, k, seed=6) * (end - first)).long()
        return torch.where(chosen < visible, chosen, -1).int()
