"""Compiles each variant before traffic does."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from thresher.dsa import dispatch, operations
from thresher.dsa.caches import LATENT_DIM, ROPE_DIM
from thresher.dsa.shard import ONE_RANK, Shard
from thresher.dsa.synthetic import Source
from thresher.errors import first_line
from thresher.paging.tokens import requests_of

OWN = "Thresher"
PREFILL = {"requests": 1, "new": 396, "length": 32768}
DECODE = {"requests": 16, "new": 1, "length": 16384}

logger = logging.getLogger("vllm.thresher")


def _same_keys(first: Tensor, second: Tensor) -> bool:
    """But for a few near the k-th, which rounding may swap."""
    shared = torch.cat([first, second], 1).sort().values.diff() == 0
    return bool(shared.sum() > 0.98 * first.numel())


def _same_output(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() < 0.02 * second.norm())


@dataclass(frozen=True)
class _Variants:
    """Each method runs one variant, and returns whose kernel serves it."""

    index_heads: int
    mla_heads: int
    k: int
    fp8: bool
    page_size: int
    shard: Shard
    device: torch.device

    def _source(self, sizes: dict[str, int]) -> Source:
        return Source(device=self.device, page_size=self.page_size, **sizes)

    def _rival(self, peer: str, q: Tensor, cache: Tensor, run: Callable[[], Tensor]) -> str:
        if not q.is_cuda:
            return OWN
        from thresher.dsa import peers

        agree = _same_keys if peer == dispatch.DEEP_GEMM else _same_output
        variant = dispatch.Variant.of(peer, q, cache)
        return (
            peer
            if peers.installed(peer, q.device) and dispatch.decide(variant, run, agree)
            else OWN
        )

    def indexer(self, sizes: dict[str, int], rivalled: bool) -> str:
        source = self._source(sizes)
        (q, weights), cache = source.index_queries(self.index_heads), source.index_cache()
        indices = cache.new_empty((len(q), self.k), dtype=torch.int32)
        indexer = operations.Indexer(len(q), self.index_heads, self.device, self.shard)
        starts = range(0, len(q) + 1, source.new) if rivalled else ()
        indexer.prepare(source.batch(), len(q), source.length, starts)

        def run() -> Tensor:
            indexer.select_locally(q, weights, cache, indices)
            return indices

        run()
        return self._rival(dispatch.DEEP_GEMM, q, cache, run) if rivalled else OWN

    def mla(self, sizes: dict[str, int]) -> str:
        """With a short row and an empty one, whose holes must not reach page 0's NaN."""
        source = self._source(sizes)
        q, cache, batch = (
            source.mla_queries(self.mla_heads),
            source.mla_cache(self.fp8),
            source.batch(),
        )
        positions, requests = source.positions(self.k), requests_of(batch.cu_seqlens_q, len(q))
        positions[0, 5:] = positions[1] = -1
        parts = q[..., :LATENT_DIM], q[..., -ROPE_DIM:]
        arguments = parts, cache, batch.page_table, requests, positions, 0.05, self.shard

        def run() -> Tensor:
            return operations.attend_locally(*arguments)[0]

        run()
        return self._rival(dispatch.FLASH_MLA, q, cache, run)

    def merge(self) -> str:
        """Without the collective, which would hang if another rank failed."""
        pairs = torch.zeros(2, 1, self.k, dtype=torch.int32, device=self.device)
        operations.merge([pairs] * self.shard.world, pairs[0].clone())
        return OWN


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

    It also times them beside DeepGEMM and FlashMLA, if vLLM brings those. Later calls go to a peer
    that gave the same result faster. A variant that fails is named in a warning and left to
    compile on demand.

    Args:
        fp8: whether MLA's cache is `fp8_ds_mla`.

    Returns:
        Whose kernel serves each variant that did not fail.
    """
    anchor = torch.empty(0, device=device)
    model = _Variants(index_heads, mla_heads, k, fp8, page_size, shard, anchor.device)
    variants: dict[str, Callable[[], str]] = {
        "paged prefill": partial(model.indexer, PREFILL, rivalled=False),
        "contiguous prefill": partial(model.indexer, PREFILL, rivalled=True),
        "decode": partial(model.indexer, DECODE, rivalled=True),
        "MLA prefill": partial(model.mla, PREFILL),
        "MLA decode": partial(model.mla, DECODE),
        "DCP merge": model.merge,
    }
    served = {}
    for name, variant in variants.items():
        try:
            with torch.no_grad(), torch.cuda.device_of(anchor):
                served[name] = variant()
        except Exception as error:
            logger.warning(
                "Thresher could not prewarm DSA's %s; it compiles on demand: %s",
                name,
                first_line(error),
            )
    return served
