"""What calibration needs from an engine and a tokenizer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from thresher.calibration.chat import Decoding, Tree
from thresher.calibration.samples import Sample
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen

Item = TypeVar("Item")

Progress = Callable[[Sequence[Any]], Iterable[Any]]
"""A `Track` that has its description."""

KEPT_LOGITS = 4096
"""KL is taken over dense's likeliest tokens, up to this many, and all others as one."""


@dataclass(frozen=True)
class Extras:
    """What a pass measures besides quality."""

    collect: str | None = None  # a dense pass feeds the collector, under the rule of this name...
    strides: Sequence[int] = ()  # ...with each of these query strides
    timed: bool = False  # a pass with a policy reports the "ms" that its attention took
    kept_logits: int = KEPT_LOGITS  # by a dense pass, at each position


NO_EXTRAS = Extras()


class Engine(Protocol):
    """A loaded model. Its results are plain data, one entry per rank; see `Recorder`."""

    decode_screen: DecodeScreen  # that `run` screens decode by

    def run(
        self, sample: Sample, policy: Policy | None = None, extras: Extras = NO_EXTRAS
    ) -> list[dict[str, Any]]:
        """One pass over `sample`, between `Recorder.begin` and `Recorder.finish`."""

    def collected(self) -> list[list[dict[str, Any]]]:
        """`Collector.collected`."""

    def forget(self) -> None:
        """`Recorder.forget`."""

    def generate(
        self, trees: Sequence[Tree], decoding: Decoding, policy: Policy | None, progress: Progress
    ) -> list[list[list[int]]]:
        """The answer to each branch of each tree, in as few batches as fit."""


class Track(Protocol):
    """Shows progress through `items`."""

    def __call__(self, items: Sequence[Item], description: str) -> Iterable[Item]: ...


def untracked(items: Sequence[Item], description: str) -> Iterable[Item]:
    return items
