"""Dense against sparse on texts that calibration did not see, and on the model's answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from thresher.calibration import tasks as all_tasks
from thresher.calibration.chat import Branch, Decoding, Tree, ask, converse
from thresher.calibration.corpus import is_judged
from thresher.calibration.engine import Engine, Track, untracked
from thresher.calibration.measure import (
    Outcome,
    figures_of,
    mean,
    recall_fields,
    standard_error,
    summarise,
    with_answers,
)
from thresher.calibration.quizzes import Quiz, set_quizzes
from thresher.calibration.samples import SCORED_SPAN, Sample, Window, as_message, lay_out
from thresher.calibration.selection import Selection
from thresher.calibration.texts import Text, Tokenizer
from thresher.policy.checkpoint import Policy
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.record import Quality
from thresher.policy.rule import Phase

NOTHING_SKIPPED = ScaleFactors(dict.fromkeys(Phase, Fit(1e-30)))
"""Dense attention on our kernels. It differs from the engine's own by rounding alone."""

FLOOR_TEXTS = 2
"""Dense against dense is measured on this many texts, and on the tasks' first round."""

HIGH_FLOOR = 0.003
"""A floor of more KL, as an FP8 cache has, counts in a budget, so all texts get one."""

GENERATED_TOKENS = 2048
JUDGED_SHARE = 8
"""A long generation is judged on its first and its last eighth."""

WRITE_ON = (
    "Write a long and detailed report on the text above. Go through it part by part, and quote "
    "from each part."
)

Marks = list[tuple[bool, bool]]
"""Whether (sparse, dense) got each question of one prompt right."""


@dataclass(frozen=True)
class Evaluation:
    """One length. The keys of the dictionaries are those of `thresher eval --json`."""

    quality: Quality
    tasks: dict[str, dict[str, Any]]
    errors: dict[str, float]  # standard errors, by the name of the figure
    by_kind: dict[str, Quality]  # of running text
    generation: dict[str, Any] | None
    floor: "Evaluation | None" = None

    def over(self, budget: float | None) -> list[str]:
        """The figures that pass a budget of KL, by their paths in `to_json`."""
        figures = {"kl": self.quality.kl}
        figures |= {f"kinds.{kind}": kl for kind, kl in (self.quality.kinds or {}).items()}
        figures |= {"generation.last_kl": self.generation["last_kl"]} if self.generation else {}
        return [name for name, kl in figures.items() if budget is not None and kl > budget]

    def to_json(self) -> dict[str, Any]:
        return self.quality.to_json() | {
            "recall_difference": self.quality.recall - self.quality.dense_recall,
            "errors": self.errors,
            "tasks": self.tasks,
            "by_kind": {kind: row.to_json() for kind, row in self.by_kind.items()},
            "generation": self.generation,
            "floor": self.floor and self.floor.to_json(),
        }


def difference_error(prompts: Sequence[Marks]) -> float:
    """Of the paired difference in score. Questions that share a prompt may fail together."""
    groups = [[sparse - dense for sparse, dense in marks] for marks in prompts]
    apart = [[difference] for group in groups for difference in group]
    return max(standard_error(groups), standard_error(apart))


@dataclass
class _Side:
    """What one policy showed beside dense."""

    policy: Policy
    outcomes: list[Outcome] = field(default_factory=list)
    marks: dict[str, list[Marks]] = field(default_factory=lambda: defaultdict(list))
    replies: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    generated: list[list[list[float]]] = field(default_factory=list)  # [texts][first, last]

    def _task(self, task: str) -> dict[str, Any]:
        marks, replies = self.marks[task], self.replies[task]
        fields = recall_fields([pair for prompt in marks for pair in prompt])
        kls = [kl for reply in replies for kl in reply]
        errors = {
            "recall_difference": difference_error(marks),
            "answer_kl": standard_error(replies),
        }
        return fields | {
            "recall_difference": fields["recall"] - fields["dense_recall"],
            "answer_kl": mean(kls),
            "answer_tokens": len(kls),
            "errors": errors,
        }

    def _generation(self, tokens: int) -> dict[str, Any] | None:
        if not self.generated:
            return None
        ends = dict(zip(("first_kl", "last_kl"), zip(*self.generated, strict=True), strict=True))
        return {
            "texts": len(self.generated),
            "tokens": tokens,
            "judged_tokens": tokens // JUDGED_SHARE,
            **{name: mean([mean(text) for text in texts]) for name, texts in ends.items()},
            "errors": {name: standard_error(texts) for name, texts in ends.items()},
        }

    def result(self, tasks: Sequence[str], generated_tokens: int) -> Evaluation:
        (quality,) = summarise(self.outcomes)
        marks = [prompt for of_task in self.marks.values() for prompt in of_task]
        replies = [reply for of_task in self.replies.values() for reply in of_task]
        quality = replace(quality, **recall_fields([pair for prompt in marks for pair in prompt]))
        errors = (quality.errors or {}) | {
            "answer_kl": standard_error(replies),
            "recall_difference": difference_error(marks),
        }
        by_kind = {
            kind: summarise(outcome for outcome in self.outcomes if outcome[0].kind == kind)[0]
            for kind in quality.kinds or ()
        }
        return Evaluation(
            with_answers(quality, replies),
            {task: self._task(task) for task in tasks if task in self.replies},
            errors,
            by_kind,
            self._generation(generated_tokens),
        )


def _compare(engine: Engine, sample: Sample, sides: Sequence[_Side]) -> list[Outcome]:
    engine.run(sample)
    outcomes = [(sample, engine.run(sample, side.policy)) for side in sides]
    engine.forget()
    return outcomes


def _reply_kls(outcome: Outcome) -> list[list[float]]:
    kl = figures_of(*outcome)["kl"]
    return [kl[reply].tolist() for reply in outcome[0].windows[0].replies]


def _quiz(
    engine: Engine, quizzes: list[Quiz], sides: list[_Side], tokenizer: Tokenizer, track: Track
) -> None:
    """Each side answers by itself for its marks. KL is taken along the dense side's answers."""
    trees, decoding = [quiz.tree for quiz in quizzes], Decoding(tokenizer.chat.stops)
    length, first_round = quizzes[0].length, sum(quiz.round == 0 for quiz in quizzes)

    def answers(policy: Policy | None, count: int, name: str) -> list[list[list[int]]]:
        progress = partial(track, description=f"{name} answers at {length}")
        return engine.generate(trees[:count], decoding, policy, progress)

    dense = answers(None, len(trees), "Dense")
    for side, count, name in zip(
        sides, (len(trees), first_round), ("Sparse", "Floor"), strict=False
    ):
        for quiz, *both in zip(quizzes, answers(side.policy, count, name), dense, strict=False):
            for item, *pair in zip(quiz.items, *both, strict=True):
                own, other = map(tokenizer.decode, pair)
                side.marks[item.task].append([(ok(own), ok(other)) for ok in item.puzzle.checks])
    for quiz, replies in track(list(zip(quizzes, dense, strict=True)), f"Their KL at {length}"):
        outcomes = _compare(engine, quiz.sample(replies), sides[:1] if quiz.round else sides)
        for side, outcome in zip(sides, outcomes, strict=False):
            for item, kls in zip(quiz.items, _reply_kls(outcome), strict=True):
                side.replies[item.task].append(kls)


def _write_on(
    engine: Engine,
    texts: Sequence[Text],
    tokens: int,
    sides: list[_Side],
    tokenizer: Tokenizer,
    track: Track,
) -> None:
    """The dense model writes `tokens` after each text, and the sides decode along them."""
    chat, length, question = tokenizer.chat, len(texts[0].tokens), ask(WRITE_ON, tokenizer)
    room = range(length - len(question) - tokens - len(chat.to_user), length)
    trunks = [as_message(text, tokenizer, room.start).tokens[: room.start] for text in texts]
    trees = [Tree(trunk, [Branch(room.start, question, tokens)]) for trunk in trunks]
    progress = partial(track, description=f"Writing at {length}")
    written = engine.generate(trees, Decoding(chat.stops, endless=True), None, progress)
    for number in track(range(len(trees)), f"Its KL at {length}"):
        turns, judged = converse([question], written[number], chat, room), tokens // JUDGED_SHARE
        ends = [turns.replies[0][:judged], turns.replies[0][-judged:]]
        window = Window(length, room.start, [], [], [], [], replies=ends, prompts=turns.prompts)
        sample = Sample(trunks[number] + turns.tokens, [window])
        outcomes = _compare(engine, sample, sides if number < FLOOR_TEXTS else sides[:1])
        for side, outcome in zip(sides, outcomes, strict=False):
            side.generated.append(_reply_kls(outcome))


def evaluate(
    engine: Engine,
    policy: Policy,
    tokenizer: Tokenizer,
    texts: Sequence[list[int] | Text],
    length: int,
    *,
    decode_tokens: int,
    questions: int,
    tasks: Sequence[str] = tuple(all_tasks.TASKS),
    floor: bool = False,
    generated_tokens: int = GENERATED_TOKENS,
    track: Track = untracked,
) -> Evaluation:
    """`texts` have `length` tokens each. They are also what the tasks' facts are hidden in.

    A long generation is left out at lengths under twice `generated_tokens`.
    """
    own = [text if isinstance(text, Text) else Text(text) for text in texts]
    sides = [_Side(policy), _Side(NOTHING_SKIPPED)] if floor else [_Side(policy)]
    quizzed = [task for task in tasks if task != all_tasks.LONG_GENERATION]
    quizzes = set_quizzes(quizzed, questions, [text.tokens for text in own], length, tokenizer)
    compared = sides
    for number, text in enumerate(track(own, f"KL at {length}")):
        sample = lay_out(text, [length], tokenizer, decode_tokens=decode_tokens, scored=SCORED_SPAN)
        if floor and number == FLOOR_TEXTS and summarise(sides[1].outcomes)[0].kl <= HIGH_FLOOR:
            compared = sides[:1]
        outcomes = _compare(engine, sample, compared)
        for side, outcome in zip(sides, outcomes, strict=False):
            side.outcomes.append(outcome)
    if quizzes:
        _quiz(engine, quizzes, sides, tokenizer, track)
    if all_tasks.LONG_GENERATION in tasks and length >= 2 * generated_tokens:
        _write_on(engine, own, generated_tokens, sides, tokenizer, track)
    result, *rest = (side.result(tasks, generated_tokens) for side in sides)
    return replace(result, floor=rest[0]) if rest else result


def own_texts(
    selection: Selection, length: int, count: int, tokenizer: Tokenizer, decode_tokens: int
) -> list[Text]:
    """Up to `count` pieces of a user's prompts that end in text which nothing has seen."""

    def can_be_judged(text: Text) -> bool:
        sample = lay_out(text, [length], tokenizer, decode_tokens=decode_tokens, scored=SCORED_SPAN)
        return is_judged(sample.windows[0], decode_tokens)

    return list(filter(can_be_judged, selection.pieces(length, length, 2 * count)))[:count]
