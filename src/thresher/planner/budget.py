"""What is left for the KV cache on each pipeline stage, and whether a request fits in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from thresher.models.sublayers import Recurrent, State
from thresher.planner import activations, overheads, weights
from thresher.planner.cache import Pool, make_pool
from thresher.planner.checks import check
from thresher.planner.estimate import GIB, Estimate, gib
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario
from thresher.planner.workspace import workspace

_UNUSABLE_SHARE = 0.5
"""Of the sampler's need, how much more must be free. It asks for a few very large tensors, and
torch cannot hand back cached memory in which any small tensor is still alive."""

PARTS = ("weights", "activations", "overhead", "graphs", "workspace")


@dataclass(frozen=True)
class Stage:
    """One GPU's memory. `budget` is negative where the other parts alone are too much."""

    parts: dict[str, Estimate]
    budget: Estimate
    kept: int  # of the activations, what stays allocated


def free_bytes(scenario: Scenario) -> int:
    """What vLLM finds free as it starts."""
    assert scenario.gpu
    return scenario.gpu.memory_bytes - scenario.bytes_in_use - overheads.context(scenario)


def requested_bytes(scenario: Scenario) -> int:
    assert scenario.gpu
    return math.ceil(scenario.gpu.memory_bytes * scenario.utilization)


def budgets_graphs(scenario: Scenario) -> bool:
    """If not, the graphs live in the memory that `--gpu-memory-utilization` leaves alone."""
    release = scenario.release
    return release.has(
        Change.BUDGETS_ALL_GRAPHS if scenario.second_runner else Change.BUDGETS_GRAPHS
    )


def _stage(scenario: Scenario, layers: range, page_bytes: int) -> Stage:
    peak = activations.peak(scenario, layers)
    estimates = (
        weights.loaded(scenario, layers),
        peak.estimate,
        overheads.overhead(scenario, layers, peak),
        overheads.graphs(scenario, layers),
        workspace(scenario),
    )
    parts = dict(zip(PARTS, estimates, strict=True))
    parts |= {name: Estimate.exactly(size) for name, size in scenario.measured.items()}
    pages = scenario.settings.num_gpu_blocks_override or 0
    if given := pages * page_bytes or scenario.settings.kv_cache_memory_bytes:
        return Stage(parts, Estimate.exactly(given), peak.kept)
    room = requested_bytes(scenario)
    if scenario.release.measures:
        transient = max(parts["activations"].value - peak.kept, 0)
        room = min(room, free_bytes(scenario) - max(GIB, transient * 3 // 4))
    charged = (size for name, size in parts.items() if name != "graphs" or budgets_graphs(scenario))
    used, room = Estimate.total(charged), room + scenario.budget_error
    return Stage(parts, Estimate(room - used.value, room - used.high, room - used.low), peak.kept)


@dataclass(frozen=True)
class Outcome:
    scenario: Scenario
    pool: Pool
    stages: list[Stage]

    @cached_property
    def tightest(self) -> int:
        """The stage that sets the number of pages for all."""
        sizes = self.pool.page_bytes
        return min(range(len(sizes)), key=lambda i: self.stages[i].budget.value / max(sizes[i], 1))

    @property
    def stage(self) -> Stage:
        return self.stages[self.tightest]

    @property
    def page_bytes(self) -> int:
        return self.pool.page_bytes[self.tightest]

    def pages_in(self, budget: int) -> int:
        return max(budget, 0) // max(self.page_bytes, 1)

    @property
    def pages(self) -> int:
        return self.pages_in(self.stage.budget.value)

    @property
    def concurrency(self) -> float:
        return self.pages / self.pool.request_pages(self.scenario.max_len)

    @property
    def total_concurrency(self) -> float:
        return self.concurrency * self.scenario.settings.data_parallel_size

    @property
    def least_concurrency(self) -> float:
        """At the cautious end of every stage's budget."""
        sizes = zip(self.pool.page_bytes, self.stages, strict=True)
        pages = min(max(stage.budget.low, 0) // size for size, stage in sizes if size)
        return pages / self.pool.request_pages(self.scenario.max_len)

    def _cache_lacks(self, pages: int, cautious: bool) -> int:
        budgets = (stage.budget.low if cautious else stage.budget.value for stage in self.stages)
        sizes = zip(self.pool.page_bytes, budgets, strict=True)
        return max(pages * size - budget for size, budget in sizes)

    def _overrun(self, graphs: bool, cautious: bool = False) -> int:
        """By how much the engine asks for more than is free."""
        scenario = self.scenario
        if scenario.gpu is None:
            return 0
        wanted = max(
            (stage.budget.low if cautious else stage.budget.value)
            + sum(
                size.high if cautious else size.value
                for name, size in stage.parts.items()
                if name != "graphs" or graphs
            )
            for stage in self.stages
        )
        return wanted - scenario.budget_error - free_bytes(scenario)

    @property
    def graphs_lack(self) -> int:
        """Bytes by which graphs that vLLM did not budget for exceed what it leaves free."""
        return max(self._overrun(graphs=True), 0)

    @property
    def warm_up_lacks(self) -> int:
        """Bytes that the sampler may lack when vLLM runs it again, after capturing the graphs.

        A release that measures sizes its cache only after that run.
        """
        scenario, stage = self.scenario, self.stages[-1]
        if scenario.gpu is None or scenario.release.measures or scenario.release.first_engine:
            return 0
        graphs = stage.parts["graphs"]
        held = self.pages * self.pool.page_bytes[-1] + stage.kept
        held += sum(stage.parts[name].value for name in ("weights", "overhead", "workspace"))
        held += graphs.value if budgets_graphs(scenario) else graphs.high
        if not scenario.release.has(Change.CHARGES_BUFFERS):
            held += overheads.runner_buffers(scenario, scenario.stages[-1])
        needed = int(activations.warm_up_bytes(scenario) * (1 + _UNUSABLE_SHARE))
        return max(held + needed - free_bytes(scenario), 0)

    def _needs(self, cautious: bool = False) -> Iterator[tuple[int, str]]:
        scenario, settings, release = self.scenario, self.scenario.settings, self.scenario.release
        pages = self.pool.request_pages(scenario.max_len) + release.has(Change.KEEPS_NULL_PAGE)
        request = f"to cache one request of {scenario.max_len:,} tokens"
        yield self._cache_lacks(pages, cautious), request
        graphs = settings.sizes_cache or budgets_graphs(scenario)
        yield self._overrun(graphs, cautious), "of free memory for what vLLM asks for"
        # Graphs are captured with a state for each request, and the GPU sets their default number.
        known = scenario.gpu or settings.max_num_seqs
        whole = scenario.graph_sizes and scenario.compilation.whole
        if known and whole and release.has(Change.BATCHES_IN_FLIGHT):
            requests = scenario.batch_requests * scenario.model.has(Recurrent, State)
            states = f"for the states of --max-num-seqs {requests}"
            yield self._cache_lacks(requests, cautious), states

    @property
    def cautious_shortfall(self) -> int:
        """The bytes that a GPU lacks if every estimate is at the cautious end of its range."""
        return max(0, *(size for size, _ in self._needs(cautious=True)))

    @property
    def surely_fits(self) -> bool:
        return not (self.cautious_shortfall or self.graphs_lack or self.warm_up_lacks)

    @cached_property
    def shortfall(self) -> tuple[int, str | None]:
        """The bytes that a GPU lacks, and what for."""
        size, purpose = max(self._needs(), key=itemgetter(0))
        return (size, f"each GPU lacks {gib(size)} {purpose}") if size > 0 else (0, None)

    @property
    def fits(self) -> bool:
        return not self.shortfall[0]


def evaluate(scenario: Scenario) -> Outcome:
    check(scenario)
    pool = make_pool(scenario)
    stages = zip(scenario.stages, pool.page_bytes, strict=True)
    return Outcome(scenario, pool, [_stage(scenario, *stage) for stage in stages])
