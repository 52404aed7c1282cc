"""A text laid out so that one pass over it measures several lengths and both phases.

Thresholds follow the number of keys a query sees, so each prefix of a text behaves as a prompt
of its own. Before each length, a stretch of the text is run as decode steps.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from thresher.calibration.tasks import KEYS, code, code_fact
from thresher.calibration.texts import Tokenizer
from thresher.policy.calibration import MEASURED_FROM

SCORED_SPAN = 2048
"""Prefill is judged within this many tokens of a prompt's end."""

COUNTED_FROM = 0.8
"""Decode's sparsity is counted from this share of a prompt on."""


@dataclass(frozen=True)
class Window:
    """Tokens from the previous window's `length` are prefill, and from `decode_start` decode.

    A position is listed if its prediction of the next token is judged. Decode's sparsity is
    counted on steps spread over the text instead, since neighbours skip much the same.
    """

    length: int
    decode_start: int
    prefill_positions: list[int]
    decode_positions: list[int]
    answers: list[list[int]]
    counted_positions: list[int]


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    windows: list[Window]

    @property
    def positions(self) -> list[int]:
        """Every position whose logits are needed, in order."""
        parts = (
            p for w in self.windows for p in (w.prefill_positions, w.decode_positions, *w.answers)
        )
        return sorted({position for part in parts for position in part})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["tokens"], [Window(**window) for window in fields["windows"]])


def _spread(start: int, end: int, most: int) -> list[int]:
    return np.linspace(start, end - 1, min(most, max(end - start, 0))).astype(int).tolist()


def _counted(end: int, decode_tokens: int) -> list[int]:
    return _spread(int(end * COUNTED_FROM), end, min(decode_tokens, end // 16))


def for_counting(text: list[int], lengths: Sequence[int], decode_tokens: int) -> Sample:
    """Only tiles are counted on it, so it needs no dense pass."""
    return Sample(text, [Window(n, n, [], [], [], _counted(n - 1, decode_tokens)) for n in lengths])


def lay_out(
    text: list[int],
    lengths: Sequence[int],
    tokenizer: Tokenizer,
    *,
    decode_tokens: int,
    scored: int,
    questions: int,
    seed: int,
) -> Sample:
    """Windows for the `lengths` that `text` reaches; each at least 1.4 times the one before.

    Per window up to `scored` prefill positions are judged, and up to `questions` codes are hidden
    in the text and asked for: half at the end of prefill, half at the start of decode.
    """
    lengths = [length for length in lengths if length <= len(text)]
    tokens, rng = text[: lengths[-1]], random.Random(seed)
    keys = rng.sample(KEYS, len(KEYS))
    taken = np.zeros(len(tokens), bool)
    taken[:16] = True
    windows: list[Window] = []
    for length in lengths:
        text_start = length - min(decode_tokens, length // 8)
        count = min(questions, length // 256, len(keys))
        facts = [code_fact(keys.pop(), code(rng)) for _ in range(count)]
        answers, position, decode_start = [], text_start, text_start
        for number, fact in enumerate(facts):
            answer = tokenizer.encode(f" {fact.answer}")
            whole = tokenizer.encode(f"\n{fact.question}") + answer
            tokens[position - len(whole) : position] = whole
            answers.append(list(range(position - len(answer) - 1, position - 1)))
            position -= len(whole)
            if decode_tokens and number < count // 2:
                decode_start = position
        taken[position:length] = True
        for fact in facts:
            needle = tokenizer.encode(f"\n\n{fact.statements[0]}\n\n")
            crowding = np.convolve(taken[:position], np.ones(len(needle)), "valid")
            start = rng.choice(np.flatnonzero(crowding == 0).tolist())
            tokens[start : start + len(needle)] = needle
            taken[start : start + len(needle)] = True
        first = max(int(position * MEASURED_FROM), position - SCORED_SPAN)
        first = max(first, windows[-1].length if windows else 0)
        prefill = _spread(first, position - 1, scored)
        windows.append(
            Window(
                length,
                decode_start,
                prefill,
                list(range(text_start, length - 1)),
                answers,
                _counted(position, decode_tokens),
            )
        )
    return Sample(tokens, windows)
