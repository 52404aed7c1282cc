"""Checked access to one part of a config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from thresher.errors import ThresherError
from thresher.validation import convert, count, named, number

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Fields:
    """`values` are the file's, over the defaults that transformers has for the model."""

    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def read(self, name: str, kind: Any) -> Any:
        """The field as this type, or None where it is missing or null."""
        if self.get(name) is None:
            return None
        with named(name):
            return convert(self.get(name), kind)

    def require(self, name: str, kind: Any) -> Any:
        if self.get(name) is None:
            raise self._absent(name)
        return self.read(name, kind)

    def _absent(self, name: str) -> ThresherError:
        state = "null" if name in self.values else "missing"
        return ThresherError(f"the field {name!r} is {state}")

    def word(self, *names: str) -> str:
        """The first of these fields that is set, in lower case, or an empty string."""
        return next(filter(None, (self.read(name, str) for name in names)), "").lower()

    def part(self, *names: str) -> Self:
        """The first of these nested objects that is set, or an empty one."""
        parts = (self.read(name, dict[str, Any]) for name in names)
        return type(self)(next(filter(None, parts), {}))

    def size(self, *names: str, low: int = 1, high: int = 1 << 30) -> int:
        """The first of these fields that is set. One must be."""
        for name in names:
            if self.get(name) is not None:
                return count(self.get(name), name, low, high)
        raise self._absent(names[0])

    def optional(self, name: str, default: int = 0) -> int:
        return default if self.get(name) is None else self.size(name, low=min(default, 1))

    def number(self, name: str) -> float:
        return number(self.require(name, float), name, high=1 << 30)

    def flag(self, name: str) -> bool:
        if not isinstance(self.get(name), bool | None):
            raise ThresherError(f"{name} must be true or false; got {self.get(name)!r}")
        return bool(self.get(name))

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", high=MAX_LAYERS)

    def per_layer(self, name: str, meanings: Mapping[Any, str]) -> list[str] | None:
        """What each entry of a list with one entry for each layer means, if the list is set."""
        entries = self.read(name, list[str | int | bool] | str)
        if not entries:
            return None
        if len(entries) != self.num_layers:
            raise ThresherError(f"{name} must have an entry for each of {self.num_layers} layers")
        for entry in entries:
            if entry not in meanings:
                raise ThresherError(f"{name} holds {entry!r}, a kind of layer that cannot be sized")
        return [meanings[entry] for entry in entries]
