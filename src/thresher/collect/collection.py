"""Reads tables in either of aiconfigurator's layouts: ours, or its own."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet
import yaml
from packaging.version import InvalidVersion, Version

from thresher.collect.export import COLUMNS_VERSION
from thresher.collect.tables import SPREAD, TABLES, WORDS, WORK, Row, Table
from thresher.errors import ThresherError, first_line
from thresher.files import read_text
from thresher.models.fields import Fields
from thresher.validation import named, number


@dataclass(frozen=True)
class Limits:
    """Of the GPU, per second and in bytes."""

    bf16_flops: float
    fp8_flops: float
    bytes: float
    l2_bytes: float

    def least_ms(self, row: Row, *, cached: bool = False) -> float:
        """If `cached`, as much of the data as fits is in L2 already."""
        compute = row["bf16_flops"] / self.bf16_flops + row["fp8_flops"] / self.fp8_flops
        return 1e3 * max(compute, (row["bytes"] - cached * self.l2_bytes) / self.bytes)


@dataclass(frozen=True)
class Collection:
    system: Path
    limits: Limits
    tables: dict[str, list[Row]]
    files: list[Path]

    def __str__(self) -> str:
        rows = [rows[0] for rows in self.tables.values()]
        devices, versions = ({str(row.get(name)) for row in rows} for name in ("device", "version"))
        return f"{' and '.join(sorted(devices))}, vLLM {' and '.join(sorted(versions))}"


def _document(path: Path) -> Row:
    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise ThresherError(f"{path} is not valid YAML: {first_line(error)}") from None
    return document if isinstance(document, dict) else {}


def _system_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = [file for file in sorted(path.glob("*.yaml")) if "data_dir" in _document(file)]
    if not found:
        raise ThresherError(f"{path} has no system file; `thresher collect --resume` writes it")
    if len(found) > 1:
        raise ThresherError(f"{path} holds {len(found)} systems; name one, such as {found[0]}")
    return found[0]


def _rate(gpu: Fields, *names: str, low: float = 1) -> float:
    """The first of these that is set. YAML reads 4.8e12 as a string."""
    name = next(filter(gpu.get, names), names[0])
    value = gpu.require(name, float | str)
    with suppress(ValueError):
        value = float(value)
    return number(value, name, low)


def _limits(gpu: Fields) -> Limits:
    """Without FP8 units, vLLM computes in 16 bits."""
    bf16 = "bfloat16_tc_flops", "float16_tc_flops"
    l2_bytes = _rate(gpu, "l2_capacity", low=0) if gpu.get("l2_capacity") else 0
    return Limits(
        _rate(gpu, *bf16), _rate(gpu, "fp8_tc_flops", *bf16), _rate(gpu, "mem_bw"), l2_bytes
    )


def _age(path: Path) -> tuple[Version, bool]:
    try:
        return Version(path.parent.name), path.suffix == ".parquet"
    except InvalidVersion:
        return Version("0"), False


def _checked(cells: Row, table: Table) -> Row:
    row = {name: cell.strip() if isinstance(cell, str) else cell for name, cell in cells.items()}
    row.setdefault("window_size", 0)  # older tables have none
    ours = WORK + SPREAD if "thresher_format" in row else ()
    for column in (*table.columns, "latency", *ours):
        if column not in row:
            raise ThresherError(f"the column {column!r} is missing")
    for column in table.columns:
        if column not in WORDS:
            number(row[column], column, column == table.axes[-1])
        elif column not in ("architecture", "model"):
            word = Fields(row).require(column, str).lower()
            row[column] = "bfloat16" if word == "float16" else word
    if not number(row["latency"], "latency"):
        raise ThresherError("latency must be above 0")
    if ours:
        if row["thresher_format"] != COLUMNS_VERSION:
            raise ThresherError(f"this Thresher reads thresher_format {COLUMNS_VERSION} only")
        for column in ours:
            number(row[column], column, column == "bytes")
    return row


def _cells(path: Path) -> list[Row]:
    blank_lines = pyarrow.csv.ParseOptions(
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"
    )
    try:
        if path.suffix == ".parquet":
            data = pyarrow.parquet.read_table(path)
        else:
            data = pyarrow.csv.read_csv(
                path, pyarrow.csv.ReadOptions(use_threads=False), blank_lines
            )
        return data.rename_columns([name.strip().lower() for name in data.column_names]).to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ThresherError(f"cannot read {path}: {first_line(error)}") from None


def _rows(path: Path, table: Table) -> Iterator[Row]:
    for place, cells in enumerate(_cells(path), 1):
        if len(cells) == 1:
            raise ThresherError(f"{path} has one column; its cells must be separated by commas")
        if any(cells.values()):
            with named(f"row {place} of {path}"):
                yield _checked(cells, table)


def read_collection(path: Path) -> Collection:
    """`path` is a system file, or a folder with one. Each table is that of the newest vLLM."""
    system = _system_file(path)
    document = Fields(_document(system))
    with named(system):
        data = system.parent / document.require("data_dir", str)
        limits = _limits(Fields(document.require("gpu", dict[str, Any])))
    tables, files = {}, [system]
    for table in TABLES.values():
        stem = f"vllm/*/{table.name}_perf"
        patterns = f"*/{stem}.parquet", f"{stem}.parquet", f"{stem}.txt"
        if found := [file for pattern in patterns for file in data.glob(pattern)]:
            files.append(max(found, key=_age))
            if rows := list(_rows(files[-1], table)):
                tables[table.name] = rows
    if not tables:
        raise ThresherError(f"{data} holds no table of vLLM's operators")
    return Collection(system, limits, tables, files)
