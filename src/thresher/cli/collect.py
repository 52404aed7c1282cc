"""`thresher collect`"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from thresher.cli import options, output
from thresher.collect import grids, session, shapes
from thresher.collect import journal as journals
from thresher.collect.export import Format
from thresher.collect.grids import Grid
from thresher.collect.tables import TABLES, Case
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.models.config import find_config

FAILURES_SHOWN = 10
SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
SECONDS |= {"": 1, "hour": 3600} | {f"{unit}s": SECONDS[unit] for unit in SECONDS if len(unit) > 1}


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*([a-z]*?)", str(text).strip().lower())
    if not match or match[2] not in SECONDS or not float(match[1]):
        raise ThresherError(f"{text!r} is not a length of time, such as 90s, 10m or 2h")
    return float(match[1]) * SECONDS[match[2]]


def _listed(values: Iterable[str] | None) -> list[str]:
    return " ".join(values or ()).replace(",", " ").lower().split()


def _table_names(values: list[str] | None) -> set[str]:
    """An operator's name stands for its tables."""
    names = set()
    for word in _listed(values):
        name = word.replace("-", "_").removesuffix("_perf")
        found = {table.name for table in TABLES.values() if name in (table.name, table.operator)}
        if not found:
            raise ThresherError(f"there is no table {word!r}; choose from {', '.join(TABLES)}")
        names |= found
    return names


def _ranks(values: list[str] | None) -> list[int]:
    for word in _listed(values):
        if not re.fullmatch(r"[1-9]\d{0,2}", word):
            raise ThresherError(f"{word!r} is not a tensor-parallel size from 1 to 999")
    return [int(word) for word in _listed(values)]


def _select(
    model: str | None,
    revision: str | None,
    grid: Grid,
    ranks: list[int],
    max_len: int | None,
    tables: set[str],
) -> list[Case]:
    if max_len and not grids.MIN_LEN <= max_len <= grids.MAX_LEN:
        raise ThresherError(f"--max-model-len must be from {grids.MIN_LEN} to {grids.MAX_LEN}")
    longest = grids.LONGEST[grid]
    if model is None:
        ranks = ranks or ([1, 2, 4, 8] if grid is Grid.FULL else [1])
        found = [shape for tp in ranks for shape in grids.built_in(grid, tp)]
    else:
        config = find_config(model, revision)
        found = shapes.of_model(config, ranks or [1], revision)
        longest = min(longest, max(config.max_len, grids.MIN_LEN))
    if missing := tables - {shape.table for shape in found}:
        raise ThresherError(f"{model} has nothing for {', '.join(sorted(missing))}")
    found = [shape for shape in found if not tables or shape.table in tables]
    return grids.sweep(found, grid, max_len or longest)


def _note_skipped(skipped: dict[str, str]) -> None:
    for table, reason in skipped.items():
        output.note(f"Skipped {table}: {reason}.")


def _list(cases: Sequence[Case], as_json: bool) -> None:
    version = compat.installed_version()
    cases, skipped = session.routed(cases, version) if version else (cases, {})
    if as_json:
        listed = [{"table": case.table} | case.key for case in cases]
        output.print_json({"vllm": version, "skipped": skipped, "cases": listed})
        return
    print(*cases, sep="\n")
    _note_skipped(skipped)
    output.note(f"{len(cases)} cases in {len({case.table for case in cases})} tables.")


def _summary(journal: journals.Journal, skipped: dict[str, str]) -> dict[str, Any]:
    machine = journal.machine
    return {
        "out": str(journal.path.parent),
        "system": machine and machine.system,
        "device": machine and machine.device,
        "versions": machine and machine.versions,
        "tables": journal.counts(),
        "skipped": skipped,
        "failures": [
            {"case": case, "cause": outcome["cause"], "message": outcome["message"]}
            for case, outcome in journal.outcomes.items()
            if "cause" in outcome
        ],
    }


def _print(summary: dict[str, Any]) -> None:
    _note_skipped(summary["skipped"])
    for failure in summary["failures"][:FAILURES_SHOWN]:
        output.note("{case}\n  {cause}: {message}".format_map(failure))
    if tables := summary["tables"]:
        print(f"{summary['device']}, vLLM {summary['versions']['vllm']}")
        rows = ([table, *map(str, counts.values())] for table, counts in tables.items())
        output.print_table(["table", *journals.STATES], rows)
        print(f"In {summary['out']}, as the system {summary['system']}.")
    if any(counts["pending"] for counts in tables.values()):
        output.note("Pass --resume to measure the pending cases.")


def _require_success(summary: dict[str, Any]) -> None:
    problems = []
    if failures := summary["failures"]:
        causes = Counter(failure["cause"] for failure in failures)
        problems.append(
            f"{len(failures)} failed ({', '.join(f'{c}: {n}' for c, n in causes.items())}), as "
            f"{Path(summary['out'], journals.NAME)} records; --resume --retry-failed tries again"
        )
    if empty := [table for table, counts in summary["tables"].items() if not counts["measured"]]:
        problems.append(f"no row in {', '.join(empty)}")
    if not summary["tables"]:
        problems.append("every table was skipped")
    if problems:
        raise ThresherError("; ".join(problems))


def command(
    out: Annotated[Path, typer.Option(help="The collection's folder.")] = Path("thresher-tables"),
    model: Annotated[
        str | None,
        typer.Option(help="A Hub name, a folder or a config.json. Default: built-in shapes."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of a model on the Hub.")] = None,
    grid: Annotated[
        Grid | None, typer.Option(case_sensitive=False, help="How many sizes. Default: full.")
    ] = None,
    tensor_parallel_size: Annotated[
        list[str] | None,
        typer.Option(
            "--tensor-parallel-size", "-tp", metavar="N,...", help="Time one GPU's share of these."
        ),
    ] = None,
    max_model_len: options.MaxModelLen = None,
    tables: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Tables or operators. Default: all."),
    ] = None,
    table_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="txt is the older layout.")
    ] = Format.PARQUET,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the collection in --out.")
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Resume, and run the failed cases again.")
    ] = False,
    time_budget: Annotated[
        float | None,
        typer.Option(parser=duration, metavar="TIME", help="Begin no case after this, as in 10m."),
    ] = None,
    case_timeout: Annotated[
        float, typer.Option(parser=duration, metavar="TIME", help="Longer than this is a hang.")
    ] = 300.0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the cases to do. Needs no GPU.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Time vLLM's operators and ours, into tables that aiconfigurator loads."""
    resume = resume or retry_failed
    selection = model, grid, tensor_parallel_size, max_model_len, tables
    try:
        earlier = journals.read(out) if resume else journals.Journal(out, b"")
        cases = list(earlier.cases.values())
        if not cases or any(flag is not None for flag in selection):
            ranks, names = _ranks(tensor_parallel_size), _table_names(tables)
            cases = _select(model, revision, grid or Grid.FULL, ranks, max_model_len, names)
        if dry_run:
            _list(session.to_do(earlier, cases, retry_failed), as_json)
            return
        settings = session.Settings(
            out, table_format, resume, retry_failed, case_timeout, time_budget
        )
        output.note("Starting vLLM.")
        summary = _summary(*session.collect(cases, settings, lambda c: output.track(c, "Cases")))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ThresherError(f"cannot write to {out}: {error.strerror}") from None
    (output.print_json if as_json else _print)(summary)
    _require_success(summary)
