"""What calibration asks a model about a text. The answers are compared, and never marked."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from thresher.calibration.texts import Tokenizer

SNIPPET_TOKENS = 12

OPEN = (
    "Summarise the text above.",
    "What are the main points so far?",
    "Which names come up most, and why?",
    "How does the text begin, and how does it go on?",
    "What would a reader find surprising here?",
)


def questions_about(
    tokens: list[int],
    intact: NDArray[np.bool_],
    known: dict[range, str],
    keys: Sequence[str],
    tokenizer: Tokenizer,
    rng: random.Random,
) -> Iterator[str]:
    """Look-ups, open questions and quotations by turns, about the `tokens` marked `intact`.

    `known` are the text's own questions, and `keys` those of codes that were hidden in it.
    """
    own = [
        question
        for span, question in known.items()
        if span.stop <= len(intact) and intact[span.start : span.stop].all()
    ]
    look_ups = [f"What is the secret code for {key}?" for key in keys]
    look_ups += rng.sample(own, min(len(own), 3))
    whole = np.convolve(intact, np.ones(2 * SNIPPET_TOKENS), "valid") == 2 * SNIPPET_TOKENS
    starts = np.flatnonzero(whole).tolist() or [0]

    def snippet() -> str:
        start = rng.choice(starts)
        words = tokenizer.decode(tokens[start : start + SNIPPET_TOKENS])
        return " ".join(words.replace("\ufffd", " ").split())

    def look_up() -> str:
        return look_ups.pop() if look_ups else f'What comes just before "{snippet()}"?'

    while True:
        yield look_up()
        yield rng.choice(OPEN)
        yield f'Copy the text that follows "{snippet()}", word for word.'
        yield look_up()
        yield f'Explain the part that says "{snippet()}".'
        yield look_up()
