"""Results go to standard output; progress and notes go to standard error."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from thresher.calibration.engine import Item
from thresher.policy.record import Quality
from thresher.report.table import HEADERS, cells

LOG_SECONDS = 10
"""Between a log's lines of progress."""


def note(text: str) -> None:
    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


def _logged(items: Sequence[Item], description: str) -> Iterator[Item]:
    start = last = time.monotonic()
    note(f"{description}: 0 of {len(items)}")
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last > LOG_SECONDS or done == len(items):
            note(f"{description}: {done} of {len(items)}, {now - start:.0f} s")
            last = now


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    """A bar on a terminal, and else lines, since a bar reaches a log only when it is full."""
    console = Console(stderr=True)
    if console.is_interactive:
        return progress.track(items, f"{description:<24}", console=console)
    return _logged(items, description)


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


def timing_cells(row: Any) -> list[str]:
    """The first columns of `bench`, for kernels as for servers."""
    times = f"{row.ms:.3f}", f"{row.peer_ms:.3f}"
    return [row.case, f"{row.sparsity:.1%}", *times, f"{row.speedup:.2f}x"]


def print_quality(rows: Iterable[Quality]) -> None:
    print_table(HEADERS, map(cells, rows))
