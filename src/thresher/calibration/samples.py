"""A text laid out so that one pass over it measures several lengths and both phases.

Thresholds follow the number of keys a query sees, so each prefix of a text behaves as a prompt
of its own. Before each length, a stretch of the text is run as decode steps, and then the model
is asked about the text so far.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from thresher.calibration.chat import Branch, Tree, ask, converse
from thresher.calibration.questions import questions_about
from thresher.calibration.tasks import KEYS, code
from thresher.calibration.texts import Chat, Text, Tokenizer
from thresher.errors import ThresherError
from thresher.policy.calibration import MEASURED_FROM

SCORED_SPAN = 2048
"""Prefill is judged within this many tokens of a prompt's end."""

COUNTED_FROM = 0.8
"""Decode's sparsity is counted from this share of a prompt on."""

ANSWER_TOKENS = 48
"""An answer to one of a window's `questions` is cut off after this many."""

MIN_CHAT_LENGTH = 1024
"""In a shorter window, a chat would leave prefill too little to skip."""


@dataclass(frozen=True)
class Window:
    """Tokens from the previous window's `length` are prefill, and from `decode_start` decode.

    A position is listed if its prediction of the next token is judged. Decode's sparsity is
    counted on steps spread over the text instead, since neighbours skip much the same.

    `answers` are the positions of hidden codes' digits, and `replies` those of the model's own
    answers to `questions`, which are asked from `chat_start` on. `prompts` are the [start, end)
    after `decode_start` that are prefill all the same.
    """

    length: int
    decode_start: int
    prefill_positions: list[int]
    decode_positions: list[int]
    answers: list[list[int]]
    counted_positions: list[int]
    chat_start: int = 0
    questions: list[list[int]] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    prompts: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    windows: list[Window]
    kind: str = ""
    # What `questions` are answered from: the text without the codes, which would draw answers.
    plain: list[int] = field(default_factory=list)

    @property
    def positions(self) -> list[int]:
        """Every position whose logits are needed, in order."""
        parts = (
            part
            for w in self.windows
            for part in (w.prefill_positions, w.decode_positions, *w.answers, *w.replies)
        )
        return sorted({position for part in parts for position in part})

    @property
    def tree(self) -> Tree:
        """The questions of all windows, for an engine to answer."""
        asked = [
            Branch(w.chat_start, tokens, min(ANSWER_TOKENS, w.length - w.chat_start - len(tokens)))
            for w in self.windows
            for tokens in w.questions
        ]
        return Tree(self.plain, asked)

    def answered(self, answers: Sequence[list[int]], chat: Chat) -> Self:
        """With the questions of `tree` and their `answers` written over the windows' ends."""
        tokens, windows, left = list(self.tokens), [], iter(answers)
        for window in self.windows:
            if window.questions:
                room = range(window.chat_start, window.length)
                turns = converse(
                    window.questions, [next(left) for _ in window.questions], chat, room
                )
                tokens[room.start : room.start + len(turns.tokens)] = turns.tokens
                window = replace(window, questions=[], replies=turns.replies, prompts=turns.prompts)
            windows.append(window)
        return replace(self, tokens=tokens, windows=windows, plain=[])

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["tokens"], [Window(**own) for own in fields["windows"]], fields["kind"])


def _spread(start: int, end: int, most: int) -> list[int]:
    return np.linspace(start, end - 1, min(most, max(end - start, 0))).astype(int).tolist()


def _counted(end: int, decode_tokens: int) -> list[int]:
    return _spread(int(end * COUNTED_FROM), end, min(decode_tokens, end // 16))


def for_counting(text: list[int], lengths: Sequence[int], decode_tokens: int) -> Sample:
    """Only tiles are counted on it, so it needs no dense pass."""
    return Sample(text, [Window(n, n, [], [], [], _counted(n - 1, decode_tokens)) for n in lengths])


def chat_room(length: int, chat_tokens: int) -> int:
    """How many of a window's last tokens are kept for a chat. The last is only ever a target."""
    return max(min(chat_tokens, length // 8), 1) if length >= MIN_CHAT_LENGTH else 1


def as_message(text: Text, tokenizer: Tokenizer, shortest: int) -> Text:
    """`text` as the start of a user's message, unless it is a chat already."""
    if text.is_chat:
        return text
    opening, prefix = tokenizer.chat.opening, tokenizer.prefix
    if len(opening) > shortest // 3:
        raise ThresherError(
            f"the chat template alone takes {len(opening)} tokens, too many for a length of "
            f"{shortest}; use longer prompts and a higher --max-model-len"
        )
    dropped = len(prefix) if text.tokens[: len(prefix)] == prefix else 0
    shift = len(opening) - dropped
    moved = {range(r.start + shift, r.stop + shift): q for r, q in text.questions.items()}
    # A shortened prompt keeps its end where it is, and loses the start that it shares.
    if text.end:
        return replace(text, tokens=opening + text.tokens[len(opening) :], is_chat=True)
    fresh = None if text.fresh is None else np.pad(text.fresh[dropped:], (len(opening), 0))
    return Text(opening + text.tokens[dropped:], text.kind, True, moved, fresh)


class _Page:
    """A text that is being overwritten in places."""

    def __init__(self, text: Text, length: int, tokenizer: Tokenizer, seed: int) -> None:
        self.text, self.tokenizer, self.rng = text, tokenizer, random.Random(seed)
        self.tokens, self.intact = text.tokens[:length], np.ones(length, bool)
        self.intact[: 16 + text.is_chat * len(tokenizer.chat.opening)] = False
        self.plain = list(self.tokens)
        self.keys = self.rng.sample(KEYS, len(KEYS))

    def write(self, start: int, tokens: list[int]) -> None:
        self.tokens[start : start + len(tokens)] = tokens
        self.intact[start : start + len(tokens)] = False

    def hide(self, key: str, value: str, end: int) -> slice | None:
        """Returns its place before `end`, if there was one."""
        needle = self.tokenizer.encode(f"\n\nThe secret code for {key} is {value}.\n\n")
        free = np.convolve(self.intact[:end], np.ones(len(needle)), "valid") == len(needle)
        if not free.any():
            return None
        self.write(start := self.rng.choice(np.flatnonzero(free).tolist()), needle)
        return slice(start, start + len(needle))

    def recall(self, count: int, room: range) -> tuple[list[int], list[list[int]]]:
        """Hides up to `count` codes and repeats them at the end of `room`, the first one last.

        Returns where each repetition starts, and the positions that predict its code.
        """
        starts, answers, codes, end = [], [], [], room.stop
        for key in self.keys[:count]:
            answer = self.tokenizer.encode(f" {(value := code(self.rng))}")
            whole = self.tokenizer.encode(f"\nThe secret code for {key} is") + answer
            if end - len(whole) < room.start:
                break
            answers.append(list(range(end - len(answer) - 1, end - 1)))
            starts.append(end := end - len(whole))
            codes.append((key, value))
            self.write(end, whole)
        del self.keys[:count]
        return starts, [a for a, c in zip(answers, codes, strict=True) if self.hide(*c, end)]

    def questions(self, room: int, end: int) -> list[list[int]]:
        """About the tokens before `end`; enough to fill `room` if the answers are short."""
        keys = []
        if self.keys and (place := self.hide(key := self.keys.pop(), code(self.rng), end)):
            keys, self.plain[place] = [key], self.tokens[place]
        about = self.tokens, self.intact[:end], self.text.questions, keys, self.tokenizer, self.rng
        asked: list[list[int]] = []
        for question in islice(questions_about(*about), 2 + room // ANSWER_TOKENS):
            tokens = ask(question, self.tokenizer)
            if len(tokens) + len(self.tokenizer.chat.to_user) < room:
                asked.append(tokens)
                room -= len(tokens) + len(self.tokenizer.chat.to_user) + ANSWER_TOKENS // 2
        return asked


def lay_out(
    text: Text,
    lengths: Sequence[int],
    tokenizer: Tokenizer,
    *,
    decode_tokens: int,
    scored: int,
    codes: int = 0,
    chat_tokens: int = 0,
    seed: int = 0,
) -> Sample:
    """Windows for the `lengths` that `text` reaches; each at least 1.5 times the one before.

    Per window up to `scored` prefill positions are judged, and up to `codes` are hidden in the
    text and repeated: half at the end of prefill, half at the start of decode. Its last tokens, up
    to `chat_tokens`, wait for `Sample.answered`. Only the text's fresh positions are judged.
    """
    lengths = [length for length in lengths if length <= len(text.tokens)]
    text = (
        as_message(text, tokenizer, lengths[0]) if chat_room(lengths[-1], chat_tokens) > 1 else text
    )
    page, windows = _Page(text, lengths[-1], tokenizer, seed), list[Window]()
    fresh = np.ones(lengths[-1], bool) if text.fresh is None else text.fresh
    for previous, length in pairwise([0, *lengths]):
        chat_start = length - chat_room(length, chat_tokens)
        steps, count = min(decode_tokens, length // 8), min(codes, length // 256)
        own = fresh[max(previous, length // 2, chat_start - SCORED_SPAN) : chat_start]
        if not own.all():  # little text of its own is shared by the phases, and not overwritten
            steps, count = min(steps, int(own.sum()) // 2), min(count, int(own.sum()) // 256)
        text_start = chat_start - steps
        page.intact[text_start:length] = False
        starts, answers = page.recall(count, range(previous + length // 32, text_start))
        bounds = [text_start, *starts]
        end = bounds[-1]
        first = max(int(end * MEASURED_FROM), end - SCORED_SPAN, previous)
        prefill = first + np.flatnonzero(fresh[first : end - 1])
        chats = length - chat_start > 1 and own.any()
        questions = page.questions(length - chat_start, end) if chats else []
        is_request = chats and text.awaits_answer and text.end == chat_start
        windows.append(
            Window(
                length,
                bounds[len(starts) // 2] if decode_tokens else length,
                prefill[_spread(0, len(prefill), scored)].tolist(),
                [position for position in range(text_start, chat_start) if fresh[position]],
                answers,
                _counted(end, decode_tokens),
                chat_start,
                [[], *questions] if is_request else questions,
                prompts=[[chat_start, length]],
            )
        )
    asks = any(window.questions for window in windows)
    return Sample(page.tokens, windows, text.kind, page.plain if asks else [])
