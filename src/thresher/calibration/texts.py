"""The texts to calibrate on: a user's prompts, or Python's own manual and source."""

import ast
import json
import sysconfig
import warnings
import zlib
from collections.abc import Iterator
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from thresher.errors import ThresherError
from thresher.files import read_text

Prompt = str | list[dict[str, Any]]
"""Text, or chat messages."""

PACKAGES = """asyncio collections concurrent email html http importlib json logging multiprocessing
tkinter unittest urllib wsgiref xml xmlrpc""".split()  # noqa: SIM905


class Tokenizer(Protocol):
    @property
    def prefix(self) -> list[int]:
        """The tokens that open every sequence."""

    def encode(self, text: str) -> list[int]:
        """Without `prefix`."""

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """As a server would: with `prefix`, or through the chat template."""

    def decode(self, tokens: list[int]) -> str: ...


def read_prompts(path: Path) -> list[Prompt]:
    """A folder of documents, JSON Lines, or one prompt per line. Blank ones are dropped."""
    if path.is_dir():
        visible = (f for f in path.rglob("*") if "/." not in f"/{f.relative_to(path).as_posix()}")
        files = sorted(filter(Path.is_file, visible))
        prompts = [prompt for file in files for prompt in _file_prompts(file, whole=True)]
    else:
        prompts = _file_prompts(path, whole=False)
    if not prompts:
        raise ThresherError(f"{path} holds no prompts")
    return prompts


def _file_prompts(path: Path, *, whole: bool) -> list[Prompt]:
    text = read_text(path).strip()
    if "\0" in text:
        raise ThresherError(f"{path} is not UTF-8 text; save it as UTF-8")
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    if not whole:
        is_json |= path.suffix.lower() == ".json" or text.startswith('{"')
    if is_json:
        prompts = [_json_prompt(line, f"{path}, line {number}") for number, line in lines]
    else:
        prompts = [text] if whole else [line for _, line in lines]
    return [prompt for prompt in prompts if prompt]


def _role(message: object) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return role.strip().lower() if isinstance(role, str) else ""


def _json_prompt(line: str, where: str) -> Prompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ThresherError(f"{where}: JSON Lines needs one whole JSON object on each line")
    record = {key.strip().lower(): value for key, value in record.items()}
    for key in ("messages", "prompt", "text"):
        value = record.get(key)
        if isinstance(value, str) and key != "messages":
            return value if value.strip() else ""
        if isinstance(value, list) and all(map(_role, value)):
            # A chat template may drop a message whose role it does not know, such as "User".
            return [message | {"role": _role(message)} for message in value]
    raise ThresherError(
        f'{where}: expected "prompt" or "text" with a string, or "messages" with a list of '
        '{"role", "content"}'
    )


class Split(IntEnum):
    """Thirds of the built-in corpus that share no document."""

    TUNING = 0
    HELD_OUT = 1
    EVALUATION = 2


def _manual(split: Split) -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, and a repeated text is too easy to predict.
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    third = len(paragraphs) // len(Split)
    yield "\n\n".join(paragraphs[split * third : (split + 1) * third])


def _modules(split: Split) -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    files = chain(root.glob("[a-z]*.py"), *(root.glob(f"{name}/**/*.py") for name in PACKAGES))
    by_hash = {zlib.crc32(file.relative_to(root).as_posix().encode()): file for file in files}
    for key, file in sorted(by_hash.items()):
        if key % len(Split) == split and not file.parent.name.startswith("test"):
            yield file.read_text(encoding="utf-8", errors="replace")


def _docstrings(source: str) -> str:
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(source))
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    found = ((node, ast.get_docstring(node)) for node in nodes if isinstance(node, kinds))
    return "\n\n".join(f"{getattr(node, 'name', '')}\n{text}" for node, text in found if text)


def builtin_texts(tokenizer: Tokenizer, split: Split, length: int, count: int) -> list[list[int]]:
    """Up to `count` texts of `length` tokens, by turns from the manual, source and docstrings."""

    def tokens(documents: Iterator[str]) -> Iterator[int]:
        return (token for text in documents for token in tokenizer.encode(text + "\n\n"))

    source = tokens(_modules(split))
    manual, docs = tokens(_manual(split)), tokens(map(_docstrings, _modules(split)))
    orders = [(manual, docs, source), (source, docs), (docs, manual, source)]
    texts = []
    for index in range(count):
        stream = chain(tokenizer.prefix, *orders[index % len(orders)])
        text = [token for _, token in zip(range(length), stream, strict=False)]
        if len(text) == length:
            texts.append(text)
    if not texts:
        raise ThresherError(f"the built-in texts end before {length} tokens; pass --prompts-file")
    return texts


def cut(prompts: list[list[int]], length: int, shortest: int) -> list[list[int]]:
    """Pieces of at most `length` and at least `shortest` tokens, longest first.

    Among equals, every prompt's start comes before any prompt's later parts.
    """
    starts = range(0, max(map(len, prompts)), length)
    pieces = [prompt[start : start + length] for start in starts for prompt in prompts]
    return sorted((piece for piece in pieces if len(piece) >= shortest), key=len, reverse=True)
