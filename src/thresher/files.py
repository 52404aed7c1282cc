"""Reading users' files and replacing them atomically."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thresher.errors import ThresherError

MAX_OWN_CHARACTERS = 1 << 26
"""No more of a file is read to tell whether we wrote it."""


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ThresherError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ThresherError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if not text.strip():
        raise ThresherError(f"{path} is empty")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ThresherError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ThresherError(f"{path} must hold a JSON object")
    return document


def _start(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(MAX_OWN_CHARACTERS)
    except OSError as error:
        raise ThresherError(f"cannot read {path}: {error.strerror}") from None


def check_writable(path: Path, is_ours: Callable[[str], bool] | None = None) -> None:
    """Raises now if `write_text` would later, or would replace what it must not.

    `is_ours` tells by a file's text whether it may be replaced. Permission bits bind root too.
    """
    if path.is_dir():
        raise ThresherError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise ThresherError(f"cannot write {path}: it is a pipe or a device, not a plain file")
    if not path.parent.is_dir():
        raise ThresherError(f"cannot write {path}: there is no folder {path.parent}")
    for part in filter(Path.exists, (path.parent, path)):
        if not os.access(part, os.W_OK) or not part.stat().st_mode & 0o222:
            raise ThresherError(f"cannot write {path}: {part} is read-only")
    if is_ours and path.exists() and (start := _start(path)).strip() and not is_ours(start):
        raise ThresherError(
            f"writing {path} would replace a file of another kind; move it, or pass another --out"
        )


def write_text(path: Path, text: str) -> None:
    """Readers see the old file or the new one. A link is replaced, and its target left alone."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".thresher-") as folder:
            draft = Path(folder, path.name)
            with draft.open("w", encoding="utf-8") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise ThresherError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
