"""One tensor-parallel rank's share of a layer's selection and attention, beside stock vLLM's.

Both run in a CUDA graph. The exchange between ranks is left out, and its bytes are counted.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from thresher.bench import dsa_stock
from thresher.bench.dsa import BUDGET_MS, Report, case_name, check, require_peers
from thresher.bench.dsa_cases import INDEX_HEADS, MLA_HEADS, TOP_K, IndexerCase, MlaCase
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.dsa import device as kernels
from thresher.dsa.caches import LATENT_DIM, ROPE_DIM
from thresher.dsa.rows import Deal, Ranks, Share
from thresher.dsa.shard import ONE_RANK
from thresher.dsa.synthetic import Source
from thresher.dsa.warmup import Model

SHAPES = [
    *((1, 4096, length) for length in (8192, 32768, 131072)),
    (1, 512, 131072),
    (64, 1, 8192),
    *((count, 1, 131072) for count in (1, 16, 64)),
]
"""Requests, new tokens of each, and their keys."""


@dataclass(frozen=True)
class Timing:
    """`releases` are those of vLLM that divide the work so. The bytes are what a rank receives."""

    case: str
    releases: str
    ms: float
    stock_ms: float
    attention_by: str
    exchange_bytes: int
    stock_exchange_bytes: int

    @property
    def speedup(self) -> float:
        return self.stock_ms / self.ms


def _all_ranks(case: IndexerCase, source: Source, world: int) -> Tensor:
    """What a gather of the dealt rows returns, from each rank's turn on this device."""
    parts: list[Tensor] = []

    def keep(own: Tensor) -> Tensor:
        parts.append(own)
        return own.repeat(world, 1)

    for rank in range(world):
        deal = Deal(case.indexer, case.batch, len(case.q), source.length, Ranks(rank, world, keep))
        deal.select(case.q, case.weights, case.cache, case.indices)
    return torch.cat(parts)


def _layer(source: Source, fp8: bool, world: int, tokens: np.ndarray | None, name: str) -> Timing:
    """With this rank's heads of all tokens, or under ShardQ with all heads of its `tokens`."""
    indexer, heads, count = IndexerCase.of(source), MLA_HEADS // world, source.num_tokens
    step = indexer.indexer, indexer.batch, count, source.length
    select: Callable[..., None] = indexer.indexer.select
    received, stock_received, picked = 0, 0, None
    if tokens is not None:
        select, picked = Share(*step, tokens).select, torch.as_tensor(tokens, device=source.device)
        queries = len(tokens) * (MLA_HEADS - heads) * (LATENT_DIM + ROPE_DIM)
        received = stock_received = 2 * (queries + (count - len(tokens)) * heads * LATENT_DIM)
    elif world > 1 and source.new > 1:
        gathered = _all_ranks(indexer, source, world)
        select = Deal(*step, Ranks(0, world, lambda _: gathered)).select
        received = gathered.nbytes // world * (world - 1)
    rows = replace(source, new=source.new if tokens is None else len(tokens))
    own = MlaCase.of(rows, heads if tokens is None else MLA_HEADS, fp8, apart=tokens is None)
    stock = replace(own, positions=own.positions.clone())
    attend, kernel = own.run, kernels.mla_kernel(own.parts, own.cache, own.positions, False)
    if dsa_stock.expands(source, heads, fp8):
        attend, kernel = dsa_stock.attention(own, source, heads), "vLLM"
    sides = (
        (partial(select, indexer.q, indexer.weights, indexer.cache, own.positions), attend),
        (
            dsa_stock.selection(indexer, source, stock.positions, picked),
            dsa_stock.attention(stock, source, heads),
        ),
    )
    runs = [lambda side=side: [stage() for stage in side][-1] for side in sides]
    for whose, case, run in zip(("our", "vLLM's"), (own, stock), runs, strict=True):
        check(f"{whose} output", case.error(run()))
        check(f"{whose} selection", indexer.error(case.positions, picked))
    ms, stock_ms = median_ms(runs, source.device, BUDGET_MS, in_graphs=True)
    return Timing(_name(source, fp8), name, ms, stock_ms, kernel, received, stock_received)


def _name(source: Source, fp8: bool) -> str:
    return f"{case_name(source)}, {'FP8' if fp8 else 'bf16'}"


def _rows(world: int, device: torch.device) -> Iterator[tuple[str, Callable[[], Timing]]]:
    for fp8 in (False, True):
        for source in (Source(*shape, device) for shape in SHAPES):
            tokens = dsa_stock.shardq_tokens(source, MLA_HEADS // world, fp8, world)
            ways = {"0.26, 0.35": None} if tokens is None else {"0.26": None, "0.35": tokens}
            for releases, own in ways.items():
                row = partial(_layer, source, fp8, world, own, releases)
                yield f"{_name(source, fp8)}, as vLLM {releases}", row


def bench_ranks(device: torch.device, world: int, track: Track) -> Report[Timing]:
    require_peers(device)
    models = [(heads, fp8) for heads in {MLA_HEADS // world, MLA_HEADS} for fp8 in (False, True)]
    for heads, fp8 in track(models, "prewarm"):
        apart = heads == MLA_HEADS // world
        Model(INDEX_HEADS, heads, TOP_K, fp8, 64, ONE_RANK, device, apart, null_page=True).warm()
    return Report.of(track(list(_rows(world, device)), "DSA"))
