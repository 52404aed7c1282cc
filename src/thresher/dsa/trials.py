"""The calls on which our kernels and their peers are timed at start-up."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from thresher.dsa import device, dispatch, operations, peers
from thresher.dsa.backends.triton.plan import TILE_KEYS
from thresher.dsa.backends.triton.slots import find_slots
from thresher.dsa.dispatch import DECODE_LOGITS, DEEP_GEMM, OWN, PREFILL_LOGITS, Run, Variant
from thresher.dsa.scorer import PEER_DECODE_TOKENS

if TYPE_CHECKING:
    from thresher.dsa.warmup import Model

LOGITS_SHAPES = {
    DECODE_LOGITS: [
        (requests, 1, length)
        for requests in (1, 4, 16, PEER_DECODE_TOKENS)
        for length in (16384, 131072)
    ],
    PREFILL_LOGITS: [(1, new, 32768) for new in (8, 96, 396, 1584)],
}
"""Requests, new tokens and keys. A graph replays at any length, so decode must do well at two."""

MLA_TOKENS = {
    1 << 19: (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 64, 72, 96, 128, 136, 192, 256),
    1 << 15: (272, 384, 512, 1024, 2048),
}
"""By the keys they choose among: decoding requests share none, and a chunk's tokens many. Our
kernel is at its worst just past a whole wave of CTAs, as at 40, 72, 136 and 272."""

Trials = Iterator[tuple[int, dict[str, Run]]]
logger = logging.getLogger("vllm.thresher")


def _same_keys(first: Tensor, second: Tensor) -> bool:
    """But for a few near the k-th, which rounding may swap."""
    shared = torch.cat([first, second], 1).sort().values.diff() == 0
    return bool(shared.sum() > 0.98 * first.numel())


def _same_output(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() < 0.02 * second.norm())


def _logits_runs(model: "Model", shape: tuple[int, int, int]) -> dict[str, Run]:
    source = model.source(*shape)
    (q, weights), cache = source.index_queries(model.index_heads), source.index_cache()
    indices, batch = cache.new_empty((len(q), model.k), dtype=torch.int32), source.batch()
    indexers: dict[str, operations.Indexer] = {}

    def run(kernel: str) -> Tensor:
        """The first call also plans, so that a peer's failure to do so is counted as its own."""
        if kernel not in indexers:
            indexers[kernel] = made = operations.Indexer(len(q), q.shape[1], q.device, model.shard)
            made.prepare(batch, len(q), source.length)
            assert made.scorer is not None
            made.scorer.prepare(source.starts, source.new == 1, kernel)
        indexers[kernel].select_locally(q, weights, cache, indices)
        return indices

    return {kernel: partial(run, kernel) for kernel in (OWN, DEEP_GEMM)}


def time_logits(model: "Model", variant: Variant) -> None:
    usable = model.page_size == TILE_KEYS and peers.installed(DEEP_GEMM, model.device)
    if usable and variant not in dispatch.slowdowns:
        shapes = LOGITS_SHAPES[variant.operation]
        trials = ((shape[0] * shape[1], _logits_runs(model, shape)) for shape in shapes)
        dispatch.measure(variant, trials, _same_keys)
        logger.info("DSA's %s.", dispatch.describe(variant))


def _attend(kernel: str, *arguments: object) -> Tensor:
    return device.MLA_KERNELS[kernel](*arguments, 0.05)[0]


def _mla_trials(model: "Model", rivals: list[str]) -> Trials:
    """Of many rows one is short and one empty, whose holes must not reach page 0's NaN."""
    for length, sizes in MLA_TOKENS.items():
        source = model.source(1, max(sizes), length)
        cache, table = source.mla_cache(model.fp8), source.batch().page_table
        if model.null_page:
            cache[0] = 0
        positions = source.positions(model.k)
        positions[-2, 5:] = positions[-1] = -1
        requests = positions.new_zeros(len(positions))
        slots, lengths = find_slots(positions, table, requests, model.page_size, model.shard)
        for tokens in sizes:
            q = model.source(1, tokens, length).mla_parts(model.mla_heads, model.apart)
            takers = peers.mla_takers(q, cache, slots, model.shard.world > 1)
            arguments = q, cache, slots[:tokens], lengths[:tokens]
            kernels = OWN, *(name for name in takers if name in rivals)
            yield tokens, {name: partial(_attend, name, *arguments) for name in kernels}


def time_mla(model: "Model", variant: Variant) -> None:
    names = (name for name in device.MLA_KERNELS if name != OWN)
    if rivals := [name for name in names if peers.installed(name, model.device)]:
        with peers.keeping_nothing():
            dispatch.measure(variant, _mla_trials(model, rivals), _same_output)
        logger.info("DSA's %s.", dispatch.describe(variant))
