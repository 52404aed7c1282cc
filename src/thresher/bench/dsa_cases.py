"""DSA problems to time, at DeepSeek-V3.2's sizes, each with the result it must give.

`Source(requests, new, length, device)` says what batch a case is for.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from thresher.dsa import operations, reference
from thresher.dsa.shard import ONE_RANK
from thresher.dsa.synthetic import Source
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import Tokens, slots_of, tokens_of

INDEX_HEADS, MLA_HEADS, TOP_K = 64, 128, 2048
SOFTMAX_SCALE = 192**-0.5


def _checked_rows(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})


@dataclass(frozen=True)
class IndexerCase:
    """From queries to indices. The plan is made beforehand, as one serves all layers."""

    q: Tensor
    weights: Tensor
    cache: Tensor
    batch: RaggedBatch
    indexer: operations.Indexer
    indices: Tensor

    @classmethod
    def of(cls, source: Source, heads: int = INDEX_HEADS, k: int = TOP_K) -> Self:
        batch, count = source.batch(), source.num_tokens
        indexer = operations.Indexer(count, heads, source.device, ONE_RANK)
        indexer.prepare(batch, count, source.length, source.starts, source.new == 1)
        indices = batch.kv_lens.new_empty((count, k))
        return cls(*source.index_queries(heads), source.index_cache(), batch, indexer, indices)

    def run(self) -> Tensor:
        self.indexer.select(self.q, self.weights, self.cache, self.indices)
        return self.indices

    def error(self, indices: Tensor, picked: Tensor | None = None) -> float:
        """The share of the reference's keys that a few rows miss; of all tokens or the `picked`."""
        rows = _checked_rows(len(indices))
        own = rows if picked is None else picked[rows].tolist()
        tokens = Tokens(*(part[own] for part in tokens_of(self.batch, len(self.q))))
        q = self.q.view(torch.uint8)[own].view(self.q.dtype)
        arguments = self.weights[own], self.cache, self.batch.page_table, tokens, indices.shape[1]
        pairs = zip(reference.select(q, *arguments)[1], indices[rows], strict=True)
        return 1 - torch.stack([torch.isin(*pair) for pair in pairs]).float().mean().item()


@dataclass(frozen=True)
class MlaCase:
    """From indices to the output, over keys scattered evenly."""

    parts: tuple[Tensor, Tensor]
    cache: Tensor
    page_table: Tensor
    requests: Tensor
    positions: Tensor

    @classmethod
    def of(
        cls,
        source: Source,
        heads: int = MLA_HEADS,
        fp8: bool = False,
        k: int = TOP_K,
        apart: bool = False,
    ) -> Self:
        batch = source.batch()
        requests = tokens_of(batch, source.num_tokens).requests.int()
        q, cache = source.mla_parts(heads, apart), source.mla_cache(fp8)
        return cls(q, cache, batch.page_table, requests, source.positions(k))

    def run(self) -> Tensor:
        places = self.page_table, self.requests, self.positions
        return operations.attend_locally(
            self.parts, self.cache, *places, SOFTMAX_SCALE, ONE_RANK, with_lse=False
        )[0]

    def error(self, out: Tensor) -> float:
        """Of a few rows, relative to float32."""
        rows = _checked_rows(len(out))
        pages = self.page_table[self.requests[rows]]
        slots = slots_of(self.positions[rows], pages, self.cache.shape[1])
        q = torch.cat([part[rows] for part in self.parts], -1).float()
        exact, _ = reference.sparse_mla(q, self.cache, slots, SOFTMAX_SCALE)
        return ((out[rows] - exact).norm() / exact.norm()).item()
