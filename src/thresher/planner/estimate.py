"""A number of bytes or tokens that is known only within a range."""

from collections.abc import Iterable
from typing import NamedTuple, Self

MIB, GIB = 1 << 20, 1 << 30


class Estimate(NamedTuple):
    value: int
    low: int
    high: int

    @classmethod
    def exactly(cls, value: int) -> Self:
        return cls(value, value, value)

    @classmethod
    def around(cls, value: float, low: float, high: float) -> Self:
        """`low` and `high` are shares of `value`."""
        return cls(int(value), int(value * low), int(value * high))

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"
