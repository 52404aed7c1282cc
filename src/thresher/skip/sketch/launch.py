"""Launches the kernels that write the sketch and screen from it."""

import struct
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Build, Kernel, addresses
from thresher.integers import cdiv
from thresher.policy import rule
from thresher.skip.kernels.call import Call
from thresher.skip.options import Thresholds

STORE_THREADS = 128
# By head size, as measured fastest.
VOTE = {
    64: {"WARPS": 5, "BLOCKS_PER_SM": 3},
    128: {"WARPS": 6, "BLOCKS_PER_SM": 2},
    256: {"WARPS": 4, "BLOCKS_PER_SM": 2},
}


def store_build(head_dim: int, bf16: bool) -> Build:
    defines = {"HEAD_DIM": head_dim, "BF16": bf16, "THREADS": STORE_THREADS}
    return Build(__package__, "store", defines, STORE_THREADS, 0)


def vote_build(head_dim: int, bf16: bool, softcap: bool, halves: int) -> Build:
    defines = {name: getattr(rule, name) for name in ("TILE_KEYS", "LOCAL_KEYS", "LENGTH_STEP")}
    defines |= {"HEAD_DIM": head_dim, "BF16": bf16, "SOFTCAP": softcap, "HALVES": halves}
    return Build(__package__, "vote", defines | VOTE[head_dim], 32 * VOTE[head_dim]["WARPS"], 0)


@cache
def _kernel(_device: int, build: Callable[..., Build], *variant: int) -> Kernel:
    return Kernel(build(*variant))


def write(sketch: Tensor, page_size: int, slots: Tensor, keys: Tensor) -> None:
    """See `paging.sketch.write`. `slots` are int64."""
    (count, heads, head_dim), strides = keys.shape, keys.stride()
    if count := min(count, len(slots)):
        params = struct.pack(
            "3Q3q3i",
            *addresses(keys, slots, sketch),
            *strides[:2],
            sketch.stride(0),
            count,
            heads,
            page_size,
        )
        kernel = _kernel(keys.get_device(), store_build, head_dim, keys.dtype is torch.bfloat16)
        kernel.launch(cdiv(4 * count * heads, STORE_THREADS), params)


def vote(call: Call, thresholds: Thresholds, weights: Tensor | None) -> Launch:
    """Fills Plan.listed, and tile weights by request into `weights` if given."""
    q, plan, table, sketch = call.q, call.plan, call.batch.page_table, call.kv.sketch
    assert sketch is not None
    max_rows, head_dim = plan.routing.max_decode_rows, q.shape[2]
    params = struct.pack(
        "8Q4q6i2f",
        *addresses(
            plan.splits, plan.num_splits, table, q, sketch, thresholds.table, weights, plan.listed
        ),
        table.stride(0),
        *q.stride()[:2],
        sketch.stride(0),
        len(thresholds.table),
        max_rows,
        call.num_q_heads,
        call.group,
        call.kv.page_size,
        plan.capacity.max_tiles,
        *call.scoring.base2,
    )
    variant = q.dtype is torch.bfloat16, bool(call.scoring.softcap), 1 + (call.group * max_rows > 8)
    kernel = _kernel(q.get_device(), vote_build, head_dim, *variant)
    return kernel.launch(VOTE[head_dim]["BLOCKS_PER_SM"] * multiprocessors(q.device), params)
