"""vLLM's flags on one of our commands: the model, and the few settings that we read as well."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thresher.errors import ThresherError
from thresher.models.config import ModelConfig, load_config, local_folder
from thresher.planner import serve_line
from thresher.planner.flags import is_flag, is_harmless
from thresher.planner.settings import flag

WITH_VALUES = (
    *("revision", "hf_config_path", "dtype", "max_model_len"),
    *("tokenizer", "tokenizer_revision", "chat_template", "default_chat_template_kwargs"),
)
ANY_ENGINE = *WITH_VALUES, "hf_overrides", "trust_remote_code"
"""The settings that need no vLLM."""

_KNOWN = dict.fromkeys(map(flag, WITH_VALUES), True) | {
    "--trust-remote-code": False,
    "--no-trust-remote-code": False,
}


@dataclass(frozen=True)
class Flags:
    model: str
    words: list[str]  # as they were given, less the model
    settings: dict[str, Any]  # those of ANY_ENGINE, from `words` and their `--config` file
    others: list[str]  # the names of the other flags, unless they concern a server alone


def take_model(words: list[str]) -> str | None:
    """Removes it from `words`. vLLM passes over `--config=FILE`, so that becomes two words."""
    split = (w.split("=", 1) if re.match("--(model|config)=", w) else [w] for w in words)
    words[:] = [part for parts in split for part in parts]
    names = [words.pop(0)] if words and not is_flag(words[0]) else []
    while "--model" in words[:-1]:
        names.append(words.pop(place := words.index("--model") + 1))
        del words[place - 1]
    if len(distinct := list(dict.fromkeys(names))) > 1:
        raise ThresherError(f"two models are named, {distinct[0]} and {distinct[1]}; give one")
    return names[0] if names else None


def read(given: Sequence[str]) -> Flags:
    """`given` is what follows `vllm serve`. It imports no vLLM, which takes many seconds."""
    words = list(given)
    model = take_model(words)
    if words.count("--config") > 1:
        raise ThresherError("--config is given twice; vLLM reads one file")
    line = serve_line.read([model, *words] if model else words, _KNOWN)
    if line.model is None:
        raise ThresherError("name a model: first of all, with --model, or in a --config file")
    if model is None and line.model in words:
        raise ThresherError(f"the model must come before vLLM's flags, such as {words[0]}")
    settings: dict[str, Any] = {}
    others, known = [*line.in_file, *filter(is_flag, line.passed_on)], iter(line.known)
    for name in known:
        if name in _KNOWN:
            value = next(known) if _KNOWN[name] else not name.startswith("--no-")
            settings[name.removeprefix("--no").lstrip("-").replace("-", "_")] = value
    if overrides := line.objects.pop("hf_overrides", None):
        settings["hf_overrides"] = overrides
    others = [name for name in (*others, *map(flag, line.objects)) if not is_harmless(name)]
    return Flags(line.model, words, settings, others)


def config_of(model: str, settings: Mapping[str, Any]) -> ModelConfig:
    """The config that vLLM loads under these settings."""
    revision, path = settings.get("revision"), settings.get("hf_config_path")
    config = load_config(path or model, revision)
    if path:
        config = replace(config, name=model, folder=local_folder(model, revision), edited=True)
    if not isinstance(overrides := settings.get("hf_overrides") or {}, dict):
        raise ThresherError(f"--hf-overrides takes a JSON object; got {overrides!r}")
    return config.overridden(overrides)


def chat_template(given: str) -> str:
    """As in vLLM, a file or else the template itself."""
    try:
        return Path(given).read_text(encoding="utf-8")
    except (OSError, ValueError):
        if "{" in given:
            return given
    raise ThresherError(f"--chat-template {given} is neither a readable file nor a template")
