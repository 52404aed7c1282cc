"""The one record of a collection. The tables are made from it, so they cannot disagree with it.

It is JSON Lines and only grows. A line counts once its newline is on the disk.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from thresher.collect.machine import Machine
from thresher.collect.tables import TABLES, WORDS, Case, Row
from thresher.errors import ThresherError
from thresher.models.fields import Fields
from thresher.validation import convert, named

NAME, FORMAT, VERSION = "journal.jsonl", "thresher-collection", 1
STATES = "measured", "failed", "pending"


@dataclass
class _Heading:
    """What every version's line of planned cases starts with."""

    format: str
    version: int


@dataclass
class _Planned:
    machine: Machine
    cases: list[Case]


@dataclass
class _Run:
    case: str
    outcome: Row


@dataclass
class _Failure:
    cause: str
    message: str


@dataclass
class _Measurement:
    kernel_source: str
    latency: float
    latency_p10: float
    latency_p90: float
    samples: int
    bf16_flops: float
    fp8_flops: float
    bytes: float


def _parsed(line: bytes) -> Row:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ThresherError(f"not valid JSON: {error}") from None
    return convert(entry, dict[str, Any])


def _checked(case: Case) -> Case:
    if case.table not in TABLES:
        raise ThresherError(f"there is no table {case.table!r}")
    for column in TABLES[case.table].columns:
        Fields(case.key).require(column, str if column in WORDS else float)
    return case


class Journal:
    def __init__(self, path: Path, content: bytes, file: FileIO | None = None) -> None:
        """Without a `file` to append to, it can only be read."""
        self.path, self._file = path, file
        self.machine: Machine | None = None
        self.cases: dict[str, Case] = {}
        self.outcomes: dict[str, Row] = {}  # the latest of each case
        *lines, _unfinished = content.split(b"\n")
        for number, line in enumerate(lines, 1):
            if line.strip():
                with named(f"line {number} of {path}"):
                    self._apply(_parsed(line))

    def _apply(self, entry: Row) -> None:
        if "case" in entry:
            run = convert(entry, _Run)
            if run.case not in self.cases:
                raise ThresherError(f"no earlier line plans the case {run.case!r}")
            kind: type = _Failure if "cause" in run.outcome else _Measurement
            self.outcomes[run.case] = asdict(convert(run.outcome, kind))
            return
        if convert(entry, _Heading) != _Heading(FORMAT, VERSION):
            raise ThresherError(f"this Thresher reads version {VERSION} of {FORMAT} only")
        planned = convert(entry, _Planned)
        Fields(planned.machine.versions).require("vllm", str)
        self.machine = planned.machine
        self.cases |= {str(case): case for case in map(_checked, planned.cases)}

    def _append(self, entry: Row) -> None:
        assert self._file
        line = json.dumps(entry).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        os.fsync(self._file.fileno())
        self._apply(entry)

    def begin(self, machine: Machine, cases: Sequence[Case]) -> None:
        if self.machine and str(self.machine) != str(machine):
            raise ThresherError(
                f"{self.path.parent} was collected on {self.machine}, and this is {machine}; "
                "pass another --out"
            )
        if new := [asdict(case) for case in cases if str(case) not in self.cases]:
            self._append(
                {"format": FORMAT, "version": VERSION, "machine": asdict(machine), "cases": new}
            )

    def record(self, case: Case, outcome: Row) -> None:
        self._append({"case": str(case), "outcome": outcome})

    def state(self, case: Case) -> str:
        outcome = self.outcomes.get(str(case))
        return "pending" if outcome is None else "failed" if "cause" in outcome else "measured"

    def counts(self) -> dict[str, dict[str, int]]:
        """Of each table's cases, by state."""
        counts = {case.table: dict.fromkeys(STATES, 0) for case in self.cases.values()}
        for case in self.cases.values():
            counts[case.table][self.state(case)] += 1
        return counts


def read(folder: Path) -> Journal:
    path = folder / NAME
    return Journal(path, path.read_bytes() if path.exists() else b"")


@contextmanager
def locked(folder: Path) -> Iterator[Journal]:
    """For appending. The lock goes with the process, however that ends."""
    with FileIO(folder / NAME, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ThresherError(f"another collection is writing to {folder}") from None
        file.seek(0)
        content = file.readall()
        journal = Journal(folder / NAME, content, file)
        file.truncate(content.rfind(b"\n") + 1)
        yield journal
