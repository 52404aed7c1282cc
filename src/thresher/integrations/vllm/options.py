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


@dataclass(frozen=True)
class Options:
    calibration: str | None = None  # by default, the one in the model's config
    max_kl: float | None = None
    target_sparse_ratio: float | None = None
    dense_backend: str = "FLASH_ATTN"
    calibrating: bool = False  # start with no calibration, and take orders from `VllmEngine`
    dsa: bool = False  # serve DeepSeek Sparse Attention, which needs no calibration
    decode_screen: DecodeScreen | None = None  # by default, the calibration's

    @staticmethod
    def are_set() -> bool:
        return VARIABLE in os.environ

    @staticmethod
    def current() -> "Options":
        return _parsed(os.environ.get(VARIABLE, "{}"))

    def environment(self) -> dict[str, str]:
        """The variables that an engine needs. Ray's workers are sent only those it is told of."""

        def extended(name: str, entry: str) -> str:
            return ",".join(filter(None, (os.environ.get(name), entry)))

        ray = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
        variables = {VARIABLE: json.dumps(asdict(self)), ray: extended(ray, VARIABLE)}
        if "VLLM_PLUGINS" in os.environ:  # an allow-list
            variables["VLLM_PLUGINS"] = extended("VLLM_PLUGINS", "thresher")
        return variables

    def policy(self, model: ModelConfig) -> Policy:
        goal = Goal.if_any(self.max_kl, self.target_sparse_ratio)
        path = Path(self.calibration) if self.calibration else None
        return checkpoint.for_model(
            model.name, model.document, model.attention, path, goal, self.decode_screen
        )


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
