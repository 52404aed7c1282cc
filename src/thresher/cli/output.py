"""Results go to standard output; progress and notes go to standard error."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from thresher.calibration.engine import Item
from thresher.policy.record import Quality
from thresher.report.table import HEADERS, cells


def note(text: str) -> None:
    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    return progress.track(items, f"{description:<24}", console=Console(stderr=True))


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    # A narrow terminal wraps lines; it must not cut figures short.
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_quality(rows: Iterable[Quality]) -> None:
    print_table(HEADERS, map(cells, rows))
