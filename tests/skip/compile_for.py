"""Compiles the Triton kernels for a GPU that is not here: `python compile_for.py 90 128`.

Prints one JSON line per kernel. A process of its own, since tests run Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from thresher.perf.cases import planted
from thresher.policy.rule import Rule
from thresher.skip import device
from thresher.skip.options import Routing, Scoring, Skipping, Thresholds
from thresher.skip.stats import TileStats


def compile_only(function, grid):
    def launch(*args, **kwargs):
        kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}))

    return launch


if __name__ == "__main__":
    capability, head_dim = map(int, sys.argv[1:])
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_only
    problem = planted([(300, 600), (1, 600)], head_dim=head_dim)
    call = device.planned(problem.q, problem.kv, problem.batch, Scoring(0.1), Routing())
    thresholds = Thresholds(torch.zeros(1, 32))
    for skipping in (Skipping(), *(Skipping(rule, thresholds, thresholds) for rule in Rule)):
        device.attend(call, torch.empty_like(problem.q), skipping, TileStats())
