"""ModelOpt's and TensorRT-LLM's `sparse_attention_config`, served with the `blasst` rule.

A phase's scale factor is a number or `a * exp(b * target_sparsity)`. A request's threshold is
the scale factor over its length.
"""

import math
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

import numpy as np

from thresher import __version__
from thresher.errors import ThresherError
from thresher.policy.curve import Floats
from thresher.policy.record import Goal, Record
from thresher.policy.rule import BLASST, Phase, Rule
from thresher.validation import convert, number

KEY = "sparse_attention_config"
FORMULA = "a * exp(b * target_sparsity)"
SKIP_NAMES = ("skip_softmax", "softmax_skip")
N_M_NAMES = ("sparse_softmax", "triton_sparse_softmax")
DEFAULT_TARGET = 0.5
MIN_LENGTH = 257
"""Of fewer tiles than three, skipping could save too little to notice."""


def _algorithm(group: object) -> object:
    """TensorRT-LLM takes a group that has scale factors and names no algorithm for skip-softmax."""
    if not isinstance(group, dict):
        return None
    implied = SKIP_NAMES[0] if "threshold_scale_factor" in group else None
    return group.get("algorithm") or group.get("sparse_algo") or implied


def _groups(block: dict[str, Any]) -> dict[str, Any]:
    """TensorRT-LLM's flat form is a group by itself."""
    return convert(block.get("config_groups", {"group_0": block}), dict[str, Any])


def is_modelopts(block: object) -> bool:
    """Some architectures keep settings of their own under the same key."""
    if not isinstance(block, dict):
        return False
    return "config_groups" in block or _algorithm(block) in SKIP_NAMES + N_M_NAMES


def _by_phase(value: object) -> dict[Phase, Any]:
    if isinstance(value, dict) and (not value or any(phase in value for phase in Phase)):
        return {phase: value[phase] for phase in Phase if value.get(phase) is not None}
    return {} if value is None else dict.fromkeys(Phase, value)


@dataclass(frozen=True)
class Fit:
    """b = 0 makes `a` a plain scale factor."""

    a: float
    b: float = 0.0

    @classmethod
    def from_json(cls, value: object) -> Self:
        if not isinstance(value, dict):
            return cls(number(value, "threshold_scale_factor"))
        terms = convert(value.get("coefficients", value), dict[str, Any])
        if "log_a" in terms:
            terms = terms | {"a": math.exp(number(terms["log_a"], "log_a", -100, 100))}
        if missing := {"a", "b"} - terms.keys():
            raise ThresherError(f"the field {min(missing)!r} is missing")
        a = number(terms["a"], "a", -1e30, 1e30)
        return cls(max(a, 0.0), number(terms["b"], "b", -100, 100))


@dataclass(frozen=True)
class ScaleFactors:
    fits: dict[Phase, Fit]
    targets: dict[Phase, float] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    per_key: bool = True  # False for a fixed threshold, which `fits` then holds
    record: Record | None = None  # in the files that Thresher writes

    rule: ClassVar[Rule] = BLASST

    def with_screen(self, screen: str) -> Self:
        self.rule.with_settings(decode_screen=screen)  # refuses all but its own
        return self

    def scale(self, phase: Phase) -> float:
        fit = self.fits.get(phase, Fit(0.0))
        return fit.a * math.exp(fit.b * self.targets.get(phase, DEFAULT_TARGET))

    def min_length(self, phase: Phase, min_sparsity: float = 0.0) -> int | None:
        """Shorter requests, whose threshold would be 1 or more, are dense.

        `min_sparsity` is not applied: these files promise decisions, not a speed.
        """
        scale = self.scale(phase)
        return max(MIN_LENGTH, int(scale) + 1) if 0 < scale < 2**30 else None

    def ignores(self, name: str) -> bool:
        """An entry matches whole parts of a dotted name, so `layers.1` is not `layers.10`."""
        return any(fnmatchcase(f".{name}.", f"*.{entry.strip('.')}.*") for entry in self.ignore)

    def table(self, phase: Phase, layer: int, name: str, max_len: int) -> Floats | None:
        if self.min_length(phase) is None or self.ignores(name):
            return None
        return np.full((1, 1), self.scale(phase))

    def retarget(self, goal: Goal) -> Self:
        if self.record and goal == self.record.goal:
            return self
        if goal.target_sparse_ratio is None:
            raise ThresherError(
                "a blasst calibration has no curve of KL; use --target-sparse-ratio, or calibrate "
                "again with --max-kl"
            )
        if not any(fit.b for fit in self.fits.values()):
            raise ThresherError("this calibration has fixed scale factors, so no other target")
        record = self.record and replace(self.record, goal=goal, quality=(), notes=(), speed=None)
        targets = dict.fromkeys(self.fits, goal.target_sparse_ratio)
        # a * exp(0) would still skip, and nobody means that by a ratio of 0.
        fits = self.fits if goal.target_sparse_ratio else {}
        return replace(self, fits=fits, targets=targets, record=record)

    def __str__(self) -> str:
        kind = "scale factor" if self.per_key else "threshold"
        return "blasst rule, " + ", ".join(f"{p} {kind} {self.scale(p):.4g}" for p in Phase)

    def to_json(self) -> dict[str, Any]:
        """ModelOpt's current form. Its loader passes over the `thresher` key."""
        given = self.fits or dict.fromkeys(Phase, Fit(0.0))
        fits = {phase.value: {"a": fit.a, "b": fit.b} for phase, fit in given.items()}
        group: dict[str, Any] = {"algorithm": "skip_softmax", "targets": ["Attention"]}
        if self.per_key:
            group["threshold_scale_factor"] = {"formula": FORMULA, **fits}
            group["target_sparsity"] = {phase.value: s for phase, s in self.targets.items()}
        else:
            group["threshold"] = {phase.value: fit.a for phase, fit in self.fits.items()}
        if self.ignore:
            group["ignore"] = list(self.ignore)
        producer = {"name": "thresher-attn", "version": __version__}
        block = {"config_groups": {"group_0": group}, "producer": producer}
        return block | ({"thresher": self.record.to_json()} if self.record else {})

    @classmethod
    def from_json(cls, block: dict[str, Any]) -> Self:
        groups = list(_groups(block).values())
        if "sparse_softmax" in block or any(_algorithm(group) in N_M_NAMES for group in groups):
            raise ThresherError(
                "it asks for N:M sparse softmax, which Thresher does not run (it masks scores and "
                "saves no time); remove that group, or pass another --calibration"
            )
        group = next((group for group in groups if _algorithm(group) in SKIP_NAMES), None)
        if group is None:
            raise ThresherError(f"its {KEY} has no skip_softmax group")
        settings = block | group  # the legacy form keeps them at the top
        ignore = [block.get("ignore") or [], group.get("ignore") or []]
        if not all(
            isinstance(part, list) and all(isinstance(n, str) for n in part) for part in ignore
        ):
            raise ThresherError("ignore must be a list of module names")
        targets = _by_phase(settings.get("target_sparsity", settings.get("target_sparse_ratio")))
        factors = settings.get("threshold_scale_factor")
        return cls(
            _fixed_thresholds(settings.get("threshold")) if factors is None else _fits(factors),
            {phase: number(s, "target_sparsity", high=1) for phase, s in targets.items()},
            tuple(dict.fromkeys(ignore[0] + ignore[1])),
            factors is not None,
            Record.from_json(block["thresher"]) if "thresher" in block else None,
        )


def _fits(factors: object) -> dict[Phase, Fit]:
    if isinstance(factors, dict):
        # The formula is compared as text and never evaluated.
        formula = "".join(str(factors.get("formula", FORMULA)).split())
        if formula not in (FORMULA.replace(" ", ""), "exp(log_a+b*target_sparsity)"):
            raise ThresherError(f"the formula {formula!r} is not {FORMULA}, the one Thresher reads")
    return {phase: Fit.from_json(value) for phase, value in _by_phase(factors).items()}


def _fixed_thresholds(threshold: object) -> dict[Phase, Fit]:
    if threshold is None:
        raise ThresherError("its skip_softmax group has no threshold_scale_factor; calibrate it")
    values = {phase: number(value, "threshold") for phase, value in _by_phase(threshold).items()}
    return {phase: Fit(value) for phase, value in values.items() if value < 1}


def merge(block: object, factors: ScaleFactors) -> dict[str, Any]:
    """`block` with its skip-softmax group replaced; other groups and unknown keys stay."""
    new = factors.to_json()
    if not block:
        return new
    if not isinstance(block, dict) or not is_modelopts(block):
        raise ThresherError(
            f"this model's {KEY} belongs to its architecture, so a blasst calibration cannot go "
            "there; serve it with --calibration"
        )
    groups = dict(_groups(block))
    name = next((name for name, group in groups.items() if _algorithm(group) in SKIP_NAMES), None)
    name = name or next(f"group_{i}" for i in range(len(groups) + 1) if f"group_{i}" not in groups)
    stale = {"threshold_scale_factor", "threshold", "target_sparsity", "target_sparse_ratio"}
    stale |= {"sparse_algo", "algorithm", "validation"}

    def fresh(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in stale}

    groups[name] = new["config_groups"]["group_0"] | fresh(groups.get(name, {}))
    return fresh(block) | new | {"config_groups": groups}
