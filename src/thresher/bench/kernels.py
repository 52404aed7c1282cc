"""Our kernels beside the dense peer. Selection is timed with them; outputs are checked first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.call import Step, spec_for
from thresher.attention.functional import paged_attention
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import ByLayer, Calibrated, given_thresholds
from thresher.bench.cases import Problem, paged, planted
from thresher.bench.peers import dense_peer, modelopt_peer
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.calibration.replay import Layer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.paging.cache import PagedKV
from thresher.policy.checkpoint import Policy
from thresher.policy.routing import Routing
from thresher.policy.rule import BLOCK_ROWS, SCREENED, DecodeScreen, Phase, Rule

TOLERANCE = 0.02
"""Relative error allowed between outputs that differ only by rounding."""

THRESHOLD = 1e-3
"""On planted data."""


class Run(Protocol):
    def __call__(self, stats: TileStats | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Timing:
    case: str
    data: str  # "planted" or "real"
    sparsity: float
    error: float  # relative to the peer's dense output
    ms: float
    peer: str
    peer_ms: float
    workspace_bytes: int | None = None
    modelopt_ms: float | None = None

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


@dataclass(frozen=True)
class Case:
    """`requests` alike, of `q_len` new tokens among `kv_len`. Sparsity 0 turns skipping off."""

    requests: int
    q_len: int
    kv_len: int
    sparsities: tuple[float, ...]
    graph: bool = False
    screen: DecodeScreen = DecodeScreen.EXACT

    def __str__(self) -> str:
        if self.q_len > 1:
            return f"prefill {self.q_len} of {self.kv_len}"
        return (
            f"decode {self.requests} x {self.kv_len}"
            + ", graph" * self.graph
            + f", {self.screen}" * bool(self.screen.bits)
        )


GPU_CASES = (
    Case(1, 32768, 32768, (0, 0.5, 0.75, 0.9)),
    Case(1, 8192, 131072, (0, 0.5, 0.75, 0.9)),
    Case(32, 1, 32768, (0, 0.75, 0.85)),
    Case(32, 1, 32768, (0, 0.75, 0.85), graph=True),
    Case(1, 1, 131072, (0, 0.85), graph=True),
    Case(32, 1, 32768, (0.75, 0.85), screen=DecodeScreen.INT4),
    Case(32, 1, 32768, (0.85,), graph=True, screen=DecodeScreen.INT4),
    Case(1, 1, 131072, (0.85,), graph=True, screen=DecodeScreen.INT4),
)
CPU_CASES = (Case(1, 512, 4096, (0, 0.75)), Case(2, 1, 4096, (0, 0.75)))


def _error(out: Tensor, expected: Tensor, dim: int | None = None) -> float:
    """Relative, over everything or for the worst vector along `dim`."""
    return float(((out - expected).float().norm(dim=dim) / expected.float().norm(dim=dim)).max())


def _require(error: float, case: object) -> None:
    if not error < TOLERANCE:
        raise RuntimeError(f"{case}: the output is off by {error:.3g}, so it was not timed")


def _workspace(run: Callable[[], Tensor], device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return -run().nbytes + torch.cuda.max_memory_allocated(device) - before


def _planned_and_run(
    problem: Problem,
    rule: Rule,
    skipping: ByLayer,
    phase: Phase,
    softmax: Softmax,
    layer: int = 0,
) -> tuple[Run, int]:
    """A run that plans its batch too, and its workspace in bytes."""
    q, kv, out = problem.q, problem.kv, torch.empty_like(problem.q)
    spec = spec_for(q, kv, problem.batch, rule)
    attention = SparseAttention.from_spec(spec, Routing(), skipping)
    phases = Routing().phases(1) if phase is Phase.DECODE else Routing().phases()
    step = Step(problem.batch, phases, spec.capacity.max_kv_len)

    def run(stats: TileStats | None = None) -> Tensor:
        attention.plan_step(step)
        attention.attend(layer, q, kv, out, softmax, stats)
        return out

    return run, attention.workspace_bytes


def _planted(
    case: Case, sparsity: float, device: torch.device, modelopt: bool, **shape: int
) -> Timing:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    lengths = [(case.q_len, case.kv_len)] * case.requests
    problem = planted(lengths, sparsity=sparsity, dtype=dtype, device=device, **shape)  # type: ignore[arg-type]
    peer, stats = dense_peer(problem, problem.q.shape[2] ** -0.5), TileStats()

    def one_call(stats: TileStats | None = None) -> Tensor:
        threshold = THRESHOLD if sparsity else None
        return paged_attention(*problem.tensors, None, threshold, stats=stats, max_q_len=case.q_len)

    ours: Run = one_call
    workspace = _workspace(one_call, device)
    if case.screen.bits:
        ours, workspace = _planned_and_run(
            replace(problem, kv=with_key_copy(problem.kv, case.screen.bits)),
            SCREENED.with_settings(decode_screen=case.screen),
            given_thresholds(THRESHOLD, None, range(problem.q.shape[1]), problem.q.device),
            Phase.DECODE,
            Softmax(problem.q.shape[2] ** -0.5),
        )
    error = _error(ours(stats), peer.run(), dim=-1)
    _require(error, case)
    runs: list[Callable[[], object]] = [ours, peer.run]
    if modelopt and not case.graph and not case.screen.bits:
        other = modelopt_peer(problem, THRESHOLD if sparsity else None).run
        _require(_error(other(), peer.run(), dim=-1), f"ModelOpt, {case}")
        runs.append(other)
    ms, peer_ms, *more = median_ms(runs, device, in_graphs=case.graph)
    return Timing(
        str(case), "planted", stats.sparsity, error, ms, peer.name, peer_ms, workspace, *more
    )


def bench_planted(
    device: torch.device, track: Track, modelopt: bool, **shape: int
) -> Iterator[Timing]:
    """`shape` is heads, head size and page size; see `cases.planted`."""
    cases = GPU_CASES if device.type == "cuda" else CPU_CASES
    for case, sparsity in track([(c, s) for c in cases for s in c.sparsities], "Planted data"):
        yield _planted(case, sparsity, device, modelopt, **shape)


def _real(
    name: str, problem: Problem, rule: Rule, skipping: ByLayer, softmax: Softmax, layer: int
) -> Timing:
    q, kv, batch = problem.q, problem.kv, problem.batch
    peer, stats, q_len = dense_peer(problem, softmax.scale), TileStats(), int(batch.cu_seqlens_q[1])
    phase = Phase.DECODE if q_len == 1 else Phase.PREFILL
    ours, _ = _planned_and_run(problem, rule, skipping, phase, softmax, layer)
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
    _require(_error(out[rows], expected), name)
    ms, peer_ms = median_ms([ours, peer.run], q.device, 20, in_graphs=q.is_cuda)
    return Timing(name, "real", stats.sparsity, _error(out, peer.run()), ms, peer.name, peer_ms)


def bench_real(
    engine: TransformersEngine, policy: Policy, tokens: list[int], page_size: int
) -> list[Timing]:
    """Each layer's dense activations on `tokens`, under its thresholds. Times add over layers.

    On a GPU both sides run in graphs, since an engine plans a batch once for all layers.
    """
    length, requests = len(tokens), 32 if engine.model.device.type == "cuda" else 2
    cases = {
        Phase.PREFILL: Case(1, length, length, ()),
        Phase.DECODE: Case(requests, 1, length, (), requests > 2, policy.rule.decode_screen),
    }
    layers: dict[Phase, list[Timing]] = {phase: [] for phase in Phase}

    def tap(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, _: Tensor) -> bool:
        skipping = Calibrated(policy, layer.heads, length, q.device, {layer.index: layer.name})
        rows = torch.cat([kv.k[0], kv.v[0]], -1)
        # Decode requests are the text's last steps, each with pages of its own.
        prefixes = [rows[: length - back] for back in reversed(range(requests))]
        problems = {
            Phase.PREFILL: paged(q.contiguous(), [rows], [length], page_size=page_size),
            Phase.DECODE: paged(
                q[-requests:].contiguous(), prefixes, [1] * requests, page_size=page_size
            ),
        }
        for phase, problem in problems.items():
            problem = replace(problem, kv=with_key_copy(problem.kv, cases[phase].screen.bits))
            timing = _real(str(cases[phase]), problem, policy.rule, skipping, softmax, layer.index)
            layers[phase].append(timing)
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
