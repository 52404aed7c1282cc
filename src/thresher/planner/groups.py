"""How vLLM sorts the layers' caches into groups, each of which has one page table."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain

from thresher.integers import cdiv
from thresher.planner.demands import Demand, Lifetime
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario

Group = list[Demand]


def _sorted_by(demands: Iterable[Demand], key: Callable[[Demand], Hashable]) -> list[Group]:
    found = defaultdict(list)
    for demand in demands:
        found[key(demand)].append(demand)
    return list(found.values())


def _buckets(demands: Iterable[Demand]) -> list[Group]:
    """The caches that could share a page table."""
    return _sorted_by(demands, lambda demand: (demand.lifetime, demand.page_size))


def _stretched(demand: Demand, page_bytes: int) -> Demand:
    """A smaller page takes more tokens if that fills `page_bytes` exactly. Else it is padded."""
    times, rest = divmod(page_bytes, demand.page_bytes)
    times = 1 if rest or demand.lifetime.recurrent else times
    return Demand(demand.lifetime, demand.page_size * times, page_bytes, demand.layer)


def _of_equal_pages(scenario: Scenario, demands: list[Demand]) -> list[Group]:
    """Groups have as many layers as the smallest bucket, or as the largest if that is close."""
    largest = max(demand.page_bytes for demand in demands)
    buckets = _buckets(_stretched(demand, largest) for demand in demands)

    def counts(bucket: Group) -> bool:
        drafts_only = bucket[0].layer >= len(scenario.layers)
        return not (drafts_only and bucket[0].lifetime.window and scenario.release.measures)

    sizes = [len(bucket) for bucket in filter(counts, buckets)]
    size = max(sizes) if max(sizes) < 1.5 * min(sizes) else min(sizes)
    return [
        bucket[first :: cdiv(len(bucket), size)]
        for bucket in buckets
        for first in range(cdiv(len(bucket), size))
    ]


def _least_padding(counts: list[int], least: int) -> int:
    """The group size from `least` on that pads these counts the least; of equals, the largest."""
    sizes = range(max(*counts, least), least - 1, -1)
    return min(sizes, key=lambda size: sum(-count % size for count in counts))


def _packed(scenario: Scenario, demands: list[Demand]) -> list[Group]:
    """A page holds its group's caches side by side, whatever their sizes.

    A bucket repeats one pattern of sizes. It is cut into groups of about equally many repeats.
    """
    lasting = [demand.page_bytes for demand in demands if demand.lifetime == Lifetime()]
    if not scenario.release.has(Change.PACKS_UNPADDED):  # each size is one of the lasting caches'
        sizes = {one.page_bytes for one in demands}
        padded = {size: min((n for n in lasting if n >= size), default=size) for size in sizes}
        demands = [one._replace(page_bytes=padded[one.page_bytes]) for one in demands]
    by_size = [_sorted_by(bucket, lambda one: one.page_bytes) for bucket in _buckets(demands)]
    regular = [len(set(map(len, columns))) == 1 for columns in by_size]
    repeats = [len(columns[0]) for columns, even in zip(by_size, regular, strict=True) if even]
    mixed = [max(map(len, columns)) for columns in by_size if len(columns) > 1]
    size = _least_padding(repeats, max(mixed, default=1))
    groups: list[Group] = []
    for columns, even in zip(by_size, regular, strict=True):
        count = cdiv(len(columns[0]), size) if even else 1
        groups += ([*chain(*(column[i::count] for column in columns))] for i in range(count))
    return groups


def groups(scenario: Scenario, demands: list[Demand]) -> list[Group]:
    if scenario.settings.disable_hybrid_kv_cache_manager and not scenario.hybrid:
        size = max(demand.page_size for demand in demands)
        return [
            [
                Demand(Lifetime(), size, one.page_bytes * size // one.page_size, one.layer)
                for one in demands
            ]
        ]
    if len(_buckets(demands)) == 1:
        return [demands]
    return (_packed if scenario.model.packed else _of_equal_pages)(scenario, demands)
