"""Prose in several languages: a town's chronicle, whose people keep their trades and homes."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from thresher.calibration.writing.author import Author, Passage, grammar

PASSAGES_PER_LANGUAGE = 24


def _chronicle(author: Author, rules: dict[str, Any]) -> Iterator[Passage]:
    people: list[dict[str, str]] = []
    towns = [author.name(rules["syllables"]) for _ in range(12)]

    def sentence(rule: str, one: dict[str, str], other: dict[str, str]) -> str:
        others = {f"other_{key}": value for key, value in other.items()}
        text = author.say(rules, rule, number=author.randint(5, 20), **one, **others)
        return text[0].upper() + text[1:]

    for number in count():
        heading = f"{author.say(rules, 'heading', number=number // 12 + 1)}\n\n"
        sentences, question = [], ""
        if len(people) < 3 or author.random() < 0.25:
            one = {key: author.say(rules, key) for key in ("trade", "home", "thing")}
            one |= {"name": author.name(rules["syllables"]), "town": author.favourite(towns)}
            people.append(one)
            sentences.append(sentence("arrival", one, one))
            question = sentence("question", one, one)
        else:
            one = author.favourite(people) if author.random() < 0.6 else author.choice(people[-8:])
        if others := [person for person in people if person is not one]:
            other = author.favourite(others)
            for _ in range(author.randint(3, 6)):
                sentences.append(sentence("event", one, other))
                one, other = (other, one) if author.random() < 0.4 else (one, other)
        text = rules.get("space", [" "])[0].join(sentences)
        yield Passage(f"{'' if number % 12 else heading}{text}\n\n", question)


def prose(author: Author) -> Iterator[Passage]:
    return _chronicle(author, grammar("english"))


def languages(author: Author) -> Iterator[Passage]:
    """A chronicle in each language, taken up by turns."""
    chronicles = [_chronicle(author, rules) for rules in grammar("languages").values()]
    while True:
        for chronicle in chronicles:
            yield from islice(chronicle, PASSAGES_PER_LANGUAGE)
