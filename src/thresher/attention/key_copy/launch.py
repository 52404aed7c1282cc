"""Launches the kernels that write the sketch and screen from it."""

import struct

import torch
from torch import Tensor

from thresher.attention.backends.triton.call import Call
from thresher.attention.options import Thresholds
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Build, addresses, kernel
from thresher.integers import cdiv
from thresher.paging.cache import PagedKV
from thresher.policy import rule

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


class Writer:
    """Writes into one sketched cache, at little cost to the host. It keeps no tensor alive."""

    def __init__(self, kv: PagedKV) -> None:
        assert kv.sketch is not None
        k, v, self._heads = kv.k, kv.v, kv.num_kv_heads
        self._kernel = kernel(k.get_device(), store_build, k.shape[3], k.dtype is torch.bfloat16)
        self._cache = struct.pack(
            "10q2i",
            *(k.data_ptr(), *k.stride()[:3], v.data_ptr(), *v.stride()[:3]),
            *(kv.sketch.data_ptr(), kv.sketch.stride(0), self._heads, kv.page_size),
        )

    def __call__(self, slots: Tensor, keys: Tensor, values: Tensor | None = None) -> None:
        """See `paging.sketch.write`; `slots` are int64. With `values`, it also fills the pages,
        and all rows must be 16-byte aligned."""
        if count := min(keys.shape[0], slots.shape[0]):
            rows = (0, 0, 0, 0) if values is None else (values.data_ptr(), 0, *values.stride()[:2])
            new = keys.data_ptr(), 0, *keys.stride()[:2], *rows, slots.data_ptr(), count
            blocks = cdiv(4 * count * self._heads, STORE_THREADS)
            self._kernel.launch(blocks, struct.pack("10q", *new) + self._cache)


def vote(call: Call, thresholds: Thresholds, weights: Tensor | None) -> Launch:
    """Fills Plan.listed and its counts, and tile weights by request into `weights` if given."""
    q, plan, table, sketch = call.q, call.plan, call.batch.page_table, call.kv.sketch
    assert sketch is not None
    max_rows, head_dim = plan.routing.max_decode_rows, q.shape[2]
    params = struct.pack(
        "10Q4q6i2f",
        *addresses(plan.splits, plan.num_splits, table, q, sketch, thresholds.table, weights),
        *addresses(plan.listed, plan.listed_counts, plan.arrivals),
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
    blocks = VOTE[head_dim]["BLOCKS_PER_SM"] * multiprocessors(q.device)
    return kernel(q.get_device(), vote_build, head_dim, *variant).launch(blocks, params)
