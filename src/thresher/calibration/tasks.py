"""Generated retrieval tasks: facts hidden in a long text, and questions at its end."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from thresher.calibration.texts import Tokenizer

KEYS = """amber anchor apple arrow badger bamboo beacon birch bison canyon cedar cherry cobalt comet
coral cotton dolphin eagle ember falcon fjord garnet ginger glacier granite harbor hazel heron ivory
jade jasmine lagoon lantern lemon lotus maple marble meadow nectar olive orchid otter panda pearl
pepper quartz raven river saffron salmon silver sparrow spruce summit thistle tiger topaz tulip
valley velvet violet walnut willow zebra""".split()  # noqa: SIM905

THINGS = (
    "The combination of the safe",
    "My grandmother's lucky number",
    "The serial number on the bicycle",
    "The population of Port Ellery",
    "The winning lottery ticket",
    "The hotel's booking reference",
    "The weight of the ship in tons",
    "The doctor's pager extension",
)
QUESTIONS_PER_TEXT = len(THINGS)


@dataclass(frozen=True)
class Fact:
    """`statements` are hidden in this order; `question` is a sentence for the model to finish."""

    statements: tuple[str, ...]
    question: str
    answer: str

    def answered_by(self, text: str) -> bool:
        number = re.search(r"\d+", text)
        return number is not None and number.group() == self.answer


def code(rng: random.Random) -> str:
    return str(rng.randrange(100_000, 1_000_000))


def _plain(subject: str, value: str) -> Fact:
    return Fact((f"{subject} is {value}.",), f"{subject} is", value)


def code_fact(key: str, value: str) -> Fact:
    return _plain(f"The secret code for {key}", value)


def _single_key(rng: random.Random) -> list[Fact]:
    """Each fact is the only one of its kind."""
    return [_plain(thing, code(rng)) for thing in THINGS]


def _multi_key(rng: random.Random) -> list[Fact]:
    """Sixteen facts differ only in their key."""
    return [code_fact(key, code(rng)) for key in rng.sample(KEYS, 2 * QUESTIONS_PER_TEXT)]


def _variable_tracking(rng: random.Random) -> list[Fact]:
    """Two hops: a variable names its source, which has the value. Two chains show how."""
    names = rng.sample(KEYS, 2 * (QUESTIONS_PER_TEXT + 2))
    facts = []
    for source, name in zip(names[::2], names[1::2], strict=True):
        value, question = code(rng), f"The source of {name} is"
        statements = f"The value of {source} is {value}.", f"{question} {source}."
        facts.append(Fact(statements, question, value))
    examples = "".join(f"{fact.statements[1]} {fact.statements[0]}\n\n" for fact in facts[-2:])
    return [replace(fact, question=examples + fact.question) for fact in facts]


class Task(NamedTuple):
    facts: Callable[[random.Random], list[Fact]]
    answer_tokens: int  # enough for a tokenizer that spells numbers digit by digit


TASKS = {
    "single_key": Task(_single_key, 9),
    "multi_key": Task(_multi_key, 9),
    "variable_tracking": Task(_variable_tracking, 20),
}


def quiz(
    task: Task, filler: list[int], length: int, tokenizer: Tokenizer, rng: random.Random
) -> tuple[list[list[int]], list[Fact]]:
    """Prompts that differ only in their last words, and what each asks for.

    With its answer each has `length` tokens.
    """
    facts, length = task.facts(rng), length - task.answer_tokens
    asked = facts[:QUESTIONS_PER_TEXT]
    questions = [tokenizer.encode(f"\n\n{fact.question}") for fact in asked]
    needles = [[tokenizer.encode(f"\n\n{s}\n\n") for s in fact.statements] for fact in facts]
    room = length - max(map(len, questions)) - sum(len(n) for chain in needles for n in chain)
    placed: list[tuple[int, list[int]]] = []
    for chain in needles:
        places = sorted(rng.sample(range(8, max(room, 16)), len(chain)))
        placed += zip(places, chain, strict=True)
    start = rng.randrange(len(filler) - length + 1)
    text = tokenizer.prefix + filler[start : start + length]
    for place, needle in sorted(placed, reverse=True):
        text[place:place] = needle
    return [text[: length - len(question)] + question for question in questions], asked
