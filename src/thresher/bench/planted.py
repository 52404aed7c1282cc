"""Attention over planted data, where skipping costs no quality."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.attention.api import with_key_copy
from thresher.attention.functional import paged_attention
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import given_thresholds
from thresher.bench.cases import Problem, in_fp8, planted
from thresher.bench.kernels import (
    TOLERANCE,
    Case,
    Run,
    Timing,
    planned_and_run,
    relative_error,
    require,
)
from thresher.bench.peers import dense_peer, modelopt_peer
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.policy.rule import SCREENED, DecodeScreen, Rule

THRESHOLD, SAMPLED_THRESHOLD = 1e-3, 1e-6
"""Between the planted keys' scores and the others'."""

FP8_TOLERANCE = 0.15
"""The peer rounds its probs to FP8."""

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


class Variant(NamedTuple):
    """Other kernels than those that `paged_attention` takes by default."""

    rule: Rule
    backend: str | None
    fp8: bool
    drafts: int

    def cases(self, on_gpu: bool) -> tuple[Case, ...]:
        """Decode has a key copy if the rule can read one."""
        screen = self.rule.decode_screen if self.rule.copies_keys else self.rule.screens[-1]
        chunk, length, batches = (8192, 65536, (32, 8, 1)) if on_gpu else (512, 2048, (2,))
        rest = 1 + self.drafts, length, (0.85, 0.95), on_gpu, screen, self.drafts
        prefill = [Case(1, chunk, length, (0.85,))] * (not self.drafts)
        return *prefill, *(Case(requests, *rest) for requests in batches)


def _workspace(run: Callable[[], Tensor], device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return -run().nbytes + torch.cuda.max_memory_allocated(device) - before


def _problem(
    case: Case, sparsity: float, device: torch.device, fp8: bool, shape: dict[str, int]
) -> Problem:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    lengths = [(case.q_len, case.kv_len)] * case.requests
    problem = planted(lengths, sparsity=sparsity, dtype=dtype, device=device, **shape)  # type: ignore[arg-type]
    if fp8:  # vLLM rounds its queries too
        scale = torch.ones(problem.kv.num_kv_heads, device=device)
        problem = replace(
            in_fp8(problem, scale, scale), q=problem.q.to(torch.float8_e4m3fn).to(dtype)
        )
    return problem


def as_served(
    problem: Problem, rule: Rule, skips: bool = True, drafts: int = 0, backend: str | None = None
) -> tuple[Run, int]:
    """A run that skips the planted keys, with the rule's key copy; and its workspace in bytes."""
    (_, heads, head_dim), device = problem.q.shape, problem.q.device
    threshold = SAMPLED_THRESHOLD if rule.prefill_floor < 1 else THRESHOLD
    return planned_and_run(
        replace(problem, kv=with_key_copy(problem.kv, rule.decode_screen.bits)),
        rule,
        given_thresholds(threshold if skips else None, None, range(heads), device),
        Softmax(head_dim**-0.5),
        drafts=drafts,
        backend=backend,
    )


def _planted(
    case: Case, sparsity: float, problem: Problem, modelopt: bool, variant: Variant | None
) -> Timing:
    head_dim, device = problem.q.shape[2], problem.q.device
    rule, backend, fp8, _ = variant or Variant(SCREENED, None, False, 0)
    peer, stats = dense_peer(problem, head_dim**-0.5, backend == "triton"), TileStats()

    def one_call(stats: TileStats | None = None) -> Tensor:
        threshold = THRESHOLD if sparsity else None
        return paged_attention(*problem.tensors, None, threshold, stats=stats, max_q_len=case.q_len)

    ours: Run = one_call
    workspace = None if variant else _workspace(one_call, device)
    if case.screen.bits or variant:
        rule = rule.with_settings(decode_screen=case.screen)
        ours, workspace = as_served(problem, rule, drafts=case.drafts, backend=backend)
    error = relative_error(ours(stats), peer.run(), dim=-1)
    require(error, case, FP8_TOLERANCE if fp8 else TOLERANCE)
    runs: list[Callable[[], object]] = [ours, peer.run]
    if modelopt and not fp8 and not case.graph and not case.screen.bits:
        other = modelopt_peer(problem, THRESHOLD if sparsity else None).run
        require(relative_error(other(), peer.run(), dim=-1), f"ModelOpt, {case}")
        runs.append(other)
    ms, peer_ms, *more = median_ms(runs, device, in_graphs=case.graph)
    return Timing(
        str(case), "planted", stats.sparsity, error, ms, peer.name, peer_ms, workspace, *more
    )


def bench_planted(
    device: torch.device, track: Track, modelopt: bool, variant: Variant | None, **shape: int
) -> Iterator[Timing]:
    """`shape` is heads, head size and page size; see `cases.planted`."""
    cases: tuple[Case, ...] = GPU_CASES if device.type == "cuda" else CPU_CASES
    fp8 = bool(variant and variant.fp8)
    cases = variant.cases(device.type == "cuda") if variant else cases
    for case, sparsity in track([(c, s) for c in cases for s in c.sparsities], "Planted data"):
        yield _planted(
            case, sparsity, _problem(case, sparsity, device, fp8, shape), modelopt, variant
        )
