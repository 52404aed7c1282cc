"""Chooses the lengths to calibrate, and the samples to tune and to verify on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from thresher.calibration.chat import Decoding
from thresher.calibration.engine import Engine, Track, untracked
from thresher.calibration.prompts.prompt import Prompt
from thresher.calibration.prompts.reading import Entry, Prompts
from thresher.calibration.repeats import Seen, sample_hashes
from thresher.calibration.samples import Sample, Window, chat_room, for_counting, lay_out
from thresher.calibration.selection import MIN_LENGTH, Selection, marked, select
from thresher.calibration.texts import Chat, Split, Text, Tokenizer, builtin
from thresher.errors import ThresherError
from thresher.policy.provenance import TextHashes
from thresher.policy.rule import BLOCK_ROWS

CODES = 8
SCORED = 512

CHAT_TOKENS = 512
"""Of questions and the model's answers, at each length of each text."""

MIN_JUDGED = 16
"""A length counts only where a text has this many prefill positions of its own."""

NOTHING_DISTINCT = (
    "the prompts repeat each other, so no distinct text is left to verify on; pass prompts from "
    "other conversations or documents"
)


@dataclass(frozen=True)
class Corpus:
    lengths: list[int]
    tuning: list[Sample]
    held_out: list[Sample]
    chat: Chat
    hashes: TextHashes | None = None  # of a user's texts

    def answered(self, engine: Engine, track: Track = untracked) -> "Corpus":
        """With the dense model's answers to the samples' questions."""
        samples = self.tuning + self.held_out
        trees, decoding = [sample.tree for sample in samples], Decoding(self.chat.stops)
        answers = engine.generate(trees, decoding, None, partial(track, description="Answering"))
        samples = [s.answered(own, self.chat) for s, own in zip(samples, answers, strict=True)]
        count = len(self.tuning)
        return replace(self, tuning=samples[:count], held_out=samples[count:])


def lengths_up_to(top: int) -> list[int]:
    """`top` and the powers of two under it, down to 4096 or, for a short `top`, a quarter of it."""
    floor = max(1024, min(4096, top // 4))
    return [2**power for power in range(24) if floor <= 2**power <= top / 1.5] + [top]


def is_judged(window: Window, decode_tokens: int) -> bool:
    """Whether both phases have positions that no other text has."""
    decodes = bool(window.decode_positions) or not decode_tokens
    return decodes and len(window.prefill_positions) >= MIN_JUDGED


def _own_sides(selection: Selection, lengths: list[int], texts: int, room: int) -> list[list[Text]]:
    """Every third piece is left for `eval`."""
    pieces = selection.pieces(lengths[-1], lengths[0], 3 * texts, room)
    sides, seen = [list[Text](), list[Text]()], Seen()
    for number, side in enumerate(sides):
        for piece in pieces[number::3]:
            side.append(replace(marked(piece, seen), kind=""))
            seen.add(piece.tokens)
    return sides


def _of_prompts(
    selection: Selection,
    tokenizer: Tokenizer,
    max_len: int,
    texts: int,
    chat_tokens: int,
    samples: Callable[[list[list[Text]], list[int]], list[list[Sample]]],
    decode_tokens: int,
) -> Corpus:
    selection.check_long(2)
    longest, second = [*(len(prompt.tokens) for prompt in selection.distinct), 0, 0][:2]
    reach = max(second, longest // 2) // BLOCK_ROWS * BLOCK_ROWS
    top = min(max_len, reach)
    while top >= MIN_LENGTH:
        lengths = lengths_up_to(top)
        sides = _own_sides(selection, lengths, texts, chat_room(top, chat_tokens))
        tuning, held_out = (
            {w.length for sample in side for w in sample.windows if is_judged(w, decode_tokens)}
            for side in samples(sides, lengths)
        )
        if lengths := sorted(tuning & held_out):
            sides = [[text for text in side if len(text.tokens) >= lengths[0]] for side in sides]
            hashes = sample_hashes([text.tokens for side in sides for text in side])
            tuned, held = samples(sides, lengths)
            return Corpus(lengths, tuned, held, tokenizer.chat, hashes)
        top = top // 2 // BLOCK_ROWS * BLOCK_ROWS
    raise ThresherError(NOTHING_DISTINCT)


def build_corpus(
    tokenizer: Tokenizer,
    prompts: Selection | Sequence[Prompt] | None,
    max_len: int,
    decode_tokens: int,
    texts: int,
    shifts: int = 0,
    chat_tokens: int = CHAT_TOKENS,
) -> Corpus:
    """Up to `texts` samples on each side, whose questions wait for `Corpus.answered`.

    Of a user's prompts, only the lengths are taken at which both sides have text of their own.
    Decode's sparsity varies by several points from place to place in a text. `shifts` adds so many
    copies of each built-in text, each starting further on, only to count tiles at more places.
    """

    def samples(sides: list[list[Text]], lengths: list[int]) -> list[list[Sample]]:
        sizes = {"decode_tokens": decode_tokens, "scored": SCORED, "chat_tokens": chat_tokens}
        return [
            [
                lay_out(text, lengths, tokenizer, codes=CODES, seed=2 * number + side, **sizes)
                for number, text in enumerate(sides[side])
            ]
            for side in (0, 1)
        ]

    if isinstance(prompts, Sequence):
        entries = [Entry(prompt, f"prompt {number}") for number, prompt in enumerate(prompts, 1)]
        prompts = select(Prompts(entries, len(entries)), tokenizer, max_len, 3 * texts)
    if prompts is not None:
        return _of_prompts(prompts, tokenizer, max_len, texts, chat_tokens, samples, decode_tokens)
    lengths, skip = lengths_up_to(max_len), len(tokenizer.prefix)
    sides = [builtin(tokenizer, split, max_len, texts) for split in (Split.TUNING, Split.HELD_OUT)]
    tuning, held_out = samples(sides, lengths)
    for own, side in zip((tuning, held_out), sides, strict=True):
        for text, following in pairwise(text.tokens for text in side):
            for shift in range(1, shifts + 1):
                start = skip + shift * max_len // (shifts + 1)
                shifted = text[:skip] + text[start:] + following[skip:start]
                own.append(for_counting(shifted, lengths, decode_tokens))
    return Corpus(lengths, tuning, held_out, tokenizer.chat)
