"""One run of a collection: the cases that are still to do, then the tables."""

import math
import shutil
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from thresher.collect import journal as journals
from thresher.collect import registry
from thresher.collect.export import Format, export
from thresher.collect.supervisor import Supervisor
from thresher.collect.tables import TABLES, Case
from thresher.errors import ThresherError

LOG, SCRATCH = "worker.log", ".scratch"


@dataclass(frozen=True)
class Settings:
    out: Path
    table_format: Format
    resume: bool
    retry_failed: bool
    case_seconds: float
    budget_seconds: float | None


def routed(cases: Sequence[Case], version: str) -> tuple[list[Case], dict[str, str]]:
    """The cases that this vLLM can run, and why each other table is skipped."""
    skipped = {}
    for table in dict.fromkeys(case.table for case in cases):
        try:
            registry.route(TABLES[table].operator, version)
        except registry.Unsupported as reason:
            skipped[table] = str(reason)
    return [case for case in cases if case.table not in skipped], skipped


def to_do(journal: journals.Journal, cases: Sequence[Case], retry_failed: bool) -> list[Case]:
    wanted = ("pending", "failed") if retry_failed else ("pending",)
    return [case for case in cases if journal.state(case) in wanted]


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run removes what a killed one left."""
    folder = out / SCRATCH
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A job that its scheduler cuts short still writes its tables."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def collect(
    cases: Sequence[Case], settings: Settings, track: Callable[[list[Case]], Iterable[Case]]
) -> tuple[journals.Journal, dict[str, str]]:
    """The journal as it is left, and the tables skipped. A case once begun may pass the budget."""
    out = settings.out
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) and not (out / journals.NAME).exists():
        raise ThresherError(f"{out} holds files that are not a collection's; pass another --out")
    with _termination_as_interrupt(), journals.locked(out) as journal:
        if journal.machine and not settings.resume:
            raise ThresherError(f"{out} holds a collection; pass --resume, or another --out")
        with _scratch(out) as scratch, closing(Supervisor(out / LOG, scratch)) as worker:
            machine = worker.start()
            version = machine.versions["vllm"]
            cases, skipped = routed(cases, version)
            journal.begin(machine, cases)
            deadline = time.monotonic() + (settings.budget_seconds or math.inf)
            try:
                for case in track(to_do(journal, cases, settings.retry_failed)):
                    if time.monotonic() > deadline:
                        break
                    module = registry.route(TABLES[case.table].operator, version).module
                    journal.record(case, worker.run(module, case, settings.case_seconds))
            finally:
                export(journal, settings.table_format, scratch)
    return journal, skipped
