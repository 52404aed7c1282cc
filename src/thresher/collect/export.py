"""Writes a journal's rows in aiconfigurator's layouts."""

import csv
import io
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

import yaml

from thresher.collect.journal import Journal
from thresher.collect.machine import Machine
from thresher.collect.tables import TABLES, Row, Table

COLUMNS_VERSION = 1
"""Of the columns after `latency`, which are ours."""


class Format(StrEnum):
    PARQUET = "parquet"
    TXT = "txt"


def _parquet(rows: list[Row]) -> bytes:
    import pyarrow.parquet

    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, compression="zstd")
    return stream.getvalue()


def _txt(rows: list[Row]) -> bytes:
    """The releases that read this layout call every 16-bit type float16."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(["float16" if v == "bfloat16" else v for v in row.values()] for row in rows)
    return stream.getvalue().encode()


def _yaml(document: Row) -> bytes:
    return yaml.safe_dump(document, sort_keys=False).encode()


def _rows(journal: Journal, machine: Machine, table: Table) -> list[Row]:
    first = {"framework": "VLLM", "version": machine.versions["vllm"], "device": machine.device}
    rows = [
        first
        | {"op_name": table.name, "kernel_source": journal.outcomes[name]["kernel_source"]}
        | table.key(case.key)
        | journal.outcomes[name]
        | {"thresher_format": COLUMNS_VERSION}
        for name, case in journal.cases.items()
        if case.table == table.name and journal.state(case) == "measured"
    ]
    return sorted(rows, key=lambda row: list(table.key(row).values()))


def _files(journal: Journal, machine: Machine, wanted: Format) -> Iterator[tuple[Path, bytes]]:
    """A table that exists in the other format is kept up to date too."""
    root, version, counts = journal.path.parent, machine.versions["vllm"], journal.counts()
    if not (system := root / f"{machine.system}.yaml").exists():  # it is the user's to edit
        yield system, _yaml(machine.system_document())
    slots = {"schema_version": 1, "defaults": {"vllm": {"current": version}}}
    yield root / "query_versions.yaml", _yaml(slots)
    data = root / "data" / machine.system
    statuses: dict[Path, Row] = {}
    for table in TABLES.values():
        if not (rows := _rows(journal, machine, table)):
            continue
        txt = data / "vllm" / version / f"{table.name}_perf.txt"
        if wanted is Format.TXT or txt.exists():
            yield txt, _txt(rows)
        parquet = data / table.family / "vllm" / version / f"{table.name}_perf.parquet"
        if wanted is Format.PARQUET or parquet.exists():
            yield parquet, _parquet(rows)
            status = "complete" if len(rows) == sum(counts[table.name].values()) else "partial"
            statuses.setdefault(parquet.parent, {})[parquet.stem] = {"status": status}
    for folder, tables in statuses.items():
        runtime = {"framework": "vllm", "version": version}
        meta = {"schema_version": 1, "runtime": runtime, "tables": tables}
        yield folder / "collection_meta.yaml", _yaml(meta)


def export(journal: Journal, wanted: Format, scratch: Path) -> None:
    """Each file is replaced whole, from `scratch`."""
    if journal.machine is None:
        return
    for path, content in _files(journal, journal.machine, wanted):
        path.parent.mkdir(parents=True, exist_ok=True)
        (scratch / "draft").write_bytes(content)
        (scratch / "draft").replace(path)
