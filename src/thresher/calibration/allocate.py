"""Shares a number of tiles among layers and heads so that the summed error is least."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thresher.calibration.thresholds import LOG2_GRID
from thresher.errors import ThresherError
from thresher.policy.curve import Curve, Floats
from thresher.policy.record import AttentionShape
from thresher.policy.rule import Phase

TARGETS = np.array([*range(5, 80, 5), 80, 83, 86, 88, 90, 92, 94, 96, 97, 98, 99]) / 100
"""The sparsities that a curve has points for, as far as it reaches; its end is added."""

MIN_LAYER_SPARSITY = 0.1
"""A prefill layer that would skip less does not earn its screen, and skips nothing."""


class Table(NamedTuple):
    """`[layers, heads, thresholds]`. Layers that were not measured are zero."""

    kept: Floats
    error: Floats


def gather(
    ranks: Sequence[list[dict[str, Any]]], shape: AttentionShape, stride: int
) -> dict[tuple[int, Phase], Table]:
    """Puts the ranks' layers and heads together, by length and phase."""
    tables: dict[tuple[int, Phase], Table] = {}
    for part in (part for rank in ranks for part in rank if part["stride"] in (None, stride)):
        key = part["length"], Phase.PREFILL if part["stride"] else Phase.DECODE
        if key not in tables:
            tables[key] = Table(*np.zeros((2, shape.num_layers, shape.num_q_heads, len(LOG2_GRID))))
        heads = slice(part["first_head"], part["first_head"] + len(part["kept"]))
        tables[key].kept[part["layer"], heads] = part["kept"]
        tables[key].error[part["layer"], heads] = part["error"]
    if not tables:
        raise ThresherError("this model has no full causal attention layer that Thresher can take")
    if not all(np.isfinite(table.error).all() for table in tables.values()):
        raise ThresherError("the model's activations hold NaN or inf; try --dtype bfloat16")
    return tables


def curve(table: Table, phase: Phase) -> Curve:
    """Each head minimises error + price * tiles; one price is searched for per point."""
    kept = table.kept / table.kept[..., 0].sum()
    error = np.maximum.accumulate(table.error, -1)
    layer_tiles = kept[..., 0].sum(1)

    def total(values: Floats, picks: Any) -> Floats:
        return np.take_along_axis(values, picks[..., None], -1)[..., 0].sum(1)

    def picks_at(log_price: float) -> Any:
        picks = (error + 2**log_price * kept).argmin(-1)
        if phase is Phase.PREFILL:
            picks[total(kept, picks) > (1 - MIN_LAYER_SPARSITY) * layer_tiles] = 0
        return picks

    points = [(0.0, 0.0, np.zeros(kept.shape[:2], int))]
    for target in (*TARGETS, 1.0):
        low, high = -80.0, 40.0
        for _ in range(18):
            middle = (low + high) / 2
            short = 1 - total(kept, picks_at(middle)).sum() < target
            low, high = (middle, high) if short else (low, middle)
        picks = picks_at(high)
        sparsity = round(1 - float(total(kept, picks).sum()), 4)
        if sparsity > points[-1][0]:
            points.append((sparsity, max(float(total(error, picks).sum()), points[-1][1]), picks))
    sparsities, errors, all_picks = map(np.array, zip(*points, strict=True))
    return Curve(sparsities, errors, np.array(LOG2_GRID)[all_picks])
