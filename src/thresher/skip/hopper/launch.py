"""Hopper's versions of `kernels.screen.sampled` and `kernels.attend.attend`."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.paging.cache import PAGE_MULTIPLE
from thresher.policy import rule
from thresher.skip.hopper.runtime import Kernel, TensorMap, tensor_map
from thresher.skip.kernels.call import Call, multiprocessors

CONTROL_BYTES = 1024
SEGMENT_TILES = 64


class Build(NamedTuple):
    """One variant of a kernel."""

    name: str
    defines: dict[str, int]
    threads: int
    shared_bytes: int


# Head size -> keys per step; buffers of Q, K and V; blocks per multiprocessor; ping-pong; lazy.
ATTEND = {64: (128, 2, 4, 4, 1, 1, 1, 1), 128: (128, 2, 3, 2, 1, 1, 1, 1), 256: (64, 1, 2, 2, 1, 1, 1, 1)}
# Head size -> computing warps; buffers of K.
SCREEN = {64: (16, 6), 128: (16, 4), 256: (8, 3)}


def builds(head_dim: int, dtype: torch.dtype, softcap: bool) -> dict[str, Build]:
    sizes = ("BLOCK_ROWS", "TILE_KEYS", "LOCAL_KEYS", "QUERY_STRIDE", "PROBE_ROWS")
    common = {name: getattr(rule, name) for name in sizes}
    common |= {"HEAD_DIM": head_dim, "BF16": dtype is torch.bfloat16, "SOFTCAP": softcap}
    common |= {"CONTROL_BYTES": CONTROL_BYTES}
    step, q, k, v, blocks, ping, lazy, split = ATTEND[head_dim]
    warps, stages = SCREEN[head_dim]
    attend = {"STEP_KEYS": step, "Q_STAGES": q, "K_STAGES": k, "V_STAGES": v}
    attend |= {"BLOCKS_PER_SM": blocks, "PING_PONG": ping, "LAZY_RESCALE": lazy, "SPLIT": split}
    screen = {"WARPS": warps, "K_STAGES": stages, "SEGMENT_TILES": SEGMENT_TILES}
    attend_bytes = (q * rule.BLOCK_ROWS + (k + v) * step) * head_dim * 2 + CONTROL_BYTES
    screen_bytes = stages * 128 * head_dim * 2 + CONTROL_BYTES
    return {
        "attend": Build("attend", common | attend, 384, attend_bytes),
        "screen": Build("screen", common | screen, 32 * warps + 32, screen_bytes),
    }


@cache
def _kernel(name: str, head_dim: int, dtype: torch.dtype, softcap: bool, _device: int) -> Kernel:
    return Kernel(*builds(head_dim, dtype, softcap)[name])


def _launch(name: str, call: Call, grid: tuple[int, int, int], params: ctypes.Structure) -> None:
    q = call.q
    _kernel(name, q.shape[2], q.dtype, bool(call.scoring.softcap), q.get_device()).launch(
        grid, params
    )


def _params(maps: int, pointers: int) -> type[ctypes.Structure]:
    """The layout of `Params` in both sources."""
    types = [TensorMap] * maps + [ctypes.c_void_p] * pointers + [ctypes.c_int64] * 3
    types += [ctypes.c_int32] * 6 + [ctypes.c_float] * 2
    fields = [(f"field{number}", kind) for number, kind in enumerate(types)]
    return type("Params", (ctypes.Structure,), {"_fields_": fields})


_ScreenParams, _AttendParams = _params(maps=1, pointers=8), _params(maps=3, pointers=8)


def _scalars(call: Call, rows: Tensor, first_block: int) -> tuple[float, ...]:
    return (
        call.batch.page_table.stride(0),
        *rows.stride()[:2],
        first_block,
        call.plan.pass_blocks,
        call.num_q_heads,
        call.group,
        call.kv.page_size,
        call.plan.capacity.max_tiles,
        *call.scoring.base2,
    )


def sampled(call: Call, first_block: int, max_probes: int) -> None:
    plan = call.plan
    tensors = plan.blocks, plan.probes, plan.num_probes, call.batch.page_table, plan.next_item
    params = _ScreenParams(
        tensor_map(call.kv.k, PAGE_MULTIPLE),
        *(tensor.data_ptr() for tensor in (*tensors, call.q, plan.seeds, plan.weights)),
        *_scalars(call, call.q, first_block),
    )
    _launch("screen", call, (multiprocessors(plan.device), 1, 1), params)


def attend(call: Call, out: Tensor, first_block: int, max_blocks: int) -> None:
    plan, sinks = call.plan, call.scoring.sinks
    tensors = plan.blocks, plan.num_blocks, call.batch.page_table, plan.lists, plan.counts
    params = _AttendParams(
        tensor_map(call.q[None], rule.BLOCK_ROWS),
        tensor_map(call.kv.k, PAGE_MULTIPLE),
        tensor_map(call.kv.v, PAGE_MULTIPLE),
        *(tensor.data_ptr() for tensor in (*tensors, plan.next_item)),
        None if sinks is None else sinks.data_ptr(),
        out.data_ptr(),
        *_scalars(call, out, first_block),
    )
    resident = multiprocessors(plan.device) * ATTEND[call.q.shape[2]][4]
    _launch("attend", call, (min(resident, max_blocks * call.num_q_heads), 1, 1), params)
