"""How vLLM cuts a budget into pages, and how many of them a request needs.

All groups of layers draw on one pool, whose pages are as large as the largest group needs.
"""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import or_

from thresher.errors import ThresherError
from thresher.integers import cdiv
from thresher.planner.demands import Demand, Lifetime, demands, keeps_all_states, keeps_checkpoint
from thresher.planner.groups import Group, groups
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario


def _pads_each_size(scenario: Scenario) -> bool:
    """Whether a packed page has, for each size of cache, as many slots as any group needs."""
    return scenario.model.packed and not scenario.release.has(Change.PACKS_BY_GROUP)


@dataclass(frozen=True)
class Pool:
    scenario: Scenario
    groups: list[Group]
    page_bytes: list[int]  # by pipeline stage
    token_bytes: list[int]  # by pipeline stage, of the layers that keep tokens longest

    @property
    def _lasting(self) -> Group:
        """The first group that keeps every token, if any does."""
        return next((g for g in self.groups if g[0].lifetime == Lifetime()), self.groups[0])

    @property
    def page_size(self) -> int:
        return self._lasting[0].page_size

    def _group_pages(self, group: Group, length: int) -> int:
        scenario, (lifetime, size, *_) = self.scenario, group[0]
        if lifetime.window:  # which may start within a page
            return cdiv(min(lifetime.window - 1 + scenario.tokens_in_flight, length), size) + 1
        if lifetime.chunk:
            return cdiv(min(lifetime.chunk + scenario.tokens_in_flight, length), size)
        if not lifetime.recurrent:
            return cdiv(cdiv(length, scenario.settings.decode_context_parallel_size), size)
        if keeps_all_states(scenario):
            return cdiv(length, size) + scenario.draft_tokens
        # Prefix caching holds the state before the running one, and perhaps a checkpoint.
        kept = scenario.prefix_caching * (1 + keeps_checkpoint(scenario))
        return 1 + kept + scenario.draft_tokens

    def request_pages(self, length: int) -> int:
        return sum(self._group_pages(group, length) for group in self.groups)

    def logged_request_pages(self, length: int) -> int:
        """As vLLM counts them for its log, where it may weigh each group by what it fills."""
        if not _pads_each_size(self.scenario):
            return self.request_pages(length)
        filled = sum(self._group_pages(group, length) * _size(group) for group in self.groups)
        return cdiv(filled, _size(self._lasting))


def _size(group: Group) -> int:
    return sum(demand.page_bytes for demand in group)


def _page_bytes(scenario: Scenario, shares: list[Group]) -> int:
    if not _pads_each_size(scenario):
        return max(map(_size, shares))
    slots = reduce(or_, (Counter(demand.page_bytes for demand in share) for share in shares))
    return sum(size * count for size, count in slots.items())


def make_pool(scenario: Scenario) -> Pool:
    asked = demands(scenario)
    by_token = [demand for demand in asked if not demand.lifetime.recurrent]
    if not by_token:
        raise ThresherError(f"{scenario.model.name} without attention layers cannot be sized")
    longest = [demand for demand in by_token if demand.lifetime == Lifetime()] or by_token
    grouped, last = groups(scenario, asked), len(scenario.layers) - 1

    def on(stage: range, group: list[Demand]) -> Group:
        return [demand for demand in group if min(demand.layer, last) in stage]

    return Pool(
        scenario,
        grouped,
        [_page_bytes(scenario, [on(stage, g) for g in grouped]) for stage in scenario.stages],
        [
            round(sum(demand.page_bytes / demand.page_size for demand in on(stage, longest)))
            for stage in scenario.stages
        ],
    )
