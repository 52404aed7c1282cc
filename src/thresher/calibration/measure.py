"""Runs samples with skipping on and sums up what that cost, by length."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from thresher.calibration.samples import Sample
from thresher.errors import ThresherError
from thresher.policy.record import Quality

Outcome = tuple[Sample, list[dict[str, Any]]]
"""A sample and what `Engine.run` returned for it under a policy."""


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if len(values) else 0.0


def _bound(means: Sequence[float]) -> float:
    spread = np.std(means, ddof=1) / math.sqrt(len(means)) if len(means) > 1 else 0.0
    return _mean(means) + float(spread)


def recall_fields(answers: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """Quality's recall fields, from whether (sparse, dense) answered each question."""
    return {
        "questions": len(answers),
        "recall": _mean([sparse for sparse, _ in answers]),
        "dense_recall": _mean([dense for _, dense in answers]),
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
        report = next(report for report in reports if "kl" in report)
        figures = {name: np.zeros(len(sample.tokens)) for name in report if name != "tiles"}
        for name, values in figures.items():
            values[sample.positions] = report[name]
        if not np.isfinite(figures["kl"] + figures["nll"]).all():
            raise ThresherError("the model's logits hold NaN or inf; try --dtype bfloat16")
        for window in sample.windows:
            lists = by_length[window.length]
            lists["prefill"].append(_mean(figures["kl"][window.prefill_positions].tolist()))
            lists["decode"].append(_mean(figures["kl"][window.decode_positions].tolist()))
            for name in ("nll", "dense_nll", "agree"):
                lists[name].extend(
                    figures[name][window.prefill_positions + window.decode_positions]
                )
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
    return Quality(
        length=length,
        texts=len(prefill),
        prefill_sparsity=prefill_sparsity,
        decode_sparsity=decode_sparsity,
        kl=max(_mean(prefill), _mean(decode)),
        kl_bound=max(_bound(prefill), _bound(decode)),
        prefill_kl=_mean(prefill),
        decode_kl=_mean(decode),
        top1_agreement=_mean(lists["agree"]),
        perplexity=math.exp(_mean(lists["nll"])),
        dense_perplexity=math.exp(_mean(lists["dense_nll"])),
        **recall_fields(lists["answers"]),
    )
