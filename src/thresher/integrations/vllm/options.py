"""Settings that reach vLLM's workers through the environment."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from thresher.errors import ThresherError
from thresher.models.config import ModelConfig
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy
from thresher.policy.record import Goal
from thresher.policy.rule import DecodeScreen
from thresher.validation import convert, named

VARIABLE = "THRESHER_OPTIONS"
SWITCH = "THRESHER"
"""For people: 1, or a calibration file. `VARIABLE` takes precedence over it."""

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    calibration: str | None = None  # by default, the one in the model's config
    max_kl: float | None = None
    target_sparse_ratio: float | None = None
    dense_backend: str | None = None  # beneath `--attention-backend CUSTOM`
    calibrating: bool = False  # start with no calibration, and take orders from `VllmEngine`
    dsa: bool = False  # serve DeepSeek Sparse Attention, which needs no calibration
    decode_screen: DecodeScreen | None = None  # by default, the calibration's
    race: bool = True  # leave to the dense kernel the steps in which it is measured to be faster

    @staticmethod
    def are_set() -> bool:
        """Whether Thresher is on."""
        return VARIABLE in os.environ or os.environ.get(SWITCH, "").lower() not in _OFF

    @staticmethod
    def current() -> "Options":
        switch = os.environ.get(SWITCH, "")
        if VARIABLE in os.environ or switch.lower() in _ON + _OFF:
            return _parsed(os.environ.get(VARIABLE, "{}"))
        return Options(switch)

    def environment(self) -> dict[str, str]:
        """The variables that an engine needs."""
        variables = {VARIABLE: json.dumps(asdict(self))} | sent_to_ray(VARIABLE)
        if "VLLM_PLUGINS" in os.environ:  # an allow-list
            variables |= _listing("VLLM_PLUGINS", "thresher")
        return variables

    def policy(self, model: ModelConfig) -> Policy:
        goal = Goal.if_any(self.max_kl, self.target_sparse_ratio)
        path = Path(self.calibration) if self.calibration else None
        return checkpoint.for_model(
            model.name, model.document, model.attention, path, goal, self.decode_screen
        )


def _listing(variable: str, entry: str) -> dict[str, str]:
    entries = filter(None, (*os.environ.get(variable, "").split(","), entry))
    return {variable: ",".join(dict.fromkeys(entries))}


def sent_to_ray(variable: str) -> dict[str, str]:
    """Ray's workers are sent only the variables that it is told of."""
    return _listing("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", variable)


@cache
def _parsed(text: str) -> Options:
    with named(VARIABLE):
        try:
            fields = convert(json.loads(text), dict[str, Any])
        except ValueError as error:
            raise ThresherError(f"it is not a JSON object: {error}") from None
        if unknown := fields.keys() - asdict(Options()).keys():
            raise ThresherError(f"it has no option {min(unknown)!r}")
        return convert(fields, Options)
