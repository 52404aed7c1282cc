"""Finds rows that should not be trusted, and compares two collections."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from thresher.collect.collection import Collection, Limits
from thresher.collect.tables import TABLES, Row, Table

NOISE = 0.10
"""Of the latency, between its 10th and 90th percentile."""

DIP = 0.10
"""How much faster than a smaller case a larger one may be. Kernels change between sizes."""

LARGE_DIFFERENCE = 0.15


class Kind(StrEnum):
    TOO_FAST = "too fast"
    NOT_MONOTONIC = "not monotonic"
    NOISY = "noisy"


@dataclass(frozen=True)
class Flag:
    table: str
    key: Row
    latency: float
    kind: Kind
    detail: str


def series(rows: Iterable[Row], table: Table, axis: str) -> dict[tuple, list[Row]]:
    """The rows that differ only along `axis`, in its order, by their other (column, value)s."""
    others = [column for column in table.shape if column != axis]
    found = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[axis]):
        found[tuple((column, row[column]) for column in others)].append(row)
    return found


def _suspects(rows: list[Row], table: Table, limits: Limits) -> Iterator[tuple[Row, Kind, str]]:
    for row in (row for row in rows if "thresher_format" in row):
        if row["latency"] < (least := limits.least_ms(row, cached=True)):
            yield row, Kind.TOO_FAST, f"the hardware needs {least:.4g} ms"
        if (spread := (row["latency_p90"] - row["latency_p10"]) / row["latency"]) > NOISE:
            yield row, Kind.NOISY, f"its samples spread over {spread:.0%}"
    for axis in table.axes:
        for slowest, *larger in series(rows, table, axis).values():
            for row in larger:
                if row["latency"] < (1 - DIP) * slowest["latency"]:
                    detail = f"{axis}={slowest[axis]} takes {slowest['latency']:.4g} ms"
                    yield row, Kind.NOT_MONOTONIC, detail
                elif row["latency"] > slowest["latency"]:
                    slowest = row


def flags(collection: Collection) -> list[Flag]:
    return [
        Flag(name, TABLES[name].key(row), row["latency"], kind, detail)
        for name, rows in collection.tables.items()
        for row, kind, detail in _suspects(rows, TABLES[name], collection.limits)
    ]


@dataclass(frozen=True)
class Pair:
    key: Row
    latency: float
    other_latency: float
    difference: float  # relative to the other
    kernel_source: str
    other_kernel_source: str


@dataclass(frozen=True)
class Comparison:
    median_difference: float
    median_absolute_difference: float
    large_differences: int
    pairs: list[Pair]  # the largest difference first


def _pairs(rows: list[Row], other_rows: list[Row], table: Table) -> Iterator[Pair]:
    others = {tuple(row[column] for column in table.shape): row for row in other_rows}
    for row in rows:
        if other := others.get(tuple(row[column] for column in table.shape)):
            ms, other_ms = row["latency"], other["latency"]
            kernels = (str(each.get("kernel_source")) for each in (row, other))
            yield Pair(table.key(row), ms, other_ms, ms / other_ms - 1, *kernels)


def compare(collection: Collection, other: Collection) -> dict[str, Comparison]:
    """By table, for those with cases in common."""
    comparisons = {}
    for name, rows in collection.tables.items():
        pairs = _pairs(rows, other.tables.get(name, []), TABLES[name])
        if ranked := sorted(pairs, key=lambda pair: -abs(pair.difference)):
            differences = [pair.difference for pair in ranked]
            comparisons[name] = Comparison(
                statistics.median(differences),
                statistics.median(map(abs, differences)),
                sum(abs(difference) > LARGE_DIFFERENCE for difference in differences),
                ranked,
            )
    return comparisons
