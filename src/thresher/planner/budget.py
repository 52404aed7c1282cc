"""What is left for the KV cache on each pipeline stage, and whether a request fits in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from thresher.models.sublayers import Recurrent
from thresher.planner import activations, overheads, weights
from thresher.planner.cache import Pool, make_pool
from thresher.planner.checks import check
from thresher.planner.estimate import GIB, Estimate, gib
from thresher.planner.scenario import Scenario
from thresher.planner.workspace import workspace

PARTS = ("weights", "activations", "overhead", "graphs", "workspace")


@dataclass(frozen=True)
class Stage:
    """One GPU's memory. `budget` is negative where the other parts alone are too much."""

    parts: dict[str, Estimate]
    budget: Estimate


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
    return release.measures or (release.profiles_graphs and not scenario.second_runner)


def _stage(scenario: Scenario, layers: range) -> Stage:
    peak = activations.peak(scenario, layers)
    estimates = (
        weights.loaded(scenario, layers),
        peak.estimate,
        overheads.overhead(scenario),
        overheads.graphs(scenario, layers),
        workspace(scenario),
    )
    parts = dict(zip(PARTS, estimates, strict=True))
    parts |= {name: Estimate.exactly(size) for name, size in scenario.measured.items()}
    if given := scenario.settings.kv_cache_memory_bytes:
        return Stage(parts, Estimate.exactly(given))
    room = requested_bytes(scenario)
    if scenario.release.measures:
        transient = max(parts["activations"].value - peak.kept, 0)
        room = min(room, free_bytes(scenario) - max(GIB, transient * 3 // 4))
    charged = (size for name, size in parts.items() if name != "graphs" or budgets_graphs(scenario))
    used, room = Estimate.total(charged), room + scenario.budget_error
    return Stage(parts, Estimate(room - used.value, room - used.high, room - used.low))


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

    def _cache_lacks(self, pages: int) -> int:
        sizes = zip(self.pool.page_bytes, self.stages, strict=True)
        return max(pages * size - stage.budget.value for size, stage in sizes)

    def _overrun(self, graphs: bool) -> int:
        """By how much the engine asks for more than is free."""
        scenario = self.scenario
        if scenario.gpu is None:
            return 0
        wanted = max(
            stage.budget.value
            + sum(size.value for name, size in stage.parts.items() if name != "graphs" or graphs)
            for stage in self.stages
        )
        return wanted - scenario.budget_error - free_bytes(scenario)

    @property
    def graphs_lack(self) -> int:
        """Bytes by which graphs that vLLM did not budget for exceed what it leaves free."""
        return max(self._overrun(graphs=True), 0)

    def _needs(self) -> Iterator[tuple[int, str]]:
        scenario, settings, release = self.scenario, self.scenario.settings, self.scenario.release
        pages = self.pool.request_pages(scenario.max_len) + release.measures  # 0.35 keeps one
        yield self._cache_lacks(pages), f"to cache one request of {scenario.max_len:,} tokens"
        graphs = bool(settings.kv_cache_memory_bytes) or budgets_graphs(scenario)
        yield self._overrun(graphs), "of free memory for what vLLM asks for"
        # Graphs are captured with a state for each request, and the GPU sets their default number.
        known = scenario.gpu or settings.max_num_seqs
        if known and scenario.graph_tokens and release.has_second_runner:
            requests = scenario.batch_requests * scenario.model.has(Recurrent)
            yield self._cache_lacks(requests), f"for the states of --max-num-seqs {requests}"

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
    return Outcome(scenario, make_pool(scenario), [_stage(scenario, s) for s in scenario.stages])
