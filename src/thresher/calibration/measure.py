"""Runs samples with skipping on and sums up what that cost, by length."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thresher.calibration.samples import Sample
from thresher.errors import ThresherError
from thresher.policy.curve import Floats
from thresher.policy.record import Quality
from thresher.policy.rule import Phase

Outcome = tuple[Sample, list[dict[str, Any]]]
"""A sample and what `Engine.run` returned for it under a policy."""


def mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if len(values) else 0.0


def standard_error(groups: Sequence[Sequence[float]]) -> float:
    """Of the mean of all values, where those of one group may err together. 0 for one group."""
    sums, sizes = np.array(
        [(sum(group), len(group)) for group in groups if len(group)] or [(0, 1)]
    ).T
    deviations = sums - sizes * sums.sum() / sizes.sum()
    return math.sqrt((deviations**2).sum() * len(sums) / max(len(sums) - 1, 1)) / float(sizes.sum())


def figures_of(sample: Sample, reports: list[dict[str, Any]]) -> dict[str, Floats]:
    """What was compared, by position in `sample`."""
    report = next(report for report in reports if "kl" in report)
    figures = {name: np.zeros(len(sample.tokens)) for name in report if name not in ("tiles", "ms")}
    positions = sample.positions
    for name, values in figures.items():
        values[positions] = report[name]
    if not np.isfinite(figures["kl"] + figures["nll"]).all():
        raise ThresherError("the model's logits hold NaN or inf; try --dtype bfloat16")
    return figures


def recall_fields(answers: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """Quality's recall fields, from whether (sparse, dense) answered each question."""
    return {
        "questions": len(answers),
        "recall": mean([sparse for sparse, _ in answers]),
        "dense_recall": mean([dense for _, dense in answers]),
        "recall_lost": sum(dense and not sparse for sparse, dense in answers),
        "recall_gained": sum(sparse and not dense for sparse, dense in answers),
    }


def summarise(outcomes: Iterable[Outcome]) -> tuple[Quality, ...]:
    """Prefill sparsity is that of the whole prompt; decode's that of steps near its end."""
    by_length: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for sample, reports in outcomes:
        tiles = np.sum([report["tiles"] for report in reports], 0)  # [windows, phases, 2]
        tiles[:, 0] = tiles[:, 0].cumsum(0)
        for window, counts in zip(sample.windows, tiles, strict=True):
            by_length[window.length]["tiles"].append(counts)
        if not sample.positions:
            continue
        figures = figures_of(sample, reports)
        for window in sample.windows:
            lists = by_length[window.length]
            for phase in Phase:
                if positions := getattr(window, f"{phase}_positions"):
                    lists[phase].append(mean(figures["kl"][positions].tolist()))
            running = window.prefill_positions + window.decode_positions
            for name in ("nll", "dense_nll", "agree"):
                lists[name].extend(figures[name][running])
            if sample.kind and running:
                lists["kinds"].append((sample.kind, mean(figures["kl"][running].tolist())))
            if replied := [position for reply in window.replies for position in reply]:
                lists["replies"].append(figures["kl"][replied].tolist())
            # Greedy decoding gives an answer exactly when every token of it is the top one.
            for answer in window.answers:
                lists["answers"].append(
                    [bool(figures[n][answer].all()) for n in ("hit", "dense_hit")]
                )
    return tuple(_quality(length, lists) for length, lists in sorted(by_length.items()))


def _quality(length: int, lists: dict[str, list[Any]]) -> Quality:
    seen, skipped = np.sum(lists["tiles"], 0).T
    prefill_sparsity, decode_sparsity = (skipped / np.maximum(seen, 1)).tolist()
    prefill, decode = lists["prefill"], lists["decode"]
    kinds = {
        kind: mean([kl for k, kl in lists["kinds"] if k == kind]) for kind, _ in lists["kinds"]
    }
    errors = {f"{phase}_kl": standard_error([[kl] for kl in lists[phase]]) for phase in Phase}
    row = Quality(
        length=length,
        texts=len(prefill),
        prefill_sparsity=prefill_sparsity,
        decode_sparsity=decode_sparsity,
        kl=max(mean(prefill), mean(decode)),
        kl_bound=max(mean(lists[phase]) + errors[f"{phase}_kl"] for phase in Phase),
        prefill_kl=mean(prefill),
        decode_kl=mean(decode),
        top1_agreement=mean(lists["agree"]),
        perplexity=math.exp(mean(lists["nll"])),
        dense_perplexity=math.exp(mean(lists["dense_nll"])),
        **recall_fields(lists["answers"]),
        kinds=kinds or None,
        errors=errors,
    )
    return with_answers(row, lists["replies"])


def with_answers(row: Quality, by_text: Sequence[Sequence[float]]) -> Quality:
    """Adds the KL at each token of the model's own answers, which the budget covers too."""
    if not (tokens := [kl for text in by_text for kl in text]):
        return row
    kl, error = mean(tokens), standard_error(by_text)
    return replace(
        row,
        answer_kl=kl,
        answer_tokens=len(tokens),
        kl=max(row.kl, kl),
        kl_bound=max(row.kl_bound, kl + error),
        errors=(row.errors or {}) | {"answer_kl": error},
    )
