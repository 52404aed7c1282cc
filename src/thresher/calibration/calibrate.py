"""Collect, allocate, tune on one set of texts, then verify on another and tighten."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thresher.calibration import allocate
from thresher.calibration.corpus import Corpus
from thresher.calibration.engine import KEPT_LOGITS, Engine, Extras, Track, untracked
from thresher.calibration.measure import summarise
from thresher.calibration.samples import Sample
from thresher.calibration.search import CurveSearch, FitSearch
from thresher.errors import ThresherError
from thresher.policy.calibration import mean_aim
from thresher.policy.checkpoint import Policy
from thresher.policy.record import Quality, Record
from thresher.policy.rule import SCREENED, Phase, Rule

MAX_RECALL_LOSS = 0.03
MAX_TIGHTENINGS = 7
TIMED_TEXTS = 2
SPARSITY_TOLERANCE = 0.02
OUT_OF_REACH = 0.05
"""A shortfall of more than this is no mere difference between texts."""

REFERENCE_BYTES = 2 << 30
"""Host memory for dense's predictions on the tuning or the held-out texts, at 8 bytes a logit."""

TIGHTENED = 0.9
"""The share of the budget at which a length aims again, once it has failed on held-out text."""

SWEEP, SWEPT_TEXTS = (1 / 4, 3, 9), 6
"""Multiples of the tuned KL that show what other budgets give, and the most texts they take."""


def recall_holds(row: Quality) -> bool:
    """The net loss may pass its limit by one standard error of the answers that changed."""
    noise = math.sqrt(row.recall_lost + row.recall_gained)
    return row.recall_lost - row.recall_gained <= MAX_RECALL_LOSS * row.questions + noise


def _tightening(
    quality: Sequence[Quality], max_kl: float, attempt: int, aim: float = TIGHTENED
) -> list[float]:
    """The factor by which each length's KL must fall; 1 where the budget and recall hold."""
    factors = [
        min(
            aim * max_kl / kl if (kl := max(row.kl_bound, row.worst_kind_kl)) > max_kl else 1,
            1 if recall_holds(row) else 0.6,
        )
        for row in quality
    ]
    if attempt:  # what is left may stem from the shorter lengths that a prompt passes through
        factors = [min(factors[index:]) ** (1 + attempt / 2) for index in range(len(factors))]
    return factors


def _room(row: Quality, max_kl: float) -> float:
    """The factor by which a length's KL may grow while tuning."""
    return max_kl * mean_aim(row) / max(row.kl, 1e-12)


def _kept_logits(corpus: Corpus) -> int:
    positions = max(
        sum(len(s.positions) for s in side) for side in (corpus.tuning, corpus.held_out)
    )
    return min(KEPT_LOGITS, REFERENCE_BYTES // (8 * positions))


def _misses(quality: Sequence[Quality], target: float, phases: Sequence[Phase]) -> list[str]:
    notes = []
    for phase in phases:
        seen = {row.length: getattr(row, f"{phase}_sparsity") for row in quality}
        missed = [
            f"{s:.0%} at {n} tokens"
            for n, s in seen.items()
            if abs(s - target) > SPARSITY_TOLERANCE
        ]
        if missed:
            far = min(seen.values()) < target - OUT_OF_REACH
            verdict = "Target out of reach" if far else "Target missed"
            notes.append(f"{verdict}: {phase} skips {', '.join(missed)} on held-out text.")
    return notes


def _fastest(
    engine: Engine, searches: Sequence[CurveSearch], samples: Sequence[Sample], track: Track
) -> CurveSearch:
    """Of the first search as it stands, and the others at its error."""
    for other in searches[1:]:
        other.follow(searches[0].policy)
    ms = dict.fromkeys(searches, 0.0)
    for sample in track(samples, "Timing each query stride"):
        for search in searches:
            ms[search] += sum(
                r["ms"] for r in engine.run(sample, search.policy, Extras(timed=True))
            )
    return min(searches, key=ms.__getitem__)


def calibrate(
    engine: Engine,
    corpus: Corpus,
    record: Record,
    *,
    rule: Rule = SCREENED,
    fit_logspace: bool = False,
    strides: Sequence[int] = (),
    rounds: int = 3,
    tightened: float = TIGHTENED,
    sweep: Sequence[float] = (),
    track: Track = untracked,
) -> Policy:
    """Meets `record.goal` with up to `rounds` of tuning, and returns the verified policy.

    Given query `strides`, under a KL budget it takes the fastest of them, and else the first.
    Each multiple of the tuned KL in `sweep` is measured as one more trial.
    """
    strides = strides or ([rule.query_stride] if rule.strides else [])
    kept = _kept_logits(corpus)
    for sample in track([s for s in corpus.tuning if s.positions], "Measuring heads"):
        engine.run(sample, extras=Extras(rule.name, strides, kept_logits=kept))
    ranks, rule = engine.collected(), rule.with_settings(decode_screen=engine.decode_screen)
    variants = [rule.with_settings(stride) for stride in strides] or [rule]
    by_rule = {own: allocate.gather(ranks, record.shape, own.query_stride) for own in variants}
    tables = by_rule[variants[0]]
    rivals = [] if rule.from_modelopt else [CurveSearch(record, by_rule[r], r) for r in variants]
    search = rivals[0] if rivals else FitSearch(record, tables, fit_logspace)

    def measure(samples: Sequence[Sample], description: str) -> tuple[Quality, ...]:
        runs = ((s, engine.run(s, search.policy)) for s in track(samples, description))
        quality = summarise(runs)
        search.note(quality)
        return quality

    max_kl, target = record.goal.max_kl, record.goal.target_sparse_ratio or 0.0
    trials: list[Quality] = []
    if max_kl is None:
        search.aim_sparsity(target)
    for number in range(1, rounds + 1):
        quality = measure(corpus.tuning, f"Tuning, round {number}")
        trials += quality
        if max_kl is None:
            search.aim_sparsity(target, quality)
            break
        factors = np.clip([_room(row, max_kl) for row in quality], 0.02, 8)
        search.scale_kl(factors.tolist())
        if number == 1 and len(rivals) > 1:
            search = _fastest(engine, rivals, corpus.tuning[:TIMED_TEXTS], track)
        elif np.abs(np.log(factors)).max() < 0.15:
            break
    judged = [sample for sample in corpus.tuning if sample.positions]
    swept = sorted(judged, key=lambda sample: -len(sample.windows))[:SWEPT_TEXTS]
    for multiple in sweep:
        with search.excursion():
            search.scale_kl([multiple] * len(corpus.lengths))
            trials += measure(swept, f"At {multiple:g} times the KL")

    engine.forget()
    for sample in track([s for s in corpus.held_out if s.positions], "Held-out text, dense"):
        engine.run(sample, extras=Extras(kept_logits=kept))
    quality = measure(corpus.held_out, "Verifying")
    if max_kl is None:
        phases = [phase for phase in Phase if (corpus.lengths[-1], phase) in tables]
        notes = _misses(quality, target, phases)
    else:
        for attempt in range(MAX_TIGHTENINGS):
            if min(tightening := _tightening(quality, max_kl, attempt, tightened)) == 1:
                break
            search.scale_kl(tightening)
            quality = measure(corpus.held_out, "Tightened, verifying")
        skips = any(map(search.policy.min_length, Phase))
        if not skips or min(_tightening(quality, max_kl, 0)) < 1:
            raise ThresherError(
                f"{record.goal} is out of reach: no skipping held it on held-out text; raise "
                "--max-kl or calibrate on longer prompts"
            )
        notes = []
    engine.forget()
    record = replace(record, quality=quality, trials=tuple(trials), notes=tuple(notes))
    return replace(search.policy, record=record)
