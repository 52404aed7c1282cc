"""Checked access to the parts of a JSON document."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec

from thresher.errors import ThresherError

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Tally = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]


def number(value: object, name: str, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ThresherError(f"{name} must be a number; got {value!r}")
    if not low <= value <= high or abs(value) == math.inf:
        limits = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ThresherError(f"{name} must be a finite number {limits}; got {value}")
    return float(value)


def count(value: object, name: str, low: int = 1, high: int = 1 << 24) -> int:
    if not number(value, name, low, high).is_integer():
        raise ThresherError(f"{name} must be a whole number; got {value}")
    return int(number(value, name))


def convert(value: object, kind: Any) -> Any:
    """`value`, of plain JSON types, as a `kind` that msgspec knows, such as a dataclass."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ThresherError(f"it is damaged: {error}") from None


@contextmanager
def named(source: object) -> Iterator[None]:
    """Names `source` in a complaint about it. Any other error is ours, and passes as it is."""
    try:
        yield
    except ThresherError as error:
        raise ThresherError(f"{source}: {error}") from None
