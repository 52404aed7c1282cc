"""Compiles the Triton kernels for a GPU that is not here: `python compile_for.py 90 skip 128`.

Prints one JSON line per kernel. A process of its own, since tests run Triton's interpreter.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from thresher.attention.api import SparseAttention
from thresher.attention.backends.triton import backend
from thresher.attention.backends.triton.order import sort_items
from thresher.attention.backends.triton.padding import clear_padding
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.widen import widen
from thresher.attention.call import Call
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.attention.workspace import Workspace
from thresher.bench.cases import planted
from thresher.dsa import Shard
from thresher.dsa import device as dsa_device
from thresher.dsa.backends.triton import writes
from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.plan import Plan
from thresher.dsa.backends.triton.slots import find_slots
from thresher.dsa.scorer import own_logits
from thresher.dsa.synthetic import Source
from thresher.paging import key_copy
from thresher.policy.rule import RULES, SAMPLED


def pretend_gpu(capability, launcher):
    """`launcher(function, grid)` then stands in for each `function[grid]`."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    triton.JITFunction.__getitem__ = launcher


def compile_only(function, grid):
    def launch(*args, **kwargs):
        kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
        assert kernel.metadata.enable_fp_fusion, kernel.name
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}))

    return launch


def skip_softmax(head_dim):
    problem = planted([(300, 600), (1, 600)], head_dim=int(head_dim))
    copied = replace(problem.kv, key_copy=key_copy.empty(problem.kv.k, 2))
    q, kv, thresholds = problem.q, problem.kv, Thresholds(torch.zeros(1, 32))
    backend.Backend.obstacle = lambda _: None
    layers = [Skipping(), Skipping(thresholds, thresholds)]
    for rule in RULES.values():
        attention = SparseAttention.for_batch(
            q, kv, problem.batch, rule, layers.__getitem__, backend="triton"
        )
        for layer in range(2):
            attention.attend(layer, q, kv, torch.empty_like(q), Softmax(0.1), TileStats())
        if rule is SAMPLED and head_dim == "64":  # and what the calls above leave out
            call, part = Call(q, kv, q, *[None] * 4), Pass(0, 1, 1)
            space = Workspace(replace(attention._kernels.space.sizes, hopper=True), q.device)
            sort_items(call, space, part, 132, cuts=True)
            widen(q.to(torch.float8_e4m3fn), torch.ones(8), q.dtype)
            clear_padding(q, problem.batch, 600)
        if rule is SAMPLED:
            attention.attend(1, q, copied, torch.empty_like(q), Softmax(0.1))


def dsa():
    source = Source(2, 1, 128, torch.device("cpu"))
    batch, cache, slots = source.batch(), source.index_cache(), torch.zeros(2, dtype=torch.int64)
    q = torch.zeros(2, 64, 128, dtype=torch.bfloat16)
    q, weights = writes.quantise_queries(q, torch.zeros(2, 64))
    plan = Plan(2, 64, Shard(), 1 << 20, source.device)
    plan.fill(batch, 2, 128)
    own_logits(q, weights, cache, plan, range(2))
    gather_keys(cache, batch.page_table[0], batch.kv_lens, 128)
    rows = source.mla_queries(16)
    writes.write_index_keys(cache, slots, rows[:, 0, :128])
    listed = find_slots(source.positions(2048), batch.page_table, plan.requests, 64, Shard())
    dsa_device.multiprocessors = lambda _: 100
    for cache in map(source.mla_cache, (False, True)):
        writes.write_latents(cache, slots, rows[:, 0])
        dsa_device.sparse_mla(rows.split([512, 64], -1), cache, *listed, 0.1)


if __name__ == "__main__":
    capability, family, *arguments = sys.argv[1:]
    pretend_gpu(int(capability), compile_only)
    {"skip": skip_softmax, "dsa": dsa}[family](*arguments)
