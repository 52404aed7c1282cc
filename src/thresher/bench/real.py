"""Attention over a model's own activations, under its calibration."""

from dataclasses import replace

import torch
from torch import Tensor

from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import ByLayer, Calibrated
from thresher.bench.cases import Problem, paged
from thresher.bench.kernels import Case, Timing, planned_and_run, relative_error, require
from thresher.bench.peers import dense_peer
from thresher.bench.timing import median_ms
from thresher.calibration.replay import Layer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.paging.cache import PagedKV
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import BLOCK_ROWS, Rule

NEXT_TURNS = 256, 1024
"""New tokens at the end of the text."""


def _real(
    name: str, problem: Problem, rule: Rule, skipping: ByLayer, softmax: Softmax, layer: int
) -> Timing:
    q, kv, batch = problem.q, problem.kv, problem.batch
    peer, stats, q_len = dense_peer(problem, softmax.scale), TileStats(), int(batch.cu_seqlens_q[1])
    ours, _ = planned_and_run(problem, rule, skipping, softmax, layer)
    out = ours(stats)
    # The reference is slow, so it checks the first request's last two blocks.
    rows = slice(max((q_len - 1) // BLOCK_ROWS - 1, 0) * BLOCK_ROWS, q_len)
    starts = batch.kv_lens.new_tensor([0, q_len - rows.start])
    tail = replace(
        batch, page_table=batch.page_table[:1], cu_seqlens_q=starts, kv_lens=batch.kv_lens[:1]
    )
    expected = torch.empty_like(q[rows])
    reference = SparseAttention.for_batch(q[rows], kv, tail, rule, skipping, backend="cpu")
    reference.attend(layer, q[rows], kv, expected, softmax)
    require(relative_error(out[rows], expected), name)
    ms, peer_ms = median_ms([ours, peer.run], q.device, 20, in_graphs=q.is_cuda)
    return Timing(
        name, "real", stats.sparsity, relative_error(out, peer.run()), ms, peer.name, peer_ms
    )


def bench_real(
    engine: TransformersEngine, policy: Policy, tokens: list[int], page_size: int
) -> list[Timing]:
    """Each layer's dense activations on `tokens`, under its thresholds. Times add over layers.

    On a GPU both sides run in graphs, since an engine plans a batch once for all layers.
    """
    length, requests = len(tokens), 32 if engine.model.device.type == "cuda" else 2
    cases = [
        Case(1, length, length, ()),
        Case(requests, 1, length, (), requests > 2, policy.rule.decode_screen),
        *(Case(1, new, length, ()) for new in NEXT_TURNS if length > 3 * max(NEXT_TURNS)),
    ]
    layers: dict[Case, list[Timing]] = {case: [] for case in cases}

    def tap(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, _: Tensor) -> bool:
        skipping = Calibrated(policy, layer.heads, length, q.device, {layer.index: layer.name})
        rows = torch.cat([kv.k[0], kv.v[0]], -1)
        for case in cases:
            # Several requests are the text's last steps, each with pages of its own.
            prefixes = [rows[: length - back] for back in reversed(range(case.requests))]
            new, q_lens = q[-case.requests * case.q_len :], [case.q_len] * case.requests
            problem = paged(new.contiguous(), prefixes, q_lens, page_size=page_size)
            problem = replace(problem, kv=with_key_copy(problem.kv, case.screen.bits))
            timing = _real(str(case), problem, policy.rule, skipping, softmax, layer.index)
            layers[case].append(timing)
        return False

    engine.tap(tokens, tap)
    return [
        replace(
            rows[0],
            sparsity=sum(row.sparsity for row in rows) / len(rows),
            error=sum(row.error for row in rows) / len(rows),
            ms=sum(row.ms for row in rows),
            peer_ms=sum(row.peer_ms for row in rows),
        )
        for rows in layers.values()
    ]
