"""Checked access to one part of a config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thresher.errors import ThresherError
from thresher.validation import count

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Fields:
    """`values` are the file's, over the defaults that transformers has for the model."""

    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def size(self, *names: str, low: int = 1, high: int = 1 << 30) -> int:
        """The first of these fields that is set. One must be."""
        for name in names:
            if self.get(name) is not None:
                return count(self.get(name), name, low, high)
        state = "null" if names[0] in self.values else "missing"
        raise ThresherError(f"the field {names[0]!r} is {state}")

    def optional(self, name: str, default: int = 0) -> int:
        return default if self.get(name) is None else self.size(name, low=min(default, 1))

    def flag(self, name: str) -> bool:
        if not isinstance(self.get(name), bool | None):
            raise ThresherError(f"{name} must be true or false; got {self.get(name)!r}")
        return bool(self.get(name))

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers", high=MAX_LAYERS)

    def per_layer(self, name: str, meanings: Mapping[Any, str]) -> list[str] | None:
        """What each entry of a list with one entry for each layer means, if the list is set."""
        entries = self.get(name)
        if not entries:
            return None
        if not isinstance(entries, list | str) or len(entries) != self.num_layers:
            raise ThresherError(f"{name} must have an entry for each of {self.num_layers} layers")
        for entry in entries:
            if entry not in meanings:
                raise ThresherError(f"{name} holds {entry!r}, a kind of layer that cannot be sized")
        return [meanings[entry] for entry in entries]
