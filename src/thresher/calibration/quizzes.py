"""Packs the tasks' puzzles into long texts, so that many questions share one prefill."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from thresher.calibration.chat import Branch, Tree, ask, converse
from thresher.calibration.samples import Sample, Window
from thresher.calibration.tasks import BATCH, TASKS, UNMARKED, Puzzle
from thresher.calibration.texts import Chat, Tokenizer
from thresher.calibration.writing.author import Author, Split
from thresher.errors import ThresherError

SPARE_TOKENS = 48
"""A reply may be a quarter longer than the right answer, and this much more."""

PIECE_TOKENS = 16
"""In a text that has no lines to go by, facts are hidden at multiples of this."""


@dataclass(frozen=True)
class Item:
    """A puzzle as tokens. `needles` are its facts, each with its depth in the text from 0 to 1."""

    task: str
    puzzle: Puzzle
    needles: list[tuple[float, list[int]]]
    heading: list[int]  # comes before the text
    question: list[int]
    max_tokens: int

    @property
    def hidden_tokens(self) -> int:
        return len(self.heading) + sum(len(needle) for _, needle in self.needles)


@dataclass(frozen=True)
class Quiz:
    """One text of `length` tokens. `round` counts how often its tasks have been set before."""

    items: list[Item]
    filler: list[list[int]]
    length: int
    chat: Chat
    round: int

    def _text(self, size: int) -> list[int]:
        """The facts at their depths, in as much filler as makes `size` tokens."""
        room = size - len(self.chat.opening) - sum(item.hidden_tokens for item in self.items)
        if room < 0:
            raise ThresherError(
                f"{self.length} tokens are too few for the task {self.items[0].task}; raise "
                "--lengths or leave it out of --tasks"
            )
        pieces, filler = [], cycle(self.filler)
        while room:
            pieces.append(next(filler)[:room])
            room -= len(pieces[-1])
        places = len(pieces)
        for depth, needle in sorted((n for item in self.items for n in item.needles), reverse=True):
            pieces.insert(int(depth * places), needle)
        start = [self.chat.opening, *(item.heading for item in self.items)]
        return [token for piece in start + pieces for token in piece]

    @property
    def tree(self) -> Tree:
        """Each question alone after the text. The longest, with its answer, fills the length."""
        size = self.length - max(len(item.question) + item.max_tokens for item in self.items)
        return Tree(self._text(size), [Branch(size, i.question, i.max_tokens) for i in self.items])

    def sample(self, answers: Sequence[list[int]]) -> Sample:
        """All questions with their `answers` as one chat, for which some filler makes way."""
        questions = [item.question for item in self.items]
        size = sum(map(len, [*questions, *answers])) + len(answers) * len(self.chat.to_user) + 1
        room = range(self.length - size, self.length)
        turns = converse(questions, answers, self.chat, room)
        window = Window(
            self.length, room.start, [], [], [], [], replies=turns.replies, prompts=turns.prompts
        )
        return Sample(self._text(room.start) + turns.tokens + turns.tokens[-1:], [window])


def _item(task: str, puzzle: Puzzle, tokenizer: Tokenizer, author: Author) -> Item:
    form = "{}\n" if puzzle.filler else "\n\n{}\n\n"
    needles = [
        (depth, tokenizer.encode(form.format(fact)))
        for chain in puzzle.facts
        for depth, fact in zip(sorted(author.random() for _ in chain), chain, strict=True)
    ]
    heading, question = [], ask(puzzle.question, tokenizer)
    if puzzle.asked_first:
        heading = tokenizer.encode(f"Read the text below, then do this: {puzzle.question}\n\n")
        question = ask("Now do what was asked before the text.", tokenizer)
    max_tokens = len(tokenizer.encode(puzzle.answer)) * 5 // 4 + SPARE_TOKENS
    return Item(task, puzzle, needles, heading, question, max_tokens)


def _pack(items: Iterable[Item], room: int, chat: Chat) -> list[list[Item]]:
    """Items share a text if they have the same filler, and together take at most `room`."""

    def size(item: Item) -> int:
        return item.hidden_tokens + len(item.question) + item.max_tokens + len(chat.to_user)

    def suits(group: list[Item], item: Item) -> bool:
        alone = item.heading or group[0].heading
        same = item.puzzle.filler is group[0].puzzle.filler
        return same and not alone and sum(map(size, [*group, item])) <= room

    groups: list[list[Item]] = []
    for item in items:
        if (group := next((group for group in groups if suits(group, item)), None)) is None:
            groups.append(group := [])
        group.append(item)
    return groups


def _rounds(tasks: Sequence[str], questions: int) -> Iterator[list[str]]:
    """The tasks take turns until `questions` are set."""
    while True:
        chosen = []
        for task in tasks:
            if task not in UNMARKED:
                if questions <= 0:
                    break
                questions -= BATCH
            chosen.append(task)
        yield chosen
        if questions <= 0 or all(task in UNMARKED for task in tasks):
            return


def _lines(lines: Iterator[str], length: int, tokenizer: Tokenizer) -> list[list[int]]:
    pieces = []
    while length > 0:
        pieces.append(tokenizer.encode(next(lines)))
        length -= len(pieces[-1])
    return pieces


def set_quizzes(
    tasks: Sequence[str],
    questions: int,
    texts: Sequence[list[int]],
    length: int,
    tokenizer: Tokenizer,
) -> list[Quiz]:
    """At least `questions`, hidden in another of `texts` each round, or in a task's own filler."""
    quizzes, chat = [], tokenizer.chat
    for number, chosen in enumerate(_rounds(tasks, questions)):
        items = []
        # One author for all, so that no two facts of a text have the same key.
        author = Author(Split.EVALUATION, f"round {number} at {length}")
        for task in chosen:
            items += [_item(task, p, tokenizer, author) for p in TASKS[task](author, length)]
        for group in _pack(items, length // 2, chat):
            if lines := group[0].puzzle.filler:
                filler = _lines(lines, length, tokenizer)
            else:
                text = texts[number % len(texts)][len(tokenizer.prefix) :]
                filler = [text[i : i + PIECE_TOKENS] for i in range(0, len(text), PIECE_TOKENS)]
            quizzes.append(Quiz(group, filler, length, chat, number))
    return quizzes
