"""The texts to calibrate on: a user's prompts, or the built-in kinds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from thresher.calibration.prompts.prompt import Message, Prompt
from thresher.calibration.writing import dialogue, many_shot, python, records, stories
from thresher.calibration.writing.author import Author, Passage, Split

WRITERS: dict[str, Callable[[Author], Iterator[Passage]]] = {
    "records": records.records,
    "prose": stories.prose,
    "languages": stories.languages,
    "many_shot": many_shot.many_shot,
    "dialogue": dialogue.dialogue,
}
KINDS = "python", *WRITERS


@dataclass(frozen=True)
class Chat:
    """The tokens that a chat template puts around messages, and those that end an answer."""

    opening: list[int]  # before the user's first message
    to_answer: list[int]  # between a user's message and the answer
    to_user: list[int]  # between an answer and the user's next message
    stops: list[int]


class Encoder(Protocol):
    @property
    def prefix(self) -> list[int]:
        """The tokens that open every sequence."""

    def encode(self, text: str) -> list[int]:
        """Without `prefix`."""

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """As a server would: with `prefix`, or through the chat template."""


class Tokenizer(Encoder, Protocol):
    @property
    def chat(self) -> Chat:
        """For direct answers. A model without a template gets plain words in its place."""

    @property
    def vocabulary_size(self) -> int: ...

    def render(self, messages: list[Message]) -> str:
        """Through the chat template, as vLLM's chat endpoint does."""

    def decode(self, tokens: list[int]) -> str: ...


@dataclass(frozen=True, eq=False)
class Text:
    """`questions` are keyed by the range of `tokens` that answers each."""

    tokens: list[int]
    kind: str = ""  # KL is also reported for each kind: a built-in one, or a folder's document
    is_chat: bool = False  # whether `tokens` went through the chat template
    questions: dict[range, str] = field(default_factory=dict)
    fresh: NDArray[np.bool_] | None = None  # the positions that may be judged, if not all
    end: int | None = None  # where a shortened prompt ends, and padding follows
    awaits_answer: bool = False  # whether the model's turn begins at `end`


def builtin(tokenizer: Encoder, split: Split, length: int, count: int) -> list[Text]:
    """`count` texts of `length` tokens, of each of KINDS in turn.

    Once Python's library is used up, prose takes its turns.
    """
    library, texts = python.library(split), list[Text]()

    def written(kind: str, passages: Iterator[Passage]) -> Text | None:
        tokens, questions = list(tokenizer.prefix), dict[range, str]()
        for passage in passages:
            start = len(tokens)
            tokens += tokenizer.encode(passage.text)
            if len(tokens) >= length:
                return Text(tokens[:length], kind, questions=questions)
            if passage.question:
                questions[range(start, len(tokens))] = passage.question
        return None

    for number in range(count):
        kind, author = KINDS[number % len(KINDS)], Author(split, str(number))
        text = written(kind, WRITERS[kind](author) if kind in WRITERS else library)
        while text is None:
            text = written("prose", stories.prose(author))
        texts.append(text)
    return texts


def builtin_texts(tokenizer: Encoder, split: Split, length: int, count: int) -> list[list[int]]:
    """The tokens of `builtin`."""
    return [text.tokens for text in builtin(tokenizer, split, length, count)]
