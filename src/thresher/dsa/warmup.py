"""Compiles each variant before traffic does, and has it timed beside its peers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from thresher.dsa import operations
from thresher.dsa.dispatch import DECODE_LOGITS, OWN, PREFILL_LOGITS
from thresher.dsa.shard import ONE_RANK, Shard
from thresher.dsa.synthetic import Source
from thresher.errors import first_line
from thresher.paging.tokens import requests_of

PREFILL = {"requests": 1, "new": 396, "length": 32768}
DECODE = {"requests": 16, "new": 1, "length": 16384}

logger = logging.getLogger("vllm.thresher")


@dataclass(frozen=True)
class Model:
    """A model's sizes on one rank.

    `apart` says that MLA's queries come in two tensors, as they do in vLLM on a rank's own heads.
    `null_page` says that page 0 holds no NaN, as in vLLM, so that a peer may read it for a hole.
    """

    index_heads: int
    mla_heads: int
    k: int
    fp8: bool
    page_size: int
    shard: Shard
    device: torch.device
    apart: bool = False
    null_page: bool = False

    def source(self, requests: int, new: int, length: int) -> Source:
        return Source(requests, new, length, self.device, self.page_size)

    def _indexer(self, sizes: dict[str, int], operation: str | None) -> str:
        source = self.source(**sizes)
        (q, weights), cache = source.index_queries(self.index_heads), source.index_cache()
        indices = cache.new_empty((len(q), self.k), dtype=torch.int32)
        indexer = operations.Indexer(len(q), self.index_heads, self.device, self.shard)
        indexer.prepare(source.batch(), len(q), source.length)
        indexer.select_locally(q, weights, cache, indices)
        if indexer.scorer is None or operation is None:
            return OWN
        from thresher.dsa import trials

        trials.time_logits(self, indexer.scorer.variant(operation))
        indexer.scorer.prepare(source.starts, source.new == 1)
        return indexer.scorer.kernel

    def _mla(self, sizes: dict[str, int], timed: bool) -> str:
        source = self.source(**sizes)
        q, cache = source.mla_parts(self.mla_heads, self.apart), source.mla_cache(self.fp8)
        batch, positions = source.batch(), source.positions(self.k)
        places = batch.page_table, requests_of(batch.cu_seqlens_q, len(positions)), positions
        operations.attend_locally(q, cache, *places, 0.05, self.shard)
        if not cache.is_cuda:
            return OWN
        from thresher.dsa import device, trials

        if timed:
            trials.time_mla(self, device.mla_variant(self.mla_heads, cache))
        return device.mla_kernel(q, cache, positions, with_lse=not self.apart)

    def _merge(self) -> str:
        """Without the collective, which would hang if another rank failed."""
        pairs = torch.zeros(2, 1, self.k, dtype=torch.int32, device=self.device)
        operations.merge([pairs] * self.shard.world, pairs[0].clone())
        return OWN

    def warm(self) -> dict[str, str]:
        """See `prewarm`."""
        variants: dict[str, Callable[[], str]] = {
            "paged prefill": partial(self._indexer, PREFILL, None),
            "contiguous prefill": partial(self._indexer, PREFILL, PREFILL_LOGITS),
            "decode": partial(self._indexer, DECODE, DECODE_LOGITS),
            "MLA prefill": partial(self._mla, PREFILL, timed=True),
            "MLA decode": partial(self._mla, DECODE, timed=False),
            "DCP merge": self._merge,
        }
        served = {}
        for name, variant in variants.items():
            try:
                with torch.no_grad(), torch.cuda.device_of(torch.empty(0, device=self.device)):
                    served[name] = variant()
            except Exception as error:
                logger.warning(
                    "Thresher could not prewarm DSA's %s; it compiles on demand: %s",
                    name,
                    first_line(error),
                )
        return served


def prewarm(
    index_heads: int,
    mla_heads: int,
    k: int,
    *,
    fp8: bool = False,
    page_size: int = 64,
    shard: Shard = ONE_RANK,
    device: torch.device | str = "cuda",
) -> dict[str, str]:
    """Compiles the kernels for such a model, so that no length compiles another.

    It also times them beside the kernels that vLLM brings, at a range of sizes. Later calls go to
    a peer that gave the same result faster at their size. A variant that fails is named in a
    warning and left to compile on demand.

    Args:
        fp8: whether MLA's cache is `fp8_ds_mla`.

    Returns:
        Whose kernel serves each variant that did not fail, at 396 tokens or 16 decoding requests.
    """
    where = torch.empty(0, device=device).device
    return Model(index_heads, mla_heads, k, fp8, page_size, shard, where).warm()
