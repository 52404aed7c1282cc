"""A served case's speed-up and its error, over the turns of two servers and over their starts."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thresher.calibration.measure import standard_error

RESAMPLES = 1000


@dataclass(frozen=True)
class Start:
    """The median milliseconds of one pair of server processes."""

    ms: float
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


@dataclass(frozen=True)
class Comparison:
    """The fields are keys of `bench --serve --json`. `sparsity` is from the server's metrics."""

    case: str
    ms: float
    peer_ms: float
    tiles_seen: int
    sparsity: float
    speedup_error: float  # one standard error
    starts: tuple[Start, ...]

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


def over_turns(case: str, pairs: Sequence[Sequence[float]], seen: int, skipped: int) -> Comparison:
    """Of the medians of (our, the peer's) milliseconds. The error comes from resampling them."""
    resampled = np.median(np.random.default_rng(0).choice(pairs, (RESAMPLES, len(pairs))), 1)
    error = float(np.std(resampled[:, 1] / resampled[:, 0]))
    ms, peer_ms = np.median(pairs, 0).tolist()
    return Comparison(case, ms, peer_ms, seen, skipped / max(seen, 1), error, (Start(ms, peer_ms),))


def over_starts(rows: Sequence[Comparison]) -> Comparison:
    """Of one case's `over_turns`. A process can be slower than its twin for its whole life, which
    no number of turns shows. The means are geometric, so a start on a slow host counts no more
    than another. A few starts can agree by chance, so the error is at least that of their turns."""
    if len(rows) == 1:
        return rows[0]
    ms = statistics.geometric_mean(row.ms for row in rows)
    peer_ms = statistics.geometric_mean(row.peer_ms for row in rows)
    between = standard_error([[math.log(row.speedup)] for row in rows])
    within = math.hypot(*(row.speedup_error / row.speedup for row in rows)) / len(rows)
    seen, skipped = sum(r.tiles_seen for r in rows), sum(r.tiles_seen * r.sparsity for r in rows)
    error, starts = max(between, within) * peer_ms / ms, tuple(s for r in rows for s in r.starts)
    return Comparison(rows[0].case, ms, peer_ms, seen, skipped / max(seen, 1), error, starts)
