"""What differs between the rules when thresholds are searched for: how to start and to move."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from thresher.calibration import allocate
from thresher.calibration.allocate import Table
from thresher.calibration.thresholds import LOG2_GRID
from thresher.errors import ThresherError
from thresher.policy.calibration import Band, Calibration
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.record import Quality, Record
from thresher.policy.rule import Phase, Rule

Tables = dict[tuple[int, Phase], Table]

FIRST_SPARSITY, FIRST_SAMPLED_SPARSITY = 0.6, 0.8
"""Where a search under a KL budget starts."""

ERROR_PER_KL = 1.1
"""The error that a KL allows grows about as this power of it."""


def _sparsities(row: Quality) -> dict[Phase, float]:
    return {Phase.PREFILL: row.prefill_sparsity, Phase.DECODE: row.decode_sparsity}


class CurveSearch:
    """Each length has a level of its own: the error that its heads share."""

    def __init__(self, record: Record, tables: Tables, rule: Rule) -> None:
        bands, start = [], FIRST_SPARSITY if rule.prefill_floor == 1 else FIRST_SAMPLED_SPARSITY
        for length in sorted({length for length, _ in tables}):
            phases = [phase for phase in Phase if (length, phase) in tables]
            curves = {phase: allocate.curve(tables[length, phase], phase) for phase in phases}
            first = curves[Phase.PREFILL]
            error = first.error_at(min(start, 0.8 * first.reach))
            bands.append(Band(length, curves, {}).at_error(error, rule))
        self.policy = Calibration(record, tuple(bands), rule)

    def follow(self, other: Calibration) -> None:
        """Moves to the error of another stride's policy, which gives about the same KL."""
        pairs = zip(self.policy.bands, other.bands, strict=True)
        bands = tuple(
            replace(own, tried=band.tried).at_error(band.error, other.rule) for own, band in pairs
        )
        self.policy = replace(self.policy, bands=bands)

    def note(self, quality: Sequence[Quality]) -> None:
        """Keeps what the present policy measured, for other budgets to be read off later."""
        pairs = zip(self.policy.bands, quality, strict=True)
        bands = tuple(replace(b, tried=(*b.tried, (b.error, row.kl))) for b, row in pairs)
        self.policy = replace(self.policy, bands=bands)

    @contextmanager
    def excursion(self) -> Iterator[None]:
        """Comes back to the present point, and keeps what was noted on the way."""
        before = self.policy.bands
        yield
        pairs = zip(before, self.policy.bands, strict=True)
        bands = tuple(replace(old, tried=new.tried) for old, new in pairs)
        self.policy = replace(self.policy, bands=bands)

    def scale_kl(self, factors: Sequence[float]) -> None:
        """Moves each length's KL by about its factor."""
        bands = tuple(
            band
            if factor == 1
            else band.at_error(band.error * factor**ERROR_PER_KL, self.policy.rule)
            for band, factor in zip(self.policy.bands, factors, strict=True)
        )
        self.policy = replace(self.policy, bands=bands)

    def aim_sparsity(self, target: float, measured: Sequence[Quality] = ()) -> None:
        """Corrects for what the present policy `measured`, if given."""
        bias = []
        totals = [(0, 0.0)] + [(row.length**2, row.prefill_sparsity) for row in measured]
        for band, row, ((before, s0), (after, s1)) in zip(
            self.policy.bands, measured, pairwise(totals), strict=False
        ):
            own = _sparsities(row) | {Phase.PREFILL: (after * s1 - before * s0) / (after - before)}
            bias.append({phase: own[phase] - band.chosen.get(phase, 0) for phase in Phase})
        self.policy = self.policy.at_sparsity(target, bias)


def fit_scale(tables: Tables, phase: Phase, logspace: bool) -> Fit:
    """ModelOpt's fit of threshold * length = a * exp(b * sparsity), over 10% to 90% sparsity."""
    points: list[tuple[float, float]] = []
    kept = np.zeros(len(LOG2_GRID))
    for length in sorted(length for length, of in tables if of is phase):
        own = tables[length, phase].kept.sum((0, 1))
        kept = kept + own if phase is Phase.PREFILL else own
        points += zip(1 - kept / kept[0], length * 2 ** np.array(LOG2_GRID), strict=True)
    usable = [point for point in points if 0.1 <= point[0] <= 0.9]
    if len({sparsity for sparsity, _ in usable}) < 3:
        raise ThresherError(
            f"no {phase} fit: under three thresholds skip between 10% and 90%; use longer prompts"
        )
    sparsity, scale = np.array(usable).T
    if logspace:
        b, log_a = np.polyfit(sparsity, np.log(scale), 1)
        return Fit(float(np.exp(log_a)), float(b))
    # For a given b the best a has a closed form, which leaves a search along b.
    slopes = np.linspace(0, 20, 2001)
    shapes = np.exp(slopes[:, None] * sparsity)
    heights = shapes @ scale / (shapes**2).sum(1)
    best = ((heights[:, None] * shapes - scale) ** 2).sum(1).argmin()
    return Fit(float(heights[best]), float(slopes[best]))


class FitSearch:
    """One scale factor per phase serves all lengths."""

    def __init__(self, record: Record, tables: Tables, logspace: bool) -> None:
        phases = [phase for phase in Phase if any(of is phase for _, of in tables)]
        fits = {phase: fit_scale(tables, phase, logspace) for phase in phases}
        self._max_scale = 2 ** LOG2_GRID[-1] * min(length for length, _ in tables)
        self.policy = ScaleFactors(fits, record=record)
        self._move(fits, dict.fromkeys(phases, 0.3))

    def _move(self, fits: dict[Phase, Fit], targets: dict[Phase, float]) -> None:
        """Keeps thresholds under 1 at every length, past which a request would turn dense."""
        highest = {p: self._max_scale / float(np.exp(f.b * targets[p])) for p, f in fits.items()}
        fits = {phase: replace(fit, a=min(fit.a, highest[phase])) for phase, fit in fits.items()}
        self.policy = replace(self.policy, fits=fits, targets=targets)

    def note(self, quality: Sequence[Quality]) -> None:
        """ModelOpt's format has no place for a curve of KL."""

    @contextmanager
    def excursion(self) -> Iterator[None]:
        before = self.policy
        yield
        self.policy = before

    def scale_kl(self, factors: Sequence[float]) -> None:
        """The length with the least room decides. KL doubles about every 10 points."""
        step, fits, targets = 0.1 * float(np.log2(min(factors))), self.policy.fits, {}
        for phase, fit in fits.items():
            reach = float(np.log(self._max_scale / fit.a)) / max(fit.b, 1e-9)
            targets[phase] = min(self.policy.targets[phase] + step, reach, 0.9)
        left = {phase: target for phase, target in targets.items() if target > 0}
        self._move({phase: fits[phase] for phase in left}, left)

    def aim_sparsity(self, target: float, measured: Sequence[Quality] = ()) -> None:
        """As ModelOpt does, corrects only `a`, here by the miss at the longest length."""
        fits = self.policy.fits if target else {}
        if measured:
            misses = {phase: target - seen for phase, seen in _sparsities(measured[-1]).items()}
            fits = {p: replace(f, a=f.a * float(np.exp(f.b * misses[p]))) for p, f in fits.items()}
        self._move(fits, dict.fromkeys(fits, target))
