"""Lets an interrupted calibration go on where it stopped.

Calibration is a function of what its engine returns. So those results are written down as they
come, and a second run is given them again in place of the work.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec

from thresher import __version__
from thresher.calibration.chat import Decoding, Tree
from thresher.calibration.engine import NO_EXTRAS, Engine, Extras, Progress
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError
from thresher.files import check_writable, write_text
from thresher.policy.checkpoint import Policy

HEADER = '{"format": "thresher-progress"'


def _digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, enc_hook=str)).hexdigest()[:32]


def progress_file(out: Path) -> Path:
    """Where the calibration that will be `out` keeps its results. Raises if it cannot."""
    path = out.with_name(f"{out.name}.partial")
    check_writable(path, lambda start: start.startswith(HEADER))
    return path


class Resuming:
    """An `Engine`. Results in `path` are reused if they are of the same `job`, any plain data."""

    def __init__(self, engine: Engine, path: Path, job: object) -> None:
        self.decode_screen, self._engine, self._path = engine.decode_screen, engine, path
        self._results: dict[str, Any] = {}
        self._owed: dict[int, Extras] = {}  # dense passes that wait until one is compared with
        self._collecting = ""
        header = f'{HEADER}, "job": "{_digest(__version__, job)}"}}'
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        whole = [header]
        for line in lines[1:] if lines[:1] == whole else ():
            with suppress(ValueError, TypeError):  # the line that was being written
                self._results |= json.loads(line)
                whole.append(line)
        self.resumed = len(self._results)
        write_text(path, "\n".join(whole) + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ThresherError):  # a second run would be refused again
            self._path.unlink(missing_ok=True)

    def _once(self, key: str, work: Callable[[], Any]) -> Any:
        if key in self._results:
            return self._results.pop(key)
        result = work()
        try:
            with self._path.open("a") as stream:
                print(json.dumps({key: result}), file=stream)
        except OSError as error:
            raise ThresherError(f"cannot write {self._path}: {error.strerror}") from None
        return result

    def run(
        self, sample: Sample, policy: Policy | None = None, extras: Extras = NO_EXTRAS
    ) -> list[dict[str, Any]]:
        """A dense pass may be put off, and reports nothing."""
        if policy is None:
            if extras.collect:
                self._collecting = _digest(extras)
            if self._results and (not extras.collect or self._collecting in self._results):
                self._owed[id(sample)] = replace(extras, collect=None)
            else:
                self._engine.run(sample, None, extras)
            return []

        def work() -> list[dict[str, Any]]:
            if owed := self._owed.pop(id(sample), None):
                self._engine.run(sample, None, owed)
            return self._engine.run(sample, policy, extras)

        return self._once(_digest(sample, policy.to_json(), extras), work)

    def collected(self) -> list[list[dict[str, Any]]]:
        return self._once(self._collecting, self._engine.collected)

    def forget(self) -> None:
        self._owed.clear()
        self._engine.forget()

    def generate(
        self, trees: Sequence[Tree], decoding: Decoding, policy: Policy | None, progress: Progress
    ) -> list[list[list[int]]]:
        key = _digest(trees, decoding, policy and policy.to_json())
        return self._once(key, lambda: self._engine.generate(trees, decoding, policy, progress))
