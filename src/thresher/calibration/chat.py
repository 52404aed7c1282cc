"""Questions that branch off one long text, and their answers laid end to end as one chat.

An engine answers all the branches of a text in one batch, after one prefill. Put back into the
text as turns of a chat, those answers are then judged in a single pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from thresher.calibration.texts import Chat, Tokenizer


@dataclass(frozen=True)
class Branch:
    """The prompt `trunk[:at] + tokens`, and the most tokens that its answer may have."""

    at: int
    tokens: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Tree:
    trunk: list[int]
    branches: list[Branch]


@dataclass(frozen=True)
class Decoding:
    """Greedy up to one of `stops`, which the answer leaves out.

    An `endless` answer never takes a stop, and is sampled, since a greedy one would soon loop.
    """

    stops: Sequence[int] = ()
    endless: bool = False

    @property
    def temperature(self) -> float:
        return 0.8 if self.endless else 0.0


@dataclass(frozen=True)
class Turns:
    """`replies` has, for each answer, the positions that predict its tokens and what ends it.

    `prompts` are the [start, end) of all else, which a server would run as prefill.
    """

    tokens: list[int]
    replies: list[list[int]]
    prompts: list[list[int]]


def ask(question: str, tokenizer: Tokenizer) -> list[int]:
    """Ends a user's message with `question`, and opens the answer."""
    return tokenizer.encode(f"\n\nQuestion: {question}") + tokenizer.chat.to_answer


def converse(
    questions: Sequence[list[int]], answers: Sequence[list[int]], chat: Chat, room: range
) -> Turns:
    """As many turns as fit the positions in `room`, the last cut short if need be.

    They end where the user's next message begins, and the rest of `room` counts as that message.
    """
    tokens: list[int] = []
    replies, prompts, prompt_start = [], [], room.start
    for question, answer in zip(questions, answers, strict=True):
        left = len(room) - len(tokens) - len(question) - len(chat.to_user)
        if left <= 0:
            break
        start = room.start + len(tokens) + len(question)
        tokens += question + answer[:left] + chat.to_user
        prompts.append([prompt_start, start])
        prompt_start = start + len(answer[:left])
        replies.append(list(range(start - 1, prompt_start)))
    return Turns(tokens, replies, [*prompts, [prompt_start, room.stop]])
