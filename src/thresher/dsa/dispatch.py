"""Decides by measurement which calls go to DeepGEMM or FlashMLA."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

DEEP_GEMM, FLASH_MLA = "DeepGEMM", "FlashMLA"
PREFILL_TOKENS = 256
"""From so many tokens on, a call counts as a prefill."""

PEER_MARGIN = 0.97
"""A peer must take less than this share of our time, so that noise seldom decides."""

logger = logging.getLogger("vllm.thresher")


class Variant(NamedTuple):
    """Calls that are decided as one."""

    peer: str
    prefill: bool
    heads: int
    cache_dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, peer: str, q: Tensor, cache: Tensor) -> Self:
        return cls(peer, len(q) >= PREFILL_TOKENS, q.shape[1], cache.dtype, q.device)


to_peers: set[Variant] = set()


def _milliseconds(run: Callable[[], object], in_graph: bool) -> float:
    from triton.testing import do_bench

    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        run = graph.replay
    return do_bench(run, warmup=2, rep=10, return_mode="median")


def decide(
    variant: Variant, run: Callable[[], Tensor], agree: Callable[[Tensor, Tensor], bool]
) -> bool:
    """Whether the peer gets the variant: it must agree with our result, and be faster."""
    to_peers.discard(variant)
    own, own_ms = run().clone(), _milliseconds(run, not variant.prefill)
    to_peers.add(variant)
    try:
        agrees, peer_ms = agree(run(), own), _milliseconds(run, not variant.prefill)
    finally:
        to_peers.discard(variant)
    logger.info(
        "DSA %s with %d heads: %s takes %.3f ms%s, Thresher %.3f ms.",
        "prefill" if variant.prefill else "decode",
        variant.heads,
        variant.peer,
        peer_ms,
        "" if agrees else " and gives another result",
        own_ms,
    )
    if agrees and peer_ms < PEER_MARGIN * own_ms:
        to_peers.add(variant)
    return variant in to_peers
