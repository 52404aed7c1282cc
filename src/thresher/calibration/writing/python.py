"""The manual, docstrings and source of Python's standard library, which every install has."""

import ast
import sysconfig
import warnings
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path

from thresher.calibration.writing.author import Passage, Split

PACKAGES = """asyncio collections concurrent email html http importlib json logging multiprocessing
tkinter unittest urllib wsgiref xml xmlrpc""".split()  # noqa: SIM905

SECTION_CHARACTERS = 5000


def _manual(split: Split) -> str:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, and a repeated text is too easy to predict.
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    third = len(paragraphs) // len(Split)
    return "\n\n".join(paragraphs[split * third : (split + 1) * third])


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


def _sections(documents: Iterable[str]) -> Iterator[str]:
    section = ""
    for paragraph in (p for document in documents for p in document.split("\n\n")):
        section += paragraph + "\n\n"
        if len(section) >= SECTION_CHARACTERS:
            yield section
            section = ""


def library(split: Split) -> Iterator[Passage]:
    """Sections of documentation and of source by turns. Unlike the other kinds, it ends."""
    modules = list(_modules(split))
    # From opposite ends, so that a docstring is not soon met again in its source.
    documentation = chain([_manual(split)], map(_docstrings, reversed(modules)))
    for pair in zip_longest(_sections(documentation), _sections(modules)):
        yield from map(Passage, filter(None, pair))
