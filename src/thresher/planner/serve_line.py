"""Takes apart a command that starts vLLM, as it is pasted from a script or kept in YAML."""

import difflib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from thresher.errors import ThresherError, first_line
from thresher.files import read_text
from thresher.planner.flags import is_flag, is_harmless
from thresher.planner.settings import OBJECTS, flag

_LAUNCHERS = re.compile(r"vllm\.entrypoints\.[\w.]+|.*vllm[\w/-]*-openai[\w-]*([:@].*)?")
_VARIABLE = re.compile(r"([A-Z_][A-Z\d_]*)=")
_SHELL_OPERATOR = re.compile(r"\d?>.*|&>.*|[|&;]{1,2}")
_SYNONYMS = {"--device-memory-utilization": "--gpu-memory-utilization"}
_SHORT_OBJECTS = {"-cc": "--compilation-config", "-sc": "--speculative-config"}
_KEYS = {
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--rope-scaling": "--hf-overrides.rope_scaling",
}
"""Flags that are short for a key of one of the JSON objects."""

_OBJECT_FLAGS = tuple(map(flag, OBJECTS))


class _Flag(NamedTuple):
    name: str
    values: list[str]
    typed: list[str]  # as it was given


@dataclass
class ServeLine:
    model: str | None = None
    known: list[str] = field(default_factory=list)  # the flags that the planner takes
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)  # by setting
    passed_on: list[str] = field(default_factory=list)  # the other flags, as they were typed
    in_file: list[str] = field(default_factory=list)  # the names of the others in `--config`
    variables: list[str] = field(default_factory=list)  # names


def _words(given: Sequence[str]) -> list[str]:
    """A whole command in one argument is split as a shell would, up to a pipe or a redirection."""
    first = given[0] if given else ""
    if not re.search(r"(vllm|thresher)\S*\s.*(serve|-)|vllm serve", first, re.S) or _exists(first):
        return list(given)
    try:
        words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", first.lstrip("\ufeff")), comments=True)
    except ValueError as error:
        raise ThresherError(f"the pasted command cannot be split into words: {error}") from None
    start = _after_launcher(words)
    ends = (i for i in range(start, len(words)) if _SHELL_OPERATOR.fullmatch(words[i]))
    return [*words[: next(ends, None)], *given[1:]]


def _exists(path: str) -> bool:
    with suppress(OSError):  # a name that is too long
        return Path(path).exists()
    return False


def _after_launcher(words: Sequence[str]) -> int:
    """Where vLLM's own arguments start."""
    for i, word in enumerate(words):
        if Path(word).name in ("vllm", "thresher") and list(words[i + 1 : i + 2]) == ["serve"]:
            return i + 2
    return next((i + 1 for i, word in enumerate(words) if _LAUNCHERS.fullmatch(word)), 0)


def _grouped(words: Sequence[str]) -> tuple[list[str], list[_Flag]]:
    """The words before the first flag, and each flag with the words that follow it."""
    leading: list[str] = []
    flags: list[_Flag] = []
    for word in words:
        if is_flag(word):
            name, equals, value = word.partition("=")
            name, dot, keys = name.partition(".")
            name = name.replace("_", "-").lower() if name.startswith("--") else name
            flags.append(_Flag(name + dot + keys, [value] if equals else [], [word]))
        elif flags:
            flags[-1].values.append(word)
            flags[-1].typed.append(word)
        else:
            leading.append(word)
    return leading, flags


def _from_file(path: Path) -> Iterator[_Flag]:
    """As in vLLM, a switch that is false is left at its default."""
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise ThresherError(f"{path} is not valid YAML: {first_line(error)}") from None
    if not isinstance(document, dict):
        raise ThresherError(f"{path} must hold vLLM's flags as lines of `name: value`")
    for key, value in document.items():
        values = value if isinstance(value, list) else [] if value is True else [value]
        if value is not False and value is not None:
            texts = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in values]
            yield _Flag(_grouped([f"--{str(key).lstrip('-')}"])[1][0].name, texts, [])


def _json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def read_object(name: str, text: str) -> dict[str, Any]:
    """The value of a flag that takes a JSON object, or one of that flag's older forms."""
    value = _json(text)
    if name == "--compilation-config" and isinstance(value, int):
        return {"mode": value}
    if name == "--limit-mm-per-prompt" and re.fullmatch(r"\w+=\d{1,9}(,\w+=\d{1,9})*", text):
        return {kind: int(most) for kind, most in (pair.split("=") for pair in text.split(","))}
    if not isinstance(value, dict):
        raise ThresherError(f"{name} takes a JSON object in single quotes; got {text!r}")
    return value


def _put(line: ServeLine, name: str, value: Any) -> None:
    """`name` is a flag that takes an object, followed by a path of keys if it sets only one."""
    whole, *keys = name.split(".")
    setting = whole.removeprefix("--").replace("-", "_")
    if not keys:
        line.objects[setting] = value
        return
    part = line.objects.setdefault(setting, {})
    for key in keys[:-1]:
        if not isinstance(part.get(key), dict):
            part[key] = {}
        part = part[key]
    part[keys[-1]] = value


def _is_default(name: str, known: Mapping[str, bool]) -> bool:
    """Whether it turns off a switch that is off anyway, as `--no-enforce-eager` does."""
    opposites = {"--no-": "--", "--disable-": "--enable-", "--enable-": "--disable-"}
    switches = (
        on + name.removeprefix(off) for off, on in opposites.items() if name.startswith(off)
    )
    return any(known.get(one) is False and f"--no-{one[2:]}" not in known for one in switches)


def _spelled_out(name: str, known: Mapping[str, bool]) -> str:
    """vLLM also takes the start of a flag's name, and `--disable-` for `--no-enable-`."""
    stem, dot, keys = name.partition(".")
    stem = _SHORT_OBJECTS.get(stem) or _SYNONYMS.get(stem) or _KEYS.get(stem) or stem
    if stem in known or is_harmless(stem) or _is_default(stem, known) or not stem.startswith("--"):
        return stem + dot + keys
    if (negated := stem.replace("--disable-", "--no-enable-")) in known:
        return negated
    longer = [other for other in known if other.startswith(stem)]
    if len(longer) == 1:
        return longer[0] + dot + keys
    if close := difflib.get_close_matches(stem, known, 1, 0.93) or longer:
        raise ThresherError(f"there is no flag {stem}; did you mean {close[0]}?")
    return stem + dot + keys


def _take(line: ServeLine, given: _Flag, known: Mapping[str, bool]) -> list[str]:
    """Files a flag under `line`. Returns the words after it that cannot be its values."""
    name, values = _spelled_out(given.name, known), given.values
    level = re.fullmatch(r"-O(\d?)|--optimization-level", name)
    takes_value = name.split(".")[0] in _OBJECT_FLAGS or name == "--model" or known.get(name)
    if takes_value and not values:
        raise ThresherError(f"{name} needs a value")
    if name == "--cudagraph-capture-sizes":
        _put(line, "--compilation-config.cudagraph_capture_sizes", list(map(_json, values)))
        return []
    if name == "--model":
        line.model = values[0]
    elif name in _OBJECT_FLAGS:
        _put(line, name, read_object(name, values[0]))
    elif name.split(".")[0] in _OBJECT_FLAGS:
        listed = list(map(_json, values[0].split(",")))
        _put(line, name.rstrip("+"), listed if name.endswith("+") else _json(values[0]))
    elif name in known:
        line.known += [name, *values[: bool(takes_value)]]
    elif level and [level[1], *values[:1]].count("0"):
        line.known.append("--enforce-eager")
        return []
    elif _is_default(name, known):
        return values
    else:
        line.passed_on += given.typed
        line.in_file += [] if given.typed else [name]
        return []
    return values[bool(takes_value) :]


def _late_model(line: ServeLine) -> str | None:
    """A model that follows a flag of unknown kind is told by that flag's having too many values."""
    words = line.passed_on
    for i in range(1, len(words)):
        switch = re.match(r"--(no|enable|disable)-|.*=", words[i - 1])
        if not is_flag(words[i]) and (switch or not is_flag(words[i - 1])):
            return words.pop(i)
    return None


def read(given: Sequence[str], known: Mapping[str, bool], config: Path | None = None) -> ServeLine:
    """`known` tells, for each flag that the planner takes, whether it has a value.

    As in vLLM, the command's own flags come before those of its `--config` file.
    """
    words, line = _words(given), ServeLine()
    start = _after_launcher(words)
    line.variables = [found[1] for word in words[:start] if (found := _VARIABLE.match(word))]
    models, flags = _grouped(words[start:])
    files = [one.values for one in flags if one.name == "--config"]
    if config is None and files and files[-1]:
        config, models = Path(files[-1][0]), models + files[-1][1:]
    flags = [one for one in flags if one.name != "--config" or not one.values]
    for one in [*(_from_file(config) if config else ()), *flags]:
        models += _take(line, one, known)
    if len(models) > 1:
        raise ThresherError(f"one model is expected, and {models[1]!r} follows {models[0]!r}")
    line.model = models[0] if models else line.model or _late_model(line)
    if config and line.in_file:
        line.passed_on += "--config", str(config)
    return line
