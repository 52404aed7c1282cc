"""Our own calibration: curves by length, and the points chosen on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np

from thresher.errors import ThresherError
from thresher.policy import rule as sizes
from thresher.policy.curve import OFF, Curve, Floats, StoredPoint
from thresher.policy.record import Goal, Quality, Record
from thresher.policy.rule import LENGTH_STEP, RULES, Phase, Rule
from thresher.validation import Amount, Count, Share, convert

MEASURED_FROM = 0.75
"""A length's error and KL are measured from this share of it on."""

KL_AIM, KIND_AIM = 0.75, 0.65
"""Thresholds are tuned for the first share of a KL budget, and the built-in kind of text that
suffers most for the second. Outside documents have reached 1.4 times that kind's KL."""

MIN_SPARSITY = 0.05
"""Under a KL budget, a phase that could skip less than this is left dense."""


def mean_aim(row: Quality) -> float:
    """The share of a budget that mean KL is tuned for, on texts that differ as this row's do."""
    if len(row.kinds or ()) < 2 or min(row.kl, row.worst_kind_kl) <= 0:
        return KL_AIM
    return min(KL_AIM, KIND_AIM * row.kl / row.worst_kind_kl)


def _settings(rule: Rule) -> dict[str, object]:
    optional = {"decode_screen": rule.decode_screen.value} if rule.copies_keys else {}
    sampling = {"decode_keys": rule.decode_keys, "prefill_floor": rule.prefill_floor}
    sampling |= {"prefill_power": rule.prefill_power} if rule.prefill_power != 1 else {}
    return {
        "name": rule.name,
        "block_rows": sizes.BLOCK_ROWS,
        "tile_keys": rule.prefill_keys,
        "local_keys": sizes.LOCAL_KEYS,
        "query_stride": rule.query_stride,
        **({"tail_blocks": sizes.TAIL_BLOCKS} if rule.prefill_floor == 1 else sampling),
        **optional,
    }


def _rule_of(settings: dict[str, Any]) -> Rule:
    for rule in RULES.values():
        for stride, screen, power in product(rule.strides, rule.screens, (rule.prefill_power, 1.0)):
            chosen = replace(rule.with_settings(stride, screen), prefill_power=power)
            if _settings(chosen) == settings:
                return chosen
    raise ThresherError(f"this Thresher has no kernels for the rule {settings}")


class _StoredPhase(msgspec.Struct):
    sparsity: Share
    curve: list[StoredPoint]


class _StoredBand(msgspec.Struct):
    length: Count
    tried: tuple[tuple[Amount, Amount], ...]
    prefill: _StoredPhase
    decode: _StoredPhase | None = None


class _Stored(msgspec.Struct):
    rule: dict[str, Any]
    bands: Annotated[list[_StoredBand], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Band:
    """The lengths from the previous band's up to `length`.

    Prefill holds one set of thresholds over the band and its sparsity is that of the band's
    queries. Decode's hold at `length`, and are blended with the neighbouring band's in between.
    """

    length: int
    curves: dict[Phase, Curve]
    chosen: dict[Phase, float]
    tried: tuple[tuple[float, float], ...] = ()  # (prefill error, measured KL)

    def at_sparsity(self, wanted: dict[Phase, float]) -> Self:
        chosen = {p: float(np.clip(wanted[p], 0, c.reach)) for p, c in self.curves.items()}
        return replace(self, chosen=chosen)

    def at_error(self, error: float, rule: Rule) -> Self:
        """Equal errors give the phases about the same KL. The rule says what share decode gets."""
        errors = {Phase.PREFILL: error, Phase.DECODE: error * rule.decode_error_share}
        wanted = {p: curve.sparsity_at(errors[p]) for p, curve in self.curves.items()}
        return self.at_sparsity({p: s if s >= MIN_SPARSITY else 0 for p, s in wanted.items()})

    @property
    def error(self) -> float:
        return self.curves[Phase.PREFILL].error_at(self.chosen[Phase.PREFILL])

    def error_for(self, kl: float) -> float:
        """Reads the measured KL backwards. Outside what was tried, it errs towards less error."""
        errors, kls = np.array(sorted(pair for pair in self.tried if min(pair) > 0) or [(0, 1)]).T
        kls = np.maximum.accumulate(kls)
        if kl <= kls[0] or not errors[0]:
            return float(errors[0] * (kl / kls[0]) ** 1.5)
        if kl >= kls[-1]:
            return float(errors[-1] * kl / kls[-1])
        return float(np.exp(np.interp(np.log(kl), np.log(kls), np.log(errors))))


@dataclass(frozen=True)
class Calibration:
    record: Record
    bands: tuple[Band, ...]
    rule: Rule

    per_key: ClassVar[bool] = False

    def min_length(self, phase: Phase, min_sparsity: float = 0.0) -> int | None:
        """Shorter requests are dense. None if no length skips more than `min_sparsity`."""
        start = int(self.bands[0].length * MEASURED_FROM)
        for band in self.bands:
            if band.chosen.get(phase, 0) > min_sparsity:
                return start
            start = band.length + 1
        return None

    def sparsity_at(self, phase: Phase, length: int) -> float:
        """Of queries that see so many keys."""
        band = next((band for band in self.bands if length <= band.length), self.bands[-1])
        return band.chosen.get(phase, 0.0)

    @cached_property
    def log2_thresholds(self) -> dict[Phase, Floats]:
        """The chosen ones, `[bands, layers, heads]`, for the phases that were calibrated."""
        return {
            phase: np.stack([b.curves[phase].thresholds_at(b.chosen[phase]) for b in self.bands])
            for phase in self.bands[0].curves
        }

    def table(self, phase: Phase, layer: int, name: str, max_len: int) -> Floats | None:
        """The rows of a `Thresholds`, or None if the layer skips nothing in `phase`."""
        if phase not in self.log2_thresholds:
            return None
        by_band = self.log2_thresholds[phase][:, layer]
        if (by_band <= OFF).all():
            return None
        lengths = np.array([band.length for band in self.bands])
        visible = np.arange(1, max_len // LENGTH_STEP + 2) * LENGTH_STEP
        if phase is Phase.PREFILL:
            rows = by_band[np.searchsorted(lengths[:-1], visible)]
        else:
            places = np.log(visible), np.log(lengths)
            rows = np.stack([np.interp(*places, head) for head in by_band.T], 1)
        # Past the lengths measured, the mass that skipped tiles can hold in all stays the same.
        return np.where(rows > OFF, 2**rows, 0) * np.minimum(lengths[-1] / visible, 1)[:, None]

    def at_sparsity(self, target: float, bias: Sequence[dict[Phase, float]] = ()) -> Self:
        """Aims at `target` for whole prompts of each length, so later bands make up for earlier.

        `bias` is, per band, how much more than its curve a band was seen to skip.
        """
        bands, start, skipped = [], 0, 0.0
        for index, band in enumerate(self.bands):
            extra = bias[index] if bias else dict.fromkeys(Phase, 0.0)
            tiles = band.length**2 - start**2
            wanted = {
                Phase.PREFILL: (target * band.length**2 - skipped) / tiles,
                Phase.DECODE: target,
            }
            bands.append(band.at_sparsity({phase: wanted[phase] - extra[phase] for phase in Phase}))
            skipped += (bands[-1].chosen[Phase.PREFILL] + extra[Phase.PREFILL]) * tiles
            start = band.length
        return replace(self, bands=tuple(bands))

    def retarget(self, goal: Goal) -> Self:
        """Another point of the stored curves. Its quality is estimated, not verified."""
        if goal == self.record.goal:
            return self
        moved = replace(
            self, record=replace(self.record, goal=goal, quality=(), notes=(), speed=None)
        )
        if goal.max_kl is None:
            return moved.at_sparsity(goal.target_sparse_ratio or 0.0)
        aims = {row.length: mean_aim(row) for row in self.record.quality}
        errors = (b.error_for(aims.get(b.length, KL_AIM) * goal.max_kl) for b in self.bands)
        pairs = zip(self.bands, errors, strict=True)
        return replace(moved, bands=tuple(b.at_error(error, self.rule) for b, error in pairs))

    def with_screen(self, screen: str) -> Self:
        """The same thresholds, with a quality that is no longer verified."""
        if (rule := self.rule.with_settings(decode_screen=screen)) == self.rule:
            return self
        return replace(self, rule=rule, record=replace(self.record, quality=(), speed=None))

    def __str__(self) -> str:
        state = "verified" if self.record.quality else "read off the stored curve"
        return f"{self.rule}, {self.record.goal} ({state}), to {self.bands[-1].length} tokens"

    def to_json(self) -> dict[str, Any]:
        bands = [
            {"length": band.length, "tried": [list(pair) for pair in band.tried]}
            | {
                phase.value: {"sparsity": band.chosen[phase], "curve": curve.to_json()}
                for phase, curve in band.curves.items()
            }
            for band in self.bands
        ]
        own = {"version": self.rule.format_version, "rule": _settings(self.rule), "bands": bands}
        return self.record.to_json() | own

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        record, stored = Record.from_json(document), convert(document, _Stored)
        rule, bands = _rule_of(stored.rule), []
        for band in stored.bands:
            phases = {phase: own for phase in Phase if (own := getattr(band, phase))}
            curves = {p: Curve.from_stored(own.curve, record.shape) for p, own in phases.items()}
            chosen = {phase: own.sparsity for phase, own in phases.items()}
            bands.append(Band(band.length, curves, chosen, band.tried))
        if any(short.length >= long.length for short, long in pairwise(bands)):
            raise ThresherError("its lengths must rise")
        if any(band.curves.keys() != bands[0].curves.keys() for band in bands):
            raise ThresherError("some of its lengths lack decode")
        return cls(record, tuple(bands), rule)
