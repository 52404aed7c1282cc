"""DSA's operations beside the kernels that vLLM brings. Outputs are checked first.

The peers get their best case: keys already gathered, schedules already made, and all logits in one
call, whatever memory that takes.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Generic, TypeVar

import torch
from torch import Tensor

from thresher import dsa
from thresher.bench import dsa_stock
from thresher.bench.dsa_cases import INDEX_HEADS, SOFTMAX_SCALE, TOP_K, IndexerCase, MlaCase
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.dsa import device as kernels
from thresher.dsa import operations, peers, selection
from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.slots import find_slots
from thresher.dsa.dispatch import DEEP_GEMM, FLASH_ATTENTION, FLASH_MLA, OWN
from thresher.dsa.shard import ONE_RANK
from thresher.dsa.synthetic import Source
from thresher.dsa.warmup import Model
from thresher.errors import ThresherError, first_line
from thresher.paging.tokens import tokens_of

SHAPES = [(1, 4096, 32768), (1, 4096, 131072), *((count, 1, 131072) for count in (1, 16, 64))]
"""Requests, new tokens of each, and their keys."""

MLA_HEADS = 128, 16
TOLERANCE, BUDGET_MS = 0.01, 90

Run = Callable[[], object]
Row = TypeVar("Row")


@dataclass(frozen=True)
class Report(Generic[Row]):
    """A row that fails does not lose the others. `failures` has the reasons, by row."""

    results: list[Row]
    failures: dict[str, str]

    @staticmethod
    def of(rows: Iterable[tuple[str, Callable[[], Row]]]) -> "Report[Row]":
        report: Report[Row] = Report([], {})
        for name, row in rows:
            try:
                report.results.append(row())
            except Exception as error:
                report.failures[name] = first_line(error)
        return report


@dataclass(frozen=True)
class Timing:
    """`ms` is what a caller gets, from the kernel of `served_by`; `own_ms` is ours alone."""

    operation: str
    case: str
    own_ms: float
    ms: float
    served_by: str
    peer: str
    peer_ms: float
    scratch_bytes: int

    @property
    def own_speedup(self) -> float:
        return self.peer_ms / self.own_ms

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


def case_name(source: Source) -> str:
    return f"{'decode' if source.new == 1 else 'prefill'} {source.num_tokens} x {source.length}"


def check(what: str, error: float) -> None:
    if not error < TOLERANCE:
        raise RuntimeError(f"{what} is off by {error:.3g}, so it was not timed")


def require_peers(device: torch.device) -> None:
    if not all(peers.installed(peer, device) for peer in (DEEP_GEMM, FLASH_MLA)):
        raise ThresherError("bench dsa needs a GPU on which vLLM's DeepGEMM and FlashMLA run")


@dataclass(frozen=True)
class _Contest:
    own: Run
    dispatched: Run
    served_by: str
    error: Callable[..., float]
    peer_name: str
    peer: Run


def _timing(
    operation: str, source: Source, data: str, make: Callable[[Source, str], _Contest]
) -> Timing:
    """Decode runs in a CUDA graph, as an engine runs it."""
    contest = make(source, data)
    runs = [contest.own] if contest.served_by == OWN else [contest.own, contest.dispatched]
    for run in runs:
        check("the result", contest.error(run()))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contest.dispatched()
    scratch = torch.cuda.max_memory_allocated() - before
    *ours, peer_ms = median_ms(
        [*runs, contest.peer], source.device, BUDGET_MS, in_graphs=source.new == 1
    )
    case, names = f"{case_name(source)}, {data}", (contest.served_by, contest.peer_name)
    return Timing(operation, case, ours[0], ours[-1], *names, peer_ms, scratch)


def _vllm_topk(source: Source) -> Callable[[Tensor], None]:
    ends = tokens_of(source.batch(), source.num_tokens).visible.int()
    return dsa_stock.topk(ends, ends.new_empty((len(ends), TOP_K)), source.length, source.new == 1)


def _topk(source: Source, data: str) -> _Contest:
    lengths = tokens_of(source.batch(), source.num_tokens).visible.int()
    logits = torch.empty(len(lengths), source.length, device=source.device)
    fill = logits.normal_ if data == "random" else partial(logits.uniform_, 1, 1.245)
    fill(generator=torch.Generator(source.device).manual_seed(0))

    def error(indices: Tensor) -> float:
        exact = torch.empty_like(indices[-8:])
        selection.fill_best(logits[-8:], exact, lengths=lengths[-8:])
        return float(not torch.equal(indices[-8:], exact))

    ours = partial(dsa.topk, logits, lengths, TOP_K)
    return _Contest(ours, ours, OWN, error, "vLLM", partial(_vllm_topk(source), logits))


def _deep_gemm(case: IndexerCase, source: Source) -> Callable[[], Tensor]:
    if source.new == 1:
        return dsa_stock.decode_logits(case, source)
    table, visible = case.batch.page_table, tokens_of(case.batch, source.num_tokens).visible.int()
    keys = gather_keys(case.cache, table[0], case.batch.kv_lens, source.length)
    return partial(peers.contiguous_logits, case.q, case.weights, keys, 0 * visible, visible)


def _indexer_cases(source: Source, data: str) -> tuple[IndexerCase, IndexerCase, str]:
    """On our own kernel and as dispatched, and whose kernel that is."""
    case = IndexerCase.of(source)
    if data == "clustered":  # weights of one sign gather the logits closely around their mean
        case = replace(case, weights=case.weights.abs())
    own = operations.Indexer(len(case.q), INDEX_HEADS, source.device, ONE_RANK)
    own.prepare(case.batch, len(case.q), source.length)
    assert own.scorer is not None and case.indexer.scorer is not None
    own.scorer.prepare(source.starts, source.new == 1, OWN)
    return replace(case, indexer=own), case, case.indexer.scorer.kernel


def _last_logits(case: IndexerCase) -> Tensor:
    scorer = case.indexer.scorer
    assert scorer is not None
    pieces = scorer.logits(case.q, case.weights, case.cache)
    for _ in list(scorer.plan.pieces())[1:]:
        next(pieces)  # no name holds them, so the next piece gets their memory
    return next(pieces)


def _logits(source: Source, data: str) -> _Contest:
    own, case, kernel = _indexer_cases(source, data)
    peer = _deep_gemm(case, source)

    def error(logits: Tensor) -> float:
        expected = peer()[-1, : source.length]
        return float((logits[-1, : source.length] - expected).norm() / expected.norm())

    runs = partial(_last_logits, own), partial(_last_logits, case)
    return _Contest(*runs, kernel, error, DEEP_GEMM, peer)


def _indices(source: Source, data: str) -> _Contest:
    own, case, kernel = _indexer_cases(source, data)
    logits, topk = _deep_gemm(case, source), _vllm_topk(source)
    return _Contest(
        own.run, case.run, kernel, case.error, "DeepGEMM + vLLM", lambda: topk(logits())
    )


def _mla(source: Source, data: str, heads: int, peer: str) -> _Contest:
    case = MlaCase.of(source, heads, fp8=data == "FP8")
    slots = find_slots(case.positions, case.page_table, case.requests, source.page_size, ONE_RANK)
    arguments = case.parts, case.cache, *slots, SOFTMAX_SCALE
    return _Contest(
        lambda: kernels.own_mla(*arguments)[0],
        lambda: kernels.sparse_mla(*arguments, with_lse=False)[0],
        kernels.mla_kernel(*arguments[:3], with_lse=False),
        case.error,
        peer,
        partial(kernels.MLA_KERNELS[peer], *arguments),
    )


def _rows(device: torch.device) -> Iterator[tuple[str, Source, str, Callable[..., _Contest]]]:
    sources, kinds = [Source(*shape, device) for shape in SHAPES], ("random", "clustered")
    yield from (("top-k", source, data, _topk) for source in sources for data in kinds)
    yield from (("logits", source, "random", _logits) for source in sources)
    yield from (("queries to indices", s, data, _indices) for s in sources for data in kinds)
    for heads in MLA_HEADS:
        make = partial(_mla, heads=heads, peer=FLASH_MLA)
        for source in sources:  # FlashMLA is at its best decoding FP8, and prefilling bfloat16
            yield f"MLA, {heads} heads", source, "FP8" if source.new == 1 else "bf16", make
        if peers.installed(FLASH_ATTENTION, device):  # which vLLM prefers over bfloat16
            make = partial(_mla, heads=heads, peer=FLASH_ATTENTION)
            yield from ((f"MLA, {heads} heads, bf16", s, "bf16", make) for s in sources)


def bench_dsa(device: torch.device, track: Track) -> Report[Timing]:
    """Grouped by operation."""
    require_peers(device)
    models = [(heads, fp8) for heads in MLA_HEADS for fp8 in (False, True)]
    for heads, fp8 in track(models, "prewarm"):
        Model(INDEX_HEADS, heads, TOP_K, fp8, 64, ONE_RANK, device, null_page=True).warm()
    return Report.of(
        (
            f"{operation}, {case_name(source)}, {data}",
            partial(_timing, operation, source, data, make),
        )
        for operation, source, data, make in track(list(_rows(device)), "DSA")
    )


def geometric_means(timings: list[Timing]) -> dict[str, dict[str, float]]:
    """By operation."""
    groups = {name: list(own) for name, own in groupby(timings, lambda timing: timing.operation)}
    return {
        name: {
            field: statistics.geometric_mean(getattr(timing, field) for timing in own)
            for field in ("own_speedup", "speedup")
        }
        for name, own in groups.items()
    }
