"""DSA's operations beside DeepGEMM, FlashMLA and vLLM's top-k. Outputs are checked first.

The peers get their best case: keys already gathered, schedules already made, and all logits in one
call, whatever memory that takes.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from thresher import dsa
from thresher.bench.dsa_cases import INDEX_HEADS, SOFTMAX_SCALE, TOP_K, IndexerCase, MlaCase
from thresher.bench.timing import median_ms
from thresher.calibration.engine import Track
from thresher.dsa import device as kernels
from thresher.dsa import dispatch, peers, selection
from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.slots import find_slots
from thresher.dsa.shard import ONE_RANK
from thresher.dsa.synthetic import Source
from thresher.errors import ThresherError
from thresher.paging.tokens import tokens_of

SHAPES = [(1, 4096, 32768), (1, 4096, 131072), *((count, 1, 131072) for count in (1, 16, 64))]
"""Requests, new tokens of each, and their keys."""

MLA_HEADS = 128, 16
TOLERANCE = 0.01

Run = Callable[[], object]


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


def _own(run: Run) -> Run:
    def without_peers() -> object:
        chosen = set(dispatch.to_peers)
        dispatch.to_peers.clear()
        try:
            return run()
        finally:
            dispatch.to_peers.update(chosen)

    return without_peers


def _compare(
    operation: str,
    source: Source,
    data: str,
    ours: Run,
    error: Callable[..., float],
    peer: tuple[str, Run],
    variant: dispatch.Variant | None = None,
) -> Timing:
    """Decode runs in a CUDA graph, as an engine runs it."""
    case = f"{'decode' if source.new == 1 else 'prefill'} {source.num_tokens} x {source.length}"
    runs, served_by = [_own(ours)], "Thresher"
    if variant and variant in dispatch.to_peers:
        runs, served_by = [*runs, ours], variant.peer
    for run in runs:
        if not (off := error(run())) < TOLERANCE:
            raise RuntimeError(f"{operation}, {case}: off by {off:.3g}, so it was not timed")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours()
    scratch = torch.cuda.max_memory_allocated() - before
    runs.append(peer[1])
    times = median_ms(runs, source.device, 60, in_graphs=source.new == 1)
    return Timing(
        operation, f"{case}, {data}", times[0], times[-2], served_by, peer[0], times[-1], scratch
    )


def _vllm_topk(source: Source) -> Callable[[Tensor], None]:
    """The kernel that vLLM 0.26 picks on Hopper."""
    import vllm._custom_ops  # noqa: F401

    ops, count = torch.ops._C, source.num_tokens
    ends = tokens_of(source.batch(), count).visible.int()
    starts, indices = torch.zeros_like(ends), ends.new_empty((count, TOP_K))
    workspace = ends.new_zeros(1 << 20, dtype=torch.uint8)
    if source.new > 1:
        return lambda x: ops.top_k_per_row_prefill(
            x, starts, ends, indices, count, *x.stride(), TOP_K
        )
    kernel = ops.cooperative_topk if count <= 32 else ops.persistent_topk
    return lambda x: kernel(x, ends[:, None], indices, workspace, TOP_K, source.length)


def _topk(source: Source) -> Iterator[Timing]:
    lengths, peer = tokens_of(source.batch(), source.num_tokens).visible.int(), _vllm_topk(source)
    logits = torch.empty(len(lengths), source.length, device=source.device)

    def error(indices: Tensor) -> float:
        exact = torch.empty_like(indices[-8:])
        selection.fill_best(logits[-8:], exact, lengths=lengths[-8:])
        return float(not torch.equal(indices[-8:], exact))

    for data, fill in ("random", logits.normal_), ("clustered", partial(logits.uniform_, 1, 1.245)):
        fill(generator=torch.Generator(source.device).manual_seed(0))
        ours = partial(dsa.topk, logits, lengths, TOP_K)
        yield _compare("top-k", source, data, ours, error, ("vLLM", partial(peer, logits)))


def _deep_gemm(case: IndexerCase, source: Source) -> Callable[[], Tensor]:
    table, visible = case.batch.page_table, tokens_of(case.batch, source.num_tokens).visible.int()
    if source.new == 1:
        paging = case.cache, table, visible, peers.paged_schedule(visible), source.length
        return partial(peers.paged_logits, case.q, case.weights, *paging)
    keys = gather_keys(case.cache, table[0], case.batch.kv_lens, source.length)
    return partial(peers.contiguous_logits, case.q, case.weights, keys, 0 * visible, visible)


def _indexer(source: Source) -> Iterator[Timing]:
    case, topk = IndexerCase.of(source), _vllm_topk(source)
    plan, peer = case.indexer.plan, _deep_gemm(case, source)
    assert plan is not None

    def logits() -> Tensor | None:
        for rows in plan.pieces():
            last = None  # lets the next piece have the memory
            last = kernels.own_logits(case.q, case.weights, case.cache, plan, rows)
        return last

    def error(own: Tensor) -> float:
        expected = peer()[-1, : source.length]
        return float((own[-1] - expected).norm() / expected.norm())

    yield _compare("logits", source, "random", logits, error, (dispatch.DEEP_GEMM, peer))
    variant = dispatch.Variant.of(dispatch.DEEP_GEMM, case.q, case.cache)
    # Weights of one sign gather the logits closely around their mean.
    for data, weights in ("random", case.weights), ("clustered", case.weights.abs()):
        case = replace(case, weights=weights)
        peer = _deep_gemm(case, source)
        both = "DeepGEMM + vLLM", lambda logits=peer: topk(logits())
        yield _compare("queries to indices", source, data, case.run, case.error, both, variant)


def _mla(source: Source, heads: int) -> Iterator[Timing]:
    from vllm.v1.attention.ops.flashmla import get_mla_metadata

    fp8 = source.new == 1  # FlashMLA decodes only from FP8, and prefills only from bfloat16
    case, schedule = MlaCase.of(source, heads, fp8), get_mla_metadata()[0]
    slots = find_slots(case.positions, case.page_table, case.requests, source.page_size, ONE_RANK)
    arguments = case.cache, *slots, SOFTMAX_SCALE
    yield _compare(
        f"MLA, {heads} heads",
        source,
        "FP8" if fp8 else "bf16",
        lambda: kernels.sparse_mla(case.parts, *arguments)[0],
        case.error,
        (
            dispatch.FLASH_MLA,
            lambda: peers.flash_mla(peers.pad_heads(case.q), *arguments, schedule),
        ),
        dispatch.Variant.of(dispatch.FLASH_MLA, case.q, case.cache),
    )


def bench_dsa(device: torch.device, track: Track) -> list[Timing]:
    """Grouped by operation."""
    if not all(peers.installed(peer, device) for peer in (dispatch.DEEP_GEMM, dispatch.FLASH_MLA)):
        raise ThresherError("bench dsa needs a GPU on which vLLM's DeepGEMM and FlashMLA run")
    models = [(heads, fp8) for heads in MLA_HEADS for fp8 in (False, True)]
    for heads, fp8 in track(models, "prewarm"):
        dsa.prewarm(INDEX_HEADS, heads, TOP_K, fp8=fp8, device=device)
    benches: list[Callable[[Source], Iterator[Timing]]] = [_topk, _indexer]
    benches += [partial(_mla, heads=heads) for heads in MLA_HEADS]
    jobs = [(bench, Source(*shape, device)) for bench in benches for shape in SHAPES]
    timings = [timing for bench, source in track(jobs, "DSA") for timing in bench(source)]
    order = [timing.operation for timing in timings]
    return sorted(timings, key=lambda timing: order.index(timing.operation))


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
