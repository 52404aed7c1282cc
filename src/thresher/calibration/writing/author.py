"""What every kind of built-in text is written with: seeded choices, names and grammars."""

import random
import re
import tomllib
import zlib
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")

CHOICE = re.compile(r"\[([^\[\]]*)\]|<(\w+)>")


class Split(IntEnum):
    """Thirds of the built-in texts, which share no document, no name and no identifier."""

    TUNING = 0
    HELD_OUT = 1
    EVALUATION = 2


class Passage(NamedTuple):
    """`question`, if there is one, is answered by this passage."""

    text: str
    question: str = ""


@cache
def grammar(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


class Author(random.Random):
    """The source of one text's choices. It gives out no name twice."""

    def __init__(self, split: Split, seed: str) -> None:
        super().__init__(f"{split.name} {seed}")
        self.split, self._given = split, set[str]()

    def _claims(self, word: str) -> bool:
        if word in self._given or zlib.crc32(word.lower().encode()) % len(Split) != self.split:
            return False
        self._given.add(word)
        return True

    def name(self, syllables: Sequence[str] = ()) -> str:
        """A made-up word. Names grow longer as the short ones run out."""
        syllables = syllables or grammar("english")["syllables"]
        word = self.choice(syllables) + self.choice(syllables)
        while not self._claims(word.capitalize()):
            word = word if self.random() < 0.2 else self.choice(syllables) + self.choice(syllables)
            word += self.choice(syllables)
        return word.capitalize()

    def identifier(self, digits: int) -> str:
        """So many hexadecimal digits, at least 8."""
        while not self._claims(word := f"{self.getrandbits(4 * digits):0{digits}x}"):
            pass
        return word

    def favourite(self, items: Sequence[Item]) -> Item:
        """Early items come up most, as a story's main people do."""
        return items[int(len(items) ** self.random() * 1.5 - 1.5) % len(items)]

    def say(self, rules: dict[str, Any], rule: str, **fields: object) -> str:
        """Expands one of `rules[rule]`: `[a|b]` is a choice, `<x>` a rule and `{x}` a field."""

        def expand(match: re.Match[str]) -> str:
            return self.choice(rules[match[2]] if match[2] else match[1].split("|"))

        text, count = self.choice(rules[rule]), 1
        while count:
            text, count = CHOICE.subn(expand, text)
        return text.format(**fields)
