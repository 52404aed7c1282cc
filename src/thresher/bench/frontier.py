"""Speed-up against KL on a model's own activations, for our rule and for `blasst`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from thresher.attention.api import SparseAttention
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import Calibrated
from thresher.bench.cases import paged
from thresher.bench.peers import dense_peer
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.calibration.evaluate import evaluate
from thresher.calibration.replay import Layer
from thresher.calibration.texts import Tokenizer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.paging.cache import PagedKV
from thresher.policy.calibration import Calibration
from thresher.policy.checkpoint import Policy
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.record import Goal
from thresher.policy.rule import Phase

SPARSITIES = 0.6, 0.75, 0.82, 0.87, 0.91
BLASST_THRESHOLDS = 0.003, 0.02, 0.08, 0.25


@dataclass(frozen=True)
class Point:
    """Of prefill. Times are summed over the layers."""

    rule: str
    sparsity: float
    kl: float
    ms: float
    peer: str
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


def bench_frontier(
    engine: TransformersEngine,
    calibration: Calibration,
    tokenizer: Tokenizer,
    texts: Sequence[list[int]],
    page_size: int,
    track: Track,
) -> list[Point]:
    """KL is over all `texts`, and the first is timed."""
    length = len(texts[0])
    policies: list[Policy] = [calibration.retarget(Goal(None, s)) for s in SPARSITIES]
    policies += [ScaleFactors({Phase.PREFILL: Fit(t * length)}) for t in BLASST_THRESHOLDS]
    qualities = [
        evaluate(engine, policy, tokenizer, texts, length, decode_tokens=0, questions=0).quality
        for policy in track(policies, "KL")
    ]
    times, names = [], []

    def time_layer(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, out: Tensor) -> bool:
        rows = torch.cat([kv.k[0], kv.v[0]], -1)
        problem = paged(q.contiguous(), [rows], [length], page_size=page_size)
        tensors, where = (problem.q, problem.kv), (layer.heads, length, q.device)
        runs = [
            partial(attention.attend, layer.index, *tensors, out, softmax)
            for attention in (
                SparseAttention.for_batch(*tensors, problem.batch, p.rule, Calibrated(p, *where))
                for p in policies
            )
        ]
        peer = dense_peer(problem, softmax.scale)
        names.append(peer.name)
        times.append(median_ms([*runs, peer.run], q.device, 5, in_graphs=q.is_cuda))
        return False

    engine.tap(texts[0], time_layer)
    *own, peer_ms = np.sum(times, 0).tolist()
    return [
        Point(policy.rule.name, quality.prefill_sparsity, quality.kl, ms, names[0], peer_ms)
        for policy, quality, ms in zip(policies, qualities, own, strict=True)
    ]
