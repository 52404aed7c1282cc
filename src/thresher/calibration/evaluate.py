"""Dense against sparse on texts that calibration did not see, and on retrieval tasks."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from thresher.calibration import tasks
from thresher.calibration.engine import Engine, Track, untracked
from thresher.calibration.measure import Outcome, recall_fields, summarise
from thresher.calibration.samples import SCORED_SPAN, lay_out
from thresher.calibration.texts import Tokenizer
from thresher.integers import cdiv
from thresher.policy.checkpoint import Policy
from thresher.policy.record import Quality


@dataclass(frozen=True)
class Evaluation:
    """One length. `tasks` holds the recall fields of `quality` for each task apart."""

    quality: Quality
    tasks: dict[str, dict[str, Any]]


def _answers(
    engine: Engine,
    policy: Policy,
    tokenizer: Tokenizer,
    texts: Sequence[list[int]],
    length: int,
    questions: int,
    track: Track,
) -> dict[str, list[tuple[bool, bool]]]:
    """By task, whether (sparse, dense) decoded the right answer to each question."""
    rng, filler = random.Random(length), [token for text in texts for token in text[1:]]
    names = list(tasks.TASKS)
    answers: dict[str, list[tuple[bool, bool]]] = {}
    quizzes = range(cdiv(questions, tasks.QUESTIONS_PER_TEXT))
    for number in track(quizzes, f"Retrieval at {length}"):
        name = names[number % len(names)]
        task = tasks.TASKS[name]
        prompts, facts = tasks.quiz(task, filler, length, tokenizer, rng)
        sides = [engine.generate(prompts, task.answer_tokens, side) for side in (policy, None)]
        for fact, *replies in zip(facts, *sides, strict=True):
            sparse, dense = (fact.answered_by(tokenizer.decode(reply)) for reply in replies)
            answers.setdefault(name, []).append((sparse, dense))
    return answers


def evaluate(
    engine: Engine,
    policy: Policy,
    tokenizer: Tokenizer,
    texts: Sequence[list[int]],
    length: int,
    *,
    decode_tokens: int,
    questions: int,
    track: Track = untracked,
) -> Evaluation:
    """`texts` have `length` tokens each. They are also what the tasks' facts are hidden in."""
    outcomes: list[Outcome] = []
    for text in track(texts, f"KL at {length}"):
        sample = lay_out(
            text,
            [length],
            tokenizer,
            decode_tokens=decode_tokens,
            scored=SCORED_SPAN,
            questions=0,
            seed=0,
        )
        engine.run(sample)
        outcomes.append((sample, engine.run(sample, policy)))
        engine.forget()
    (quality,) = summarise(outcomes)
    answers = _answers(engine, policy, tokenizer, texts, length, questions, track)
    pooled = [answer for of_task in answers.values() for answer in of_task]
    by_task = {task: recall_fields(of_task) for task, of_task in answers.items()}
    return Evaluation(replace(quality, **recall_fields(pooled)), by_task)
