"""Our kernels beside the dense peer. Selection is timed with them; outputs are checked first."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from thresher.attention.api import SparseAttention
from thresher.attention.call import Step, spec_for
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import ByLayer
from thresher.bench.cases import Problem
from thresher.policy.routing import Routing
from thresher.policy.rule import DecodeScreen, Rule

TOLERANCE = 0.02
"""Relative error allowed between outputs that differ only by rounding."""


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
    drafts: int = 0  # of `q_len`

    def __str__(self) -> str:
        if self.q_len > 1 + self.drafts:
            return f"prefill {self.q_len} of {self.kv_len}"
        return (
            f"decode {self.requests} x {self.kv_len}"
            + f", {self.drafts} drafts" * bool(self.drafts)
            + ", graph" * self.graph
            + f", {self.screen}" * bool(self.screen.bits)
        )


def relative_error(out: Tensor, expected: Tensor, dim: int | None = None) -> float:
    """Relative, over everything or for the worst vector along `dim`."""
    return float(((out - expected).float().norm(dim=dim) / expected.float().norm(dim=dim)).max())


def require(error: float, case: object, tolerance: float = TOLERANCE) -> None:
    if not error < tolerance:
        raise RuntimeError(f"{case}: the output is off by {error:.3g}, so it was not timed")


def planned_and_run(
    problem: Problem,
    rule: Rule,
    skipping: ByLayer,
    softmax: Softmax,
    layer: int = 0,
    drafts: int = 0,
    backend: str | None = None,
) -> tuple[Run, int]:
    """A run that plans its batch too, and its workspace in bytes."""
    q, kv, out = problem.q, problem.kv, torch.empty_like(problem.q)
    spec = spec_for(q, kv, problem.batch, rule)
    routing = Routing.for_decode(rule, spec.capacity.group, drafts)
    attention = SparseAttention.from_spec(spec, routing, skipping, backend)
    phases = routing.phases(int(problem.batch.cu_seqlens_q.diff().max()))
    step = Step(problem.batch, phases, spec.capacity.max_kv_len)

    def run(stats: TileStats | None = None) -> Tensor:
        attention.plan_step(step)
        attention.attend(layer, q, kv, out, softmax, stats)
        return out

    return run, attention.workspace_bytes
