"""Reads the prompts of a file or a folder: all of them, or a seeded sample of the longest."""

import heapq
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from thresher.calibration.prompts.chats import NotTextOnly
from thresher.calibration.prompts.prompt import Prompt, TokenIds
from thresher.calibration.prompts.rows import (
    LINES,
    RECORD_FORMATS,
    NoPromptField,
    Note,
    NotText,
    Row,
    check_text,
    format_of,
    rows_of,
)
from thresher.calibration.prompts.schemas import FIELDS, prompts_in
from thresher.errors import ThresherError

SAMPLE_ROWS, SAMPLE_CHARACTERS = 20_000, 96 << 20
"""A sample keeps at most so many records, and so much of their text."""

HALF_A_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")


class Entry(NamedTuple):
    prompt: Prompt
    where: str
    kind: str = ""  # in a folder, the file or the subfolder that it came from


@dataclass(frozen=True)
class Prompts:
    """`entries` come from a sample of the `records`, if those are many."""

    entries: list[Entry]
    records: int
    by_line: bool = False  # whether each line of plain text was taken for a prompt


def _whole_characters(value: Any) -> Any:
    """Logs that cut a text short leave halves of emoji, which no tokenizer takes."""
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def _is_blank(prompt: Prompt) -> bool:
    if isinstance(prompt, str | TokenIds):
        return not (prompt.strip() if isinstance(prompt, str) else prompt)
    return not any(str(message["content"]).strip() or "tool_calls" in message for message in prompt)


def _parse(row: Row, field: str | None) -> list[Prompt]:
    check_text(row.text, row.where)
    if row.is_plain:
        return [row.text]
    try:
        value = json.loads(row.text)
    except (ValueError, RecursionError):
        raise ThresherError(
            f"{row.where}: JSON Lines needs one whole JSON object on each line"
        ) from None
    try:
        value = _whole_characters(value) if HALF_A_CHARACTER.search(row.text) else value
        return [prompt for prompt in prompts_in(value, field) if not _is_blank(prompt)]
    except ThresherError as error:
        raise type(error)(f"{row.where}: {error}") from None
    except KeyError as error:
        raise ThresherError(f"{row.where}: the field {error} is missing") from None
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise ThresherError(f"{row.where}: a field has the wrong type: {error}") from None


def _in_folder(file: Path, field: str | None, note: Note) -> Iterator[Row]:
    """A file that is not in a format for records is one document."""
    rows = _rows(file, field, note, whole=format_of(file) not in RECORD_FORMATS)
    try:
        try:
            first = list(islice(rows, 1))
            for row in first:
                with suppress(NotTextOnly):
                    _parse(row, field)
        except NoPromptField:
            if field or format_of(file) in (*LINES, ".parquet"):
                raise
            note(f"{file} has no known field of prompts, so it was read as one document.")
            first, rows = list(_rows(file, field, note, whole=True)), iter(())
    except NotText:
        if format_of(file) in RECORD_FORMATS:
            raise
        note(f"{file} is not UTF-8 text, and was skipped.")
        return iter(())
    return chain(first, rows)


def _rows(file: Path, field: str | None, note: Note, *, whole: bool = False) -> Iterator[Row]:
    name = (field or "").strip().lower()
    return rows_of(file, [name, name.partition(".")[0]] if name else FIELDS, note, whole=whole)


def _all_rows(path: Path, field: str | None, note: Note) -> Iterator[tuple[Row, str]]:
    if not path.is_dir():
        yield from ((row, "") for row in _rows(path, field, note))
        return
    for file in sorted(filter(Path.is_file, path.rglob("*"))):
        parts = file.relative_to(path).parts
        if not any(part.startswith(".") or part == "__MACOSX" for part in parts):
            yield from ((row, parts[0]) for row in _in_folder(file, field, note))


def _sample(rows: Iterable[tuple[Row, str]], enough: int) -> tuple[list[tuple[Row, str]], int]:
    """The longest rows in their own order, and how many there were in all.

    Those of `enough` characters count as equally long, and a hash of their text picks among them.
    """
    heap: list[tuple[int, int, int, tuple[Row, str]]] = []
    held = count = 0
    for count, item in enumerate(rows, 1):
        text = item[0].text
        lot = zlib.crc32(text[-4096:].encode(errors="replace"), len(text))
        heapq.heappush(heap, (min(len(text), enough), lot, count, item))
        held += len(text)
        while len(heap) > SAMPLE_ROWS or (held > SAMPLE_CHARACTERS and len(heap) > 1):
            held -= len(heapq.heappop(heap)[3][0].text)
    return [item for *_, item in sorted(heap, key=lambda entry: entry[2])], count


def read(
    path: Path, field: str | None = None, enough: int | None = None, note: Note = lambda _: None
) -> Prompts:
    """Blank prompts are dropped, and `note` is told of anything else that is.

    With `enough`, the characters that make a prompt as long as is needed, only a sample is parsed.
    """
    found = _all_rows(path, field, note)
    rows, records = _sample(found, enough) if enough else ((rows := list(found)), len(rows))
    entries, skipped = [], []
    for row, kind in rows:
        try:
            entries += [Entry(prompt, row.where, kind) for prompt in _parse(row, field)]
        except NotTextOnly as error:
            skipped.append(error)
    if skipped and not entries:
        raise ThresherError(f"{skipped[0]}, and only text can be read")
    if skipped:
        note(f"Skipped {len(skipped)} of the requests, as they are not all text; {skipped[0]}.")
    if not entries:
        raise ThresherError(f"{path} holds no prompts")
    by_line = not path.is_dir() and rows[0][0].is_plain
    if by_line and field:
        raise ThresherError(f"{path} is plain text, which has no fields for --prompt-field")
    return Prompts(entries, records, by_line)
