"""The generated tasks of `eval`: facts to hide in a long text, and what to ask about them.

The first nine follow the kinds of task in RULER (Hsieh et al., 2024).
"""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from itertools import count, cycle, islice, pairwise, permutations

from thresher.calibration.writing.author import Author
from thresher.calibration.writing.stories import prose
from thresher.errors import ThresherError

KEYS = """amber anchor apple arrow badger bamboo beacon birch bison canyon cedar cherry cobalt comet
coral cotton dolphin eagle ember falcon fjord garnet ginger glacier granite harbor hazel heron ivory
jade jasmine lagoon lantern lemon lotus maple marble meadow nectar olive orchid otter panda pearl
pepper quartz raven river saffron salmon silver sparrow spruce summit thistle tiger topaz tulip
valley velvet violet walnut willow zebra""".split()  # noqa: SIM905

THINGS = (
    "the combination of the safe",
    "the grandmother's lucky number",
    "the serial number on the bicycle",
    "the population of Port Ellery",
    "the winning lottery ticket",
    "the hotel's booking reference",
    "the weight of the ship in tons",
    "the doctor's pager extension",
)
BATCH = len(THINGS)
"""A task makes this many questions at a time."""

QUOTED_WORDS = 100
QUOTED_SHARE = 0.9
"""A quotation is right if it has this share of the passage's words, in order."""

BRIEFLY = "Answer in one sentence."


@dataclass(frozen=True)
class Puzzle:
    """One prompt. Each of `checks` marks the reply, and counts as a question."""

    facts: Sequence[Sequence[str]]  # those of each sequence are hidden in its order
    question: str
    answer: str  # a right one, which sets how long a reply may be
    checks: Sequence[Callable[[str], bool]]
    filler: Iterator[str] | None = None  # endless lines to hide the facts in, in place of a text
    asked_first: bool = False


def code(rng: random.Random) -> str:
    return str(rng.randrange(100_000, 1_000_000))


def _names(values: Sequence[str], reply: str) -> bool:
    return all(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", reply, re.I) for value in values)


def _quotes(passage: str, reply: str) -> bool:
    wanted, given = (re.findall(r"\w+", text.lower()) for text in (passage, reply))
    blocks = SequenceMatcher(None, wanted, given, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) >= QUOTED_SHARE * len(wanted)


def _look_up(facts: Sequence[Sequence[str]], question: str, *values: str) -> Puzzle:
    """Right if the reply has all `values`."""
    return Puzzle(facts, f"{question} {BRIEFLY}", ", ".join(values), [partial(_names, values)])


def _each(values: Sequence[str]) -> list[Callable[[str], bool]]:
    return [partial(_names, [value]) for value in values]


def _single_key(author: Author, length: int) -> Iterator[Puzzle]:
    for thing in THINGS:
        fact = f"T{thing[1:]} is {(value := code(author))}."
        yield _look_up([[fact]], f"What is {thing}?", value)


def _codes(author: Author, what: str, number: int) -> tuple[list[str], list[str], list[list[str]]]:
    """Keys, their values and the facts that say so."""
    keys, values = [author.name() for _ in range(number)], [code(author) for _ in range(number)]
    return (
        keys,
        values,
        [[f"The {what} for {k} is {v}."] for k, v in zip(keys, values, strict=True)],
    )


def _multi_key(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        keys, values, facts = _codes(author, "secret code", 2)
        yield _look_up(facts, f"What is the secret code for {keys[0]}?", values[0])


def _variable_tracking(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        names, value = [author.name().upper() for _ in range(3)], code(author)
        chain = [f"Let {name} = {source}." for source, name in pairwise([value, *names])]
        yield _look_up([chain], f"Which number does the variable {names[-1]} hold?", value)


def _multi_value(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        key, values = author.name(), [code(author) for _ in range(3)]
        facts = [[f"One of the tickets of {key} is {value}."] for value in values]
        yield _look_up(facts, f"What are all the tickets of {key}?", *values)


def _multi_query(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        keys, values, facts = _codes(author, "door number", 3)
        puzzle = _look_up(facts, f"What are the door numbers for {', '.join(keys)}?", *values)
        yield replace(puzzle, answer=" ".join(fact for (fact,) in facts))


def _json_lookup(author: Author, length: int) -> Iterator[Puzzle]:
    def entry() -> dict[str, str]:
        return {"key": author.identifier(12), "value": author.identifier(12)}

    filler = (json.dumps(entry()) + "\n" for _ in count())
    for asked in (entry() for _ in range(BATCH)):
        question = f"What is the value for the key {asked['key']}?"
        puzzle = _look_up([[json.dumps(asked)]], question, asked["value"])
        yield replace(puzzle, answer=json.dumps(asked), filler=filler)


def _most_frequent(words: Sequence[str], lines: Iterator[list[str]]) -> Puzzle:
    question = f"Which {len(words)} words appear most often in the list above? Name them only."
    filler = (" ".join(line) + "\n" for line in lines)
    return Puzzle([], question, "\n1. ".join(words), _each(words), filler)


def _common_words(author: Author, length: int) -> Iterator[Puzzle]:
    """Every line has two of the common words, and six of thousands that are rare."""
    words = ["-".join(pair) for pair in permutations(KEYS, 2)]
    author.shuffle(words)
    common, rare = cycle(words[:BATCH]), cycle(words[BATCH:])
    lines = (author.sample([*islice(common, 2), *islice(rare, 6)], 8) for _ in count())
    yield _most_frequent(words[:BATCH], lines)


def _frequent_words(author: Author, length: int) -> Iterator[Puzzle]:
    """Made-up words under Zipf's law: the nth appears 1/n as often as the first."""

    def puzzle(words: list[str]) -> Puzzle:
        line = [word for rank, word in enumerate(words, 1) for _ in range(len(words) // rank)]
        return _most_frequent(
            words[: BATCH // 2], (author.sample(line, len(line)) for _ in count())
        )

    return (puzzle([author.name().lower() for _ in range(12)]) for _ in range(2))


def _two_hop(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        firm, person, town = author.name(), f"{author.name()} {author.name()}", author.name()
        facts = [[f"The {firm} Company was founded by {person}."], [f"{person} grew up in {town}."]]
        yield _look_up(facts, f"Where did the founder of the {firm} Company grow up?", town)


def _quote(author: Author, length: int) -> Iterator[Puzzle]:
    for _ in range(BATCH):
        words = (word for passage in prose(author) for word in passage.text.split())
        title = author.name()
        passage = " ".join(islice(words, 2, 2 + min(QUOTED_WORDS, length // 64)))  # no heading
        facts = [[f"The notice of {title} reads:\n{passage}\nEnd of the notice."]]
        question = f"Quote the notice of {title} in full, word for word."
        yield Puzzle(facts, question, passage, [partial(_quotes, passage)])


def _question_first(author: Author, length: int) -> Iterator[Puzzle]:
    """A short text has room for fewer keys, so it takes more texts."""
    number = BATCH if length >= 4096 else BATCH // 2 if length >= 2048 else 1
    for _ in range(BATCH // number):
        keys, values, facts = _codes(author, "locker number", 2 * number)
        question = f"List the locker numbers for {', '.join(keys[:number])}."
        answer = "\n".join(f"1. {k}: {v}" for k, v in zip(keys[:number], values, strict=False))
        yield Puzzle(facts, question, answer, _each(values[:number]), asked_first=True)


def _summary(author: Author, length: int) -> Iterator[Puzzle]:
    yield Puzzle([], "Summarise the text above.", " word" * min(96, length // 64), [])


TASKS: dict[str, Callable[[Author, int], Iterator[Puzzle]]] = {
    "single_key": _single_key,
    "multi_key": _multi_key,
    "variable_tracking": _variable_tracking,
    "multi_value": _multi_value,
    "multi_query": _multi_query,
    "json_lookup": _json_lookup,
    "common_words": _common_words,
    "frequent_words": _frequent_words,
    "two_hop": _two_hop,
    "quote": _quote,
    "question_first": _question_first,
    "summary": _summary,
}
"""Each makes BATCH questions for prompts of a length, but for the UNMARKED."""

LONG_GENERATION = "long_generation"
UNMARKED = "summary", LONG_GENERATION
"""Judged by KL alone."""


def parse_tasks(names: str) -> list[str]:
    """Names with commas between them. "default" is TASKS, and "all" adds LONG_GENERATION."""
    groups = {"default": [*TASKS], "all": [*TASKS, LONG_GENERATION]}
    chosen = []
    for name in names.lower().replace("-", "_").replace(",", " ").split() or [names]:
        if name not in (*groups, *groups["all"]):
            known = ", ".join([*groups, *groups["all"]])
            raise ThresherError(f"--tasks has no {name!r}; choose from {known}")
        chosen += groups.get(name, [name])
    return list(dict.fromkeys(chosen))
