"""Launches the kernels that write the key copy and screen from it."""

import torch
from torch import Tensor

from thresher.attention.backends.params import SIZES, cache_params, params
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Build, kernel
from thresher.integers import cdiv
from thresher.paging.cache import PagedKV

STORE_THREADS, LANES_PER_KEY = 128, 4
# By head size, as measured fastest.
VOTE = {
    64: {"WARPS": 5, "CTAS_PER_SM": 3},
    128: {"WARPS": 6, "CTAS_PER_SM": 2},
    256: {"WARPS": 4, "CTAS_PER_SM": 2},
}


def store_build(head_dim: int, bf16: bool, bits: int, fp8: bool = False) -> Build:
    defines = SIZES | {
        "HEAD_DIM": head_dim,
        "BF16": bf16,
        "THREADS": STORE_THREADS,
        "COPY_BITS": bits,
        "FP8": fp8,
    }
    return Build(__package__, "store", defines, STORE_THREADS, 0, starts_early=True)


def vote_build(head_dim: int, bf16: bool, softcap: bool, halves: int) -> Build:
    defines = SIZES | {"HEAD_DIM": head_dim, "BF16": bf16, "SOFTCAP": softcap, "HALVES": halves}
    defines |= VOTE[head_dim] | {"COPY_BITS": 4}
    return Build(__package__, "vote", defines, 32 * VOTE[head_dim]["WARPS"], 0)


def write(kv: PagedKV, slots: Tensor, keys: Tensor, values: Tensor | None) -> Launch | None:
    """See `backends.Writer`. With `values`, all rows must be 16-byte aligned."""
    if not (count := min(keys.shape[0], slots.shape[0])):
        return None
    _, heads, head_dim = keys.shape
    new_k, new_v = keys.stride(), (keys if values is None else values).stride()
    arguments = cache_params(kv) | {
        "keys": keys,
        "values": values,
        "slots": slots,
        "keys_token_stride": new_k[0],
        "keys_head_stride": new_k[1],
        "values_token_stride": new_v[0],
        "values_head_stride": new_v[1],
        "num_tokens": count,
        "num_heads": heads,
    }
    variant = head_dim, keys.dtype is torch.bfloat16, kv.copy_bits, kv.k_scale is not None
    store = kernel(keys.get_device(), store_build, *variant)
    return store.launch(cdiv(LANES_PER_KEY * count * heads, STORE_THREADS), arguments)


def vote(call: Call, space: Workspace, scores: Tensor | None) -> Launch:
    """Fills `listed` and its counts, and the tiles' scores by request if given their table."""
    q, rows = call.q, call.group * space.sizes.routing.max_decode_rows
    variant = call.head_dim, q.dtype is torch.bfloat16, bool(call.softmax.softcap), 1 + (rows > 8)
    ctas = VOTE[call.head_dim]["CTAS_PER_SM"] * multiprocessors(q.device)
    arguments = params(call, space, call.skipping.decode, scores=scores)
    return kernel(q.get_device(), vote_build, *variant).launch(ctas, arguments)
