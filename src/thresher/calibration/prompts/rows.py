"""Streams the records of a file or a folder, without parsing more than it takes to part them."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from thresher.errors import ThresherError, first_line

MAX_RECORD = 64 << 20
"""Characters in a line or a cell. A document is read up to this many."""

MAX_JSON_BYTES = 1 << 30
"""Of a .json file, which unlike the other formats is held in memory whole."""

HEADER_LINES = 20
"""A table's header may come after a title, within this many lines."""

LINES, TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
RECORD_FORMATS = *LINES, *TABLES, ".json", ".parquet"

Note = Callable[[str], None]


class Row(NamedTuple):
    """`text` is one JSON value, or with `is_plain` the prompt itself."""

    text: str
    where: str
    is_plain: bool = False


class NotText(ThresherError):
    pass


class NoPromptField(ThresherError):
    pass


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _bytes(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _text(path: Path) -> IO[str]:
    """Bytes that are not UTF-8 are kept for `check_text`, which can then name their line."""
    return io.TextIOWrapper(_bytes(path), "utf-8-sig", "surrogateescape")  # type: ignore[type-var]


def check_text(text: str, where: object) -> str:
    if "\0" in text or not text.isascii() and re.search("[\ud800-\udfff]", text):  # noqa: RUF021
        raise NotText(f"{where} is not UTF-8 text; save it as UTF-8")
    return text


def _lines(path: Path, note: Note) -> Iterator[str]:
    with _text(path) as stream:
        number = 0
        try:
            while line := stream.readline(MAX_RECORD + 1):
                number += 1
                if len(line) > MAX_RECORD:
                    raise ThresherError(
                        f"{path}, line {number}: a line may have {MAX_RECORD >> 20} MiB at most"
                    )
                yield line
        except EOFError:
            note(f"{path} is cut short; read as far as line {number}.")


def _filled_lines(path: Path, note: Note, *, is_plain: bool) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, note), 1):
        # Files that were joined keep each one's byte-order mark.
        if line := line.lstrip("\ufeff").strip():
            yield Row(line, f"{path}, line {number}", is_plain)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_cut(text: str) -> bool:
    """Whether it is JSON as far as it goes, and ends too soon."""
    try:
        msgspec.json.decode(text.encode(errors="replace"), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error) or text[-1] in "+-.eE"  # the latter inside a number
    return False


def _json_lines(path: Path, note: Note) -> Iterator[Row]:
    rows = _filled_lines(path, note, is_plain=False)
    if (last := (first := next(rows, None))) is None:
        return
    for row in rows:
        yield last
        last = row
    if last is first or not _is_cut(last.text):
        yield last
    else:
        note(f"{last.where} is cut short, and was skipped.")


def _json(path: Path, note: Note, *, is_array: bool) -> Iterator[Row]:
    """An array of records, one record, or JSON Lines under another name."""
    if not is_array:
        first = next(_filled_lines(path, note, is_plain=False), None)
        if first is None or _is_json(first.text):
            yield from _json_lines(path, note)
            return
    with _bytes(path) as binary:
        data = bytearray()
        while block := binary.read(1 << 24):
            data += block
            if len(data) > MAX_JSON_BYTES:
                raise ThresherError(
                    f"{path} is over {MAX_JSON_BYTES >> 30} GiB, too large for one JSON value; "
                    "save it as JSON Lines"
                )
    view = memoryview(data)[3 * data.startswith("\ufeff".encode()) :]
    try:
        if is_array:
            items = msgspec.json.decode(view, type=list[msgspec.Raw])
        else:
            items = [msgspec.json.decode(view, type=msgspec.Raw)]
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"byte (\d+)", str(error))
        line = data.count(b"\n", 0, int(place[1]) if place else len(data)) + 1
        raise ThresherError(f"{path}, line {line}: {error}") from None
    for number, item in enumerate(items, 1):
        yield Row(bytes(item).decode(errors="surrogateescape"), f"{path}, item {number}")


def _table(path: Path, columns: Collection[str], note: Note) -> Iterator[Row]:
    """The header is the first line that names one of `columns`, and shows the delimiter."""
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(path, note)
    top = [check_text(line, path) for line in islice(lines, HEADER_LINES)]
    candidates = (
        (skipped, mark, [cell.strip().lower() for cell in cells])
        for skipped, line in enumerate(top, 1)
        for mark in sorted(",;\t|", key=line.count, reverse=True)
        for cells in csv.reader([line], delimiter=mark, skipinitialspace=True)
    )
    found = next((found for found in candidates if not set(found[2]).isdisjoint(columns)), None)
    if found is None:
        if not "".join(top).strip():
            return
        raise NoPromptField(
            f"{path}, line 1: no column is named {' or '.join(list(columns)[:2])}; name the one "
            "with the prompts with --prompt-field"
        )
    skipped, mark, header = found
    for name in set(header).intersection(columns):
        if header.count(name) > 1:
            raise ThresherError(f"{path}, line {skipped}: two columns are named {name}")
    body = chain(top[skipped:], lines)
    reader = csv.reader(body, delimiter=mark, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "end of data" not in str(error):
                raise ThresherError(f"{where}: {error}; double a quote inside a cell") from None
            return note(f"{where} opens a quote that is never closed; the rest was skipped.")
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ThresherError(
                f"{where} has more cells than the header; quote those with {mark!r}"
            )
        if [cell.strip().lower() for cell in cells] != header and any(map(str.strip, cells)):
            record = dict.fromkeys(header, "") | dict(
                zip(header, map(str.strip, cells), strict=False)
            )
            yield Row(json.dumps(record, ensure_ascii=False), where)


def _parquet(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with _bytes(path) as stream:
            batches = parquet.ParquetFile(stream, buffer_size=1 << 20).iter_batches(64)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                text = msgspec.json.encode(record, enc_hook=str).decode()
                yield Row(text, f"{path}, row {number}")
    except ArrowException as error:
        raise ThresherError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _document(path: Path, note: Note) -> Iterator[Row]:
    with _text(path) as stream:
        text = check_text(stream.read(4096), path) + check_text(stream.read(MAX_RECORD), path)
        if stream.read(1):
            note(f"Only the first {MAX_RECORD >> 20} MiB of {path} were read.")
    if text.strip():
        yield Row(text.strip(), str(path), is_plain=True)


def _by_format(path: Path, columns: Collection[str], note: Note) -> Iterator[Row]:
    form = format_of(path)
    if form in TABLES:
        return _table(path, columns, note)
    if form == ".parquet":
        return _parquet(path)
    if not path.is_file():  # a pipe can be read only once
        rows = _filled_lines(path, note, is_plain=True)
        return (row._replace(is_plain=not row.text.startswith('{"')) for row in rows)
    with _text(path) as stream:
        start = stream.read(4096).lstrip()
    check_text(start[:4], path)  # UTF-16, or no text at all
    if form == ".json" or (form in LINES and re.match(r"\[\s*\n", start)):
        return _json(path, note, is_array=start.startswith("["))
    if form in LINES or re.match(r'\{\s*"', start):
        return _json_lines(path, note)
    return _filled_lines(path, note, is_plain=True)


def rows_of(path: Path, columns: Collection[str], note: Note, *, whole: bool) -> Iterator[Row]:
    """By the file's extension. With `whole`, the file is one document whatever its name."""
    try:
        yield from _document(path, note) if whole else _by_format(path, columns, note)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ThresherError(f"cannot read {path}: {reason}") from None
