"""Builds and launches Hopper's kernels. Each has a persistent grid."""

from typing import Any

import torch
from torch import Tensor

from thresher.attention.backends.key_copy.launch import vote
from thresher.attention.backends.params import SIZES, params
from thresher.attention.backends.triton import screened as triton_screened
from thresher.attention.backends.triton.order import sort_items
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Build, kernel, tensor_map
from thresher.paging.cache import PAGE_MULTIPLE
from thresher.policy import rule
from thresher.policy.routing import MAX_DECODE_ROWS
from thresher.policy.rule import Phase
from thresher.policy.workspace import HOPPER_DECODE_CTAS

CONTROL_BYTES = 1024
"""Shared memory for barriers and the like, after a kernel's buffers."""

# By head size, as measured fastest within a multiprocessor's 227 KiB of shared memory.
ATTEND = {
    64: {"STEP_KEYS": 128, "Q_STAGES": 2, "K_STAGES": 4, "V_STAGES": 4},
    128: {"STEP_KEYS": 128, "Q_STAGES": 2, "K_STAGES": 3, "V_STAGES": 2},
    256: {"STEP_KEYS": 64, "Q_STAGES": 1, "K_STAGES": 2, "V_STAGES": 2},
}
SCREEN = {
    64: {"WARPS": 16, "K_STAGES": 6, "SEGMENT_TILES": 32},
    128: {"WARPS": 16, "K_STAGES": 4, "SEGMENT_TILES": 64},
    256: {"WARPS": 8, "K_STAGES": 3, "SEGMENT_TILES": 64},
}
DECODE_WARPS = {64: 4, 128: 4, 256: 2}
ATTEND_WARPS = 12


def builds(head_dim: int, dtype: torch.dtype, softcap: bool, stride: int) -> dict[str, Build]:
    """By the name of the kernel and its source."""
    common = SIZES | {"HEAD_DIM": head_dim, "BF16": dtype is torch.bfloat16, "SOFTCAP": softcap}
    common |= {"CONTROL_BYTES": CONTROL_BYTES}

    def build(name: str, defines: dict[str, int], warps: int, buffered_rows: int) -> Build:
        shared_bytes = buffered_rows * head_dim * 2 + CONTROL_BYTES
        return Build(__package__, name, common | defines, 32 * warps, shared_bytes)

    a, s = ATTEND[head_dim], SCREEN[head_dim]
    d = {"WARPS": DECODE_WARPS[head_dim], "CTAS_PER_SM": HOPPER_DECODE_CTAS[head_dim]}
    apart = {"APART": stride == rule.BLOCK_PROBES}
    keys = (a["K_STAGES"] + a["V_STAGES"]) * a["STEP_KEYS"]
    return {
        "attend": build("attend", a, ATTEND_WARPS, a["Q_STAGES"] * rule.BLOCK_ROWS + keys),
        "screen": build("screen", s | apart, s["WARPS"] + 1, s["K_STAGES"] * 2 * rule.TILE_KEYS),
        "decode": build("decode", d, d["WARPS"], d["WARPS"] * rule.TILE_KEYS),
        "listed": build("listed", d, d["WARPS"], d["WARPS"] * rule.TILE_KEYS),
    }


def _build(name: str, head_dim: int, dtype: torch.dtype, softcap: bool, stride: int) -> Build:
    return builds(head_dim, dtype, softcap, stride)[name]


def _launch(name: str, call: Call, space: Workspace, ctas: int, **own: Any) -> Launch:
    q, kv = call.q, call.kv
    maps = {"k_map": tensor_map(kv.k, PAGE_MULTIPLE), "v_map": tensor_map(kv.v, PAGE_MULTIPLE)}
    variant = name, q.shape[2], q.dtype, bool(call.softmax.softcap), space.sizes.rule.query_stride
    arguments = params(call, space, **own) | maps
    return kernel(q.get_device(), _build, *variant).launch(ctas, arguments)


def screen(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    ctas = multiprocessors(space.device)
    return [
        triton_screened.seed(call, space, part),
        _launch("screen", call, space, ctas, first_block=part.first_block),
    ]


def attend(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    ctas, q_map = multiprocessors(space.device), tensor_map(call.q[None], rule.BLOCK_ROWS)
    return [
        sort_items(call, space, part, ctas),
        _launch("attend", call, space, ctas, q_map=q_map, first_block=part.first_block),
    ]


def decode(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    """Under the `screened` rule."""
    sizes, thresholds = space.sizes, call.skipping.decode
    if call.group * sizes.routing.max_decode_rows > MAX_DECODE_ROWS:
        return triton_screened.decode(call, space, scores)
    ctas = HOPPER_DECODE_CTAS[call.head_dim] * multiprocessors(space.device)
    counters = call.counters.get(Phase.DECODE)
    if thresholds is None or call.kv.key_copy is None:
        own = {"thresholds": thresholds, "scores": scores, "listed": None, "listed_counts": None}
        return [_launch("decode", call, space, ctas, counters=counters, **own)]
    # `partials` has a slot for each CTA and each list.
    ctas = min(ctas, sizes.target_splits * call.kv.num_kv_heads)
    return [
        vote(call, space, scores),
        _launch("listed", call, space, ctas, counters=counters, scores=None),
    ]
