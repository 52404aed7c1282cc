"""Describes what a release offers, through its public names alone.

`python surface.py MODEL > COMMIT.json` records one, with a tiny model from `tests/tiny.py`.
"""

import contextlib
import hashlib
import inspect
import io
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import typer

import thresher
from thresher.cli.main import _app, main

MODULES = "thresher", "thresher.dsa", "thresher.planner"


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def exports():
    """Each name's parameters, and those of a class's public methods."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[path] = _parameters(value) if callable(value) and not is_error else []
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    found[f"{path}.{member}"] = (
                        _parameters(method) if inspect.isfunction(method) else []
                    )
    return found


def flags():
    commands = typer.main.get_command(_app([])).commands
    return {
        name: sorted(
            flag for p in command.params for flag in p.opts + p.secondary_opts if flag[0] == "-"
        )
        for name, command in commands.items()
    }


def _paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in _paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    inner = {path for key, item in value.items() for path in _paths(item, f"{prefix}.{key}")}
    return inner | {f"{prefix}.{key}" for key in value}


def json_keys(model):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        quick = "--max-model-len 1024 --texts 1 --decode-tokens 8 --engine transformers"
        stored = f"{model} --calibration thresher-calibration.json"
        commands = [
            f"calibrate {model} {quick} --rule screened",
            f"eval {stored} {quick} --questions 24 --lengths 512",
            f"generate {stored} --prompt a --max-tokens 1",
            f"bench {stored}",
            f"plan {model} --gpu H100 --want-concurrency 2 --kv-offloading-size 1",
            "report thresher-calibration.json",
            "collect --grid small --dry-run",
        ]
        found = {}
        for command in commands:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert main([*command.split(), "--json"]) == 0, command
            found[command.split()[0]] = sorted(_paths(json.loads(printed.getvalue())))
        return found


def tile_lists(device="cpu"):
    """A digest of every row's tiles. A key's value marks its tile, so the output shows the list.

    Queries and keys are small integers, whose dots every device gets exactly.
    """
    random, lengths = np.random.RandomState(0), [(700, 2500), (1, 4000), (130, 1100), (1, 900)]
    q = torch.tensor(random.randint(-1, 2, (832, 4, 64)))
    k = torch.tensor(random.randint(-1, 2, (4, 4096, 2, 64)))
    q[..., 0], k[..., 0] = (
        4,
        torch.tensor(random.randint(-9, 1, (4, 64, 2))).repeat_interleave(64, 1),
    )
    v = torch.eye(64).repeat_interleave(64, 0)[None, :, None].expand(k.shape)
    tensors = [x.to(device, torch.bfloat16).contiguous() for x in (q, k, v)]
    batch = [[0], [1], [2], [3]], np.cumsum([0, *(n for n, _ in lengths)]), [n for _, n in lengths]
    tensors += [torch.tensor(x, dtype=torch.int32, device=device) for x in batch]
    found = {}
    for rule in "screened", "blasst":
        for threshold in 0.003, 0.3:
            stats = thresher.TileStats()
            out = thresher.paged_attention(*tensors, 0.25, threshold, rule, stats)
            digest = hashlib.sha256((out > 0).cpu().numpy().tobytes()).hexdigest()
            found[f"{rule} {threshold}"] = [*stats.tiles("prefill"), *stats.tiles("decode"), digest]
    return found


if __name__ == "__main__":
    parts = {"exports": exports(), "flags": flags(), "tile_lists": tile_lists()}
    print(json.dumps(parts | {"json_keys": json_keys(Path(sys.argv[1]).absolute())}, indent=1))
