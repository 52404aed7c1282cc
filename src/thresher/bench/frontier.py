"""Prefill's speed-up against KL on a model's own activations, for our rules and for others'."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thresher.attention.api import SparseAttention
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Calibrated
from thresher.bench.cases import Problem, paged
from thresher.bench.peers import dense_peer
from thresher.bench.sparse_peers import SparsePeer
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.calibration.replay import Layer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.paging.cache import PagedKV
from thresher.policy.calibration import Calibration
from thresher.policy.checkpoint import Policy
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.record import Goal
from thresher.policy.rule import BLOCK_ROWS, Phase

SPARSITIES = 0.6, 0.75, 0.82, 0.87, 0.91
SAMPLED_SPARSITIES = 0.75, 0.82, 0.87, 0.91, 0.94
BLASST_THRESHOLDS = 0.003, 0.02, 0.08, 0.25
JUDGED_POSITIONS = 1024


@dataclass(frozen=True)
class Point:
    """Times are summed over the layers. Others' kernels do not tell their `sparsity`."""

    rule: str
    sparsity: float | None
    kl: float
    ms: float
    peer: str
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


class Prompt(NamedTuple):
    """One layer's view of it, whole and in pages."""

    layer: Layer
    kv: PagedKV
    softmax: Softmax
    problem: Problem


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Prompt, TileStats | None], Callable[[], Tensor]]


def _ours(policy: Policy, prompt: Prompt, stats: TileStats | None) -> Callable[[], Tensor]:
    layer, _, softmax, problem = prompt
    q, kv, out = problem.q, problem.kv, torch.empty_like(problem.q)
    skipping = Calibrated(policy, layer.heads, len(q), q.device, {layer.index: layer.name})
    attention = SparseAttention.for_batch(q, kv, problem.batch, policy.rule, skipping)

    def run() -> Tensor:
        attention.attend(layer.index, q, kv, out, softmax, stats)
        return out

    return run


def _theirs(
    peer: SparsePeer, setting: float, prompt: Prompt, _: TileStats | None
) -> Callable[[], Tensor]:
    tensors = prompt.problem.q, prompt.kv.k[0], prompt.kv.v[0]
    return peer.prepare(*tensors, prompt.softmax.scale, setting)


def contenders(
    calibrations: Sequence[Calibration], peers: Sequence[SparsePeer], length: int
) -> Iterator[Contender]:
    """Along each calibration's curve. `blasst` stands in for others' kernels if none is given."""
    policies: list[Policy] = [
        calibration.retarget(Goal(None, sparsity))
        for calibration in calibrations
        for sparsity in (SAMPLED_SPARSITIES if calibration.rule.prefill_floor < 1 else SPARSITIES)
    ]
    if not peers:
        policies += [ScaleFactors({Phase.PREFILL: Fit(t * length)}) for t in BLASST_THRESHOLDS]
    yield from (Contender(policy.rule.name, partial(_ours, policy)) for policy in policies)
    yield from (Contender(p.name, partial(_theirs, p, own)) for p in peers for own in p.settings)


def _prompt(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, page_size: int) -> Prompt:
    rows = torch.cat([kv.k[0], kv.v[0]], -1)
    return Prompt(layer, kv, softmax, paged(q.contiguous(), [rows], [len(q)], page_size=page_size))


def qualities(
    engine: TransformersEngine,
    all_contenders: Sequence[Contender],
    texts: Sequence[list[int]],
    page_size: int,
    track: Track,
) -> list[tuple[float | None, float]]:
    """Sparsity and KL. That is over the texts' last quarter, short of the blocks kept whole."""
    length = len(texts[0])
    last = max(length - 2 * BLOCK_ROWS - 1, length * 3 // 4)
    rows = torch.linspace(length * 3 // 4, last, JUDGED_POSITIONS).long().unique()
    rows, kls = rows.to(engine.model.device), np.zeros(len(all_contenders))
    all_stats = [TileStats() for _ in all_contenders]

    def log_probs(text: list[int], number: int | None) -> Tensor:
        def tap(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, out: Tensor) -> bool:
            if number is not None:
                prompt = _prompt(layer, q, kv, softmax, page_size)
                out.copy_(all_contenders[number].prepare(prompt, all_stats[number])())
            return number is not None

        return engine.tap(text, tap, rows).float().log_softmax(-1)

    for text in track(texts, "KL"):
        dense = log_probs(text, None)
        for number in range(len(all_contenders)):
            kls[number] += float((dense.exp() * (dense - log_probs(text, number))).sum(-1).mean())
    sparsities = (stats.sparsity if stats.tiles()[0] else None for stats in all_stats)
    return list(zip(sparsities, (kls / len(texts)).tolist(), strict=True))


def timings(
    engine: TransformersEngine, all_contenders: Sequence[Contender], text: list[int], page_size: int
) -> tuple[list[float], str]:
    """On dense attention's activations. The last time is the dense peer's, and so is the name."""
    times, names = [], []

    def tap(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, _: Tensor) -> bool:
        prompt = _prompt(layer, q, kv, softmax, page_size)
        peer = dense_peer(prompt.problem, softmax.scale)
        runs = [contender.prepare(prompt, None) for contender in all_contenders]
        names.append(peer.name)
        times.append(median_ms([*runs, peer.run], q.device, 5))
        return False

    engine.tap(text, tap)
    return np.sum(times, 0).tolist(), names[0]


def bench_frontier(
    engine: TransformersEngine,
    all_contenders: Sequence[Contender],
    texts: Sequence[list[int]],
    page_size: int,
    track: Track,
) -> list[Point]:
    """KL is over all `texts`, and the first is timed."""
    measured = qualities(engine, all_contenders, texts, page_size, track)
    (*own, peer_ms), peer = timings(engine, all_contenders, texts[0], page_size)
    return [
        Point(contender.name, *quality, ms, peer, peer_ms)
        for contender, quality, ms in zip(all_contenders, measured, own, strict=True)
    ]
