"""Hopper's versions of the sampled screen, of attend and of decode in `skip.kernels`."""

import struct

import torch
from torch import Tensor

from thresher.attention.backends.triton.call import Call
from thresher.attention.backends.triton.order import sort_items
from thresher.attention.options import Thresholds
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Build, addresses, kernel, tensor_map
from thresher.paging.cache import PAGE_MULTIPLE
from thresher.policy import rule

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
DECODE = {
    64: {"WARPS": 4, "BLOCKS_PER_SM": 3},
    128: {"WARPS": 4, "BLOCKS_PER_SM": 2},
    256: {"WARPS": 2, "BLOCKS_PER_SM": 3},
}


def builds(head_dim: int, dtype: torch.dtype, softcap: bool, stride: int) -> dict[str, Build]:
    """By the name of the kernel and its source."""
    sizes = "BLOCK_ROWS", "TILE_KEYS", "LOCAL_KEYS", "BLOCK_PROBES", "PROBE_ROWS", "LENGTH_STEP"
    common = {name: getattr(rule, name) for name in sizes}
    common |= {"HEAD_DIM": head_dim, "BF16": dtype is torch.bfloat16, "SOFTCAP": softcap}
    common |= {"CONTROL_BYTES": CONTROL_BYTES}

    def build(name: str, defines: dict[str, int], warps: int, buffered_rows: int) -> Build:
        shared_bytes = buffered_rows * head_dim * 2 + CONTROL_BYTES
        return Build(__package__, name, common | defines, 32 * warps, shared_bytes)

    a, s, d = ATTEND[head_dim], SCREEN[head_dim], DECODE[head_dim]
    apart = {"APART": stride == rule.BLOCK_PROBES}
    keys = (a["K_STAGES"] + a["V_STAGES"]) * a["STEP_KEYS"]
    return {
        "attend": build("attend", a, 12, a["Q_STAGES"] * rule.BLOCK_ROWS + keys),
        "screen": build("screen", s | apart, s["WARPS"] + 1, s["K_STAGES"] * 2 * rule.TILE_KEYS),
        "decode": build("decode", d, d["WARPS"], d["WARPS"] * rule.TILE_KEYS),
        "listed": build("listed", d, d["WARPS"], d["WARPS"] * rule.TILE_KEYS),
    }


def _build(name: str, head_dim: int, dtype: torch.dtype, softcap: bool, stride: int) -> Build:
    return builds(head_dim, dtype, softcap, stride)[name]


def _launch(
    name: str,
    call: Call,
    blocks: int,
    maps: list[bytes],
    tensors: list[Tensor | None],
    strides: tuple[int, ...],
    own: tuple[int, int],
    query_stride: int = rule.DEFAULT_STRIDE,
) -> Launch:
    """Launches a persistent grid. `own` are the two integers that differ between kernels."""
    q, strides = call.q, (call.batch.page_table.stride(0), *strides)
    params = b"".join(maps) + struct.pack(
        f"{len(tensors)}Q{len(strides)}q6i2f",  # the layout of `Params` in every source
        *addresses(*tensors),
        *strides,
        *own,
        call.num_q_heads,
        call.group,
        call.kv.page_size,
        call.plan.capacity.max_tiles,
        *call.scoring.base2,
    )
    variant = name, q.shape[2], q.dtype, bool(call.scoring.softcap), query_stride
    return kernel(q.get_device(), _build, *variant).launch(blocks, params)


def _cache_maps(call: Call) -> list[bytes]:
    return [tensor_map(call.kv.k, PAGE_MULTIPLE), tensor_map(call.kv.v, PAGE_MULTIPLE)]


def sampled(call: Call, first_block: int) -> Launch:
    plan, maps = call.plan, [tensor_map(call.kv.k, PAGE_MULTIPLE)]
    tensors: list[Tensor | None] = [plan.blocks, plan.probes, plan.num_probes]
    tensors += [call.batch.page_table, plan.next_item, call.q, plan.seeds, plan.weights]
    blocks, own = multiprocessors(plan.device), (first_block, plan.pass_blocks)
    strides = call.q.stride()[:2]
    return _launch("screen", call, blocks, maps, tensors, strides, own, plan.routing.query_stride)


def attend(call: Call, out: Tensor, first_block: int) -> list[Launch]:
    plan, maps = call.plan, [tensor_map(call.q[None], rule.BLOCK_ROWS), *_cache_maps(call)]
    tensors: list[Tensor | None] = [plan.blocks, plan.num_blocks, call.batch.page_table]
    tensors += [plan.lists, plan.counts, plan.order, plan.next_item, call.scoring.sinks, out]
    blocks, own = multiprocessors(plan.device), (first_block, plan.pass_blocks)
    return [
        sort_items(call, first_block, blocks),
        _launch("attend", call, blocks, maps, tensors, out.stride()[:2], own),
    ]


def decode(
    call: Call,
    out: Tensor,
    thresholds: Thresholds | None,
    counters: Tensor | None,
    weights: Tensor | None,
    listed: Tensor | None,
) -> Launch:
    plan, table = call.plan, thresholds.table if thresholds else None
    tensors: list[Tensor | None] = [plan.splits, plan.num_splits, call.batch.page_table, call.q]
    tensors += [plan.partials, plan.arrivals, table, listed]
    tensors += [None if listed is None else plan.listed_counts]
    tensors += [call.scoring.sinks, counters, weights, out]
    blocks = DECODE[call.q.shape[2]]["BLOCKS_PER_SM"] * multiprocessors(plan.device)
    if listed is not None:  # Plan.partials has a slot for each block and each list
        blocks = min(blocks, plan.target_splits * call.kv.num_kv_heads)
    return _launch(
        "decode" if listed is None else "listed",
        call,
        blocks,
        _cache_maps(call),
        tensors,
        (*call.q.stride()[:2], *out.stride()[:2]),
        (0 if table is None else len(table), plan.routing.max_decode_rows),
    )
