"""The best thresholds for each share of skipped tiles, in one phase at one length."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from thresher.errors import ThresherError
from thresher.policy.record import AttentionShape
from thresher.validation import Amount, Share

Floats = NDArray[np.float64]

STEPS_PER_OCTAVE = 4
"""Thresholds are stored as int8, in these steps of their base-2 logarithm."""

OFF = -32.0
"""The base-2 logarithm that stands for a threshold of 0."""


class StoredPoint(msgspec.Struct):
    sparsity: Share
    error: Amount
    thresholds: bytes  # base64 in JSON


@dataclass(frozen=True, eq=False)
class Curve:
    """Points of rising sparsity. The first skips nothing; between points, values are blended.

    `error` is the squared error that skipping adds to the residual stream, relative to the
    stream's own size and summed over heads and layers. KL is roughly proportional to it.
    """

    sparsity: Floats  # [points]
    error: Floats  # [points]
    log2_thresholds: Floats  # [points, layers, heads]

    @property
    def reach(self) -> float:
        return float(self.sparsity[-1])

    def thresholds_at(self, sparsity: float) -> Floats:
        place = float(np.interp(sparsity, self.sparsity, np.arange(len(self.sparsity))))
        below, above = self.log2_thresholds[[int(place), int(np.ceil(place))]]
        return below + (above - below) * (place % 1)

    # Error grows about exponentially with sparsity; its fourth root is near linear and has a zero.
    def error_at(self, sparsity: float) -> float:
        return float(np.interp(sparsity, self.sparsity, self.error**0.25)) ** 4

    def sparsity_at(self, error: float) -> float:
        return float(np.interp(error**0.25, self.error**0.25, self.sparsity))

    def to_json(self) -> list[dict[str, Any]]:
        steps = np.round(self.log2_thresholds * STEPS_PER_OCTAVE).astype(np.int8)
        return [
            {"sparsity": sparsity, "error": error, "thresholds": base64.b64encode(table).decode()}
            for sparsity, error, table in zip(
                self.sparsity.tolist(), self.error.tolist(), map(bytes, steps), strict=True
            )
        ]

    @classmethod
    def from_stored(cls, points: list[StoredPoint], shape: AttentionShape) -> Self:
        sparsity = np.array([point.sparsity for point in points])
        error = np.array([point.error for point in points])
        if (
            not points
            or sparsity[0]
            or (np.diff(sparsity) <= 0).any()
            or (np.diff(error) < 0).any()
        ):
            raise ThresherError("a curve must start at sparsity 0 and rise")
        tables = [np.frombuffer(point.thresholds, np.int8) for point in points]
        if any(len(table) != shape.num_layers * shape.num_q_heads for table in tables):
            raise ThresherError(f"its thresholds do not cover {shape}")
        steps = np.stack(tables).reshape(len(points), shape.num_layers, shape.num_q_heads)
        if (steps >= 0).any():
            raise ThresherError("a threshold is 1 or more")
        return cls(sparsity, error, steps / STEPS_PER_OCTAVE)
