"""Finds a model's calibration, in a file or in its config.json, and stores one there."""

from pathlib import Path
from typing import Any

from thresher.errors import ThresherError
from thresher.files import check_writable, read_json, write_json
from thresher.policy import modelopt
from thresher.policy.calibration import Calibration
from thresher.policy.modelopt import ScaleFactors
from thresher.policy.record import FORMAT, AttentionShape, Goal
from thresher.policy.rule import Rule
from thresher.validation import named

Policy = Calibration | ScaleFactors

KEY = "thresher_config"
"""A key of our own, which neither ModelOpt nor TensorRT-LLM looks at."""


def parse(document: dict[str, Any], source: object) -> Policy | None:
    """The calibration that `document` is, or holds as a model's config. Ours comes first."""
    with named(source):
        if document.get("format") == FORMAT:
            return Calibration.from_json(document)
        if document.get(KEY) is not None:
            return Calibration.from_json(document[KEY])
        for block in (document, document.get(modelopt.KEY)):
            if modelopt.is_modelopts(block):
                return ScaleFactors.from_json(block or {})
    return None


def load(path: Path) -> Policy:
    policy = parse(read_json(path), path)
    if policy is None:
        raise ThresherError(f"{path} is not a calibration; `thresher calibrate` makes one")
    return policy


def for_model(
    model: str,
    config: dict[str, Any],
    shape: AttentionShape,
    path: Path | None,
    goal: Goal | None = None,
    screen: str | None = None,
) -> Policy:
    """The calibration at `path` or in the model's `config`, with `goal` and `screen` if given."""
    policy = load(path) if path else parse(config, f"the config.json of {model}")
    if policy is None:
        raise ThresherError(
            f"{model} holds no calibration; pass one, or run `thresher calibrate` with "
            "--update-checkpoint-config"
        )
    if policy.record:
        policy.record.check(shape)
    policy = policy.with_screen(screen) if screen else policy
    return policy.retarget(goal) if goal else policy


def writable_config(model: str, rule: Rule) -> Path:
    """The config.json that `store` would replace. Raises now if it could not."""
    path = Path(model, "config.json")
    if not path.is_file():
        raise ThresherError(
            f"--update-checkpoint-config needs a local model folder, and {model} is not one"
        )
    check_writable(path)
    if rule.from_modelopt:
        with named(path):
            modelopt.merge(read_json(path).get(modelopt.KEY), ScaleFactors({}))
    return path


def store(path: Path, policy: Policy) -> None:
    config = read_json(path)
    if isinstance(policy, Calibration):
        config[KEY] = policy.to_json()
    else:
        config[modelopt.KEY] = modelopt.merge(config.get(modelopt.KEY), policy)
        config.pop(KEY, None)  # it would take precedence
    write_json(path, config)
