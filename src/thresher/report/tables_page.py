"""A collection of tables as one HTML page that loads nothing else."""

from collections import Counter

from thresher.collect import checks
from thresher.collect.collection import Collection
from thresher.collect.tables import TABLES, describe
from thresher.report.page import image_source, render
from thresher.report.table_charts import table_chart

ROWS_SHOWN = 100


def overview(
    collection: Collection, flags: list[checks.Flag], comparisons: dict[str, checks.Comparison]
) -> tuple[list[str], list[list[str]]]:
    """Headers, and a row of cells per table."""
    headers, rows = ["table", "rows", *checks.Kind], []
    if comparisons:
        headers += ["in common", "median\ndifference", "median\nabsolute"]
        headers += [f"above {checks.LARGE_DIFFERENCE:.0%}"]
    counts = Counter((flag.table, flag.kind) for flag in flags)
    for name, table in collection.tables.items():
        checked = (
            list(checks.Kind) if "thresher_format" in table[0] else [checks.Kind.NOT_MONOTONIC]
        )
        cells = [name, str(len(table))]
        cells += [str(counts[name, kind]) if kind in checked else "-" for kind in checks.Kind]
        if common := comparisons.get(name):
            cells += [str(len(common.pairs)), f"{common.median_difference:+.1%}"]
            cells += [f"{common.median_absolute_difference:.1%}", str(common.large_differences)]
        rows.append(cells + ["-"] * (len(headers) - len(cells)))
    return headers, rows


def tables_page(
    collection: Collection,
    flags: list[checks.Flag],
    other: Collection | None,
    comparisons: dict[str, checks.Comparison],
) -> str:
    sections = []
    for name, rows in collection.tables.items():
        own = [flag for flag in flags if flag.table == name]
        other_rows = other.tables.get(name, []) if other else []
        chart = table_chart(TABLES[name], rows, other_rows, own, collection.limits)
        sections.append((name, image_source(chart), own))
    headers, cells = overview(collection, flags, comparisons)
    return render(
        "tables.html",
        collection=collection,
        other=other,
        comparisons=comparisons,
        headers=headers,
        overview=cells,
        sections=sections,
        shown=ROWS_SHOWN,
        describe=describe,
    )
