"""Launches the CUDA kernels. No variant depends on a length."""

import torch
from torch import Tensor

from thresher.attention.softmax import LOG2_E
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan, group_tokens
from thresher.dsa.caches import GROUP, INDEX_BYTES
from thresher.gpu.devices import is_hopper, multiprocessors
from thresher.gpu.runtime import Build, kernel, tensor_map
from thresher.integers import cdiv, next_power_of_2

TOPK_CAPACITY = 8192
MAX_K = TOPK_CAPACITY // 2
CLUSTERS = {8: 8, 4: 24, 2: 64}
"""CTAs per row of top-k, and the most rows for which a Hopper runs all those clusters at once."""

INDEXER_STAGES = 18
INDEXER_HEADS = (32, 64)
SLAB_ROW_BYTES = 128


def _build(name: str, threads: int, shared_bytes: int, **defines: int) -> Build:
    defines |= {"SHARED_BYTES": shared_bytes, "BF16": True}
    return Build(__package__, name, defines, threads, shared_bytes)


def topk_build(clustered: bool) -> Build:
    """Without clusters two CTAs share a multiprocessor, and one sorts while the other reads."""
    threads = 1024 if clustered else 512
    sizes = {"THREADS": threads, "CAPACITY": TOPK_CAPACITY, "CLUSTERED": clustered}
    return _build("topk", threads, 8 * TOPK_CAPACITY + 8 * threads + 256, **sizes)


def indexer_build(heads: int) -> Build:
    tokens = group_tokens(heads)
    shared_bytes = tokens * heads * GROUP + INDEXER_STAGES * TILE_KEYS * INDEX_BYTES + 1024
    sizes = {"HEADS": heads, "GROUP_TOKENS": tokens, "K_STAGES": INDEXER_STAGES}
    return _build("indexer", 3 * 128 + 32, shared_bytes, **sizes)


def mla_build(heads: int, fp8: bool, page_size: int) -> Build:
    shared_bytes = 9 * SLAB_ROW_BYTES * (2 * TILE_KEYS + heads) + 2048
    return _build("mla", 3 * 128, shared_bytes, HEADS=heads, FP8=fp8, PAGE_SIZE=page_size)


def _aligned(tensor: Tensor) -> bool:
    steps = (stride * tensor.itemsize for stride in tensor.stride()[:-1])
    return not any(step % 16 for step in (tensor.data_ptr(), *steps))


def topk(
    scores: Tensor,
    indices: Tensor,
    *,
    lengths: Tensor | None = None,
    labels: Tensor | None = None,
    best_scores: Tensor | None = None,
    counter: Tensor | None = None,
) -> None:
    """See `selection.fill_best`."""
    params = {
        "scores": scores,
        "lengths": lengths,
        "labels": labels,
        "indices": indices,
        "best": best_scores,
        "counter": counter,
        "stride": scores.stride(0),
        "indices_stride": indices.stride(0),
        "width": scores.shape[1],
        "k": indices.shape[1],
    }
    rows, device = len(indices), scores.device
    if is_hopper(device) and rows <= multiprocessors(device):
        cluster = next((size for size, most in CLUSTERS.items() if rows <= most), 1)
        kernel(device.index, topk_build, True).launch(rows * cluster, params, cluster)
    else:
        kernel(device.index, topk_build, False).launch(rows, params)


def takes_indexer(q: Tensor, weights: Tensor, cache: Tensor) -> bool:
    fits = q.shape[1] in INDEXER_HEADS and cache.shape[1] == TILE_KEYS
    return is_hopper(q.device) and fits and all(map(_aligned, (q, weights, cache.flatten(1))))


def index_logits(
    q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, rows: range, logits: Tensor
) -> None:
    # The copy engine moves bytes, so pairs of them are described as its 16-bit elements.
    values = cache.flatten(1)[:, : TILE_KEYS * GROUP].view(torch.int16)
    params = {
        "q": tensor_map(q.view(torch.int16).view(1, -1, 1, GROUP // 2), 128),
        "k": tensor_map(values.unflatten(1, (TILE_KEYS, 1, -1)), TILE_KEYS),
        "cache": cache,
        "weights": weights,
        "page_table": plan.page_table,
        "requests": plan.requests,
        "sizes": plan.sizes,
        "starts": plan.starts,
        "logits": logits,
        "table_stride": plan.page_table.stride(0),
        "page_stride": cache.stride(0),
        "logits_stride": logits.stride(0),
        "first_token": rows.start,
        "end_token": rows.stop,
    }
    kernel(q.get_device(), indexer_build, q.shape[1]).launch(multiprocessors(q.device), params)


def takes_mla(latent: Tensor, rope: Tensor, cache: Tensor) -> bool:
    fits = latent.dtype == torch.bfloat16 and cache.dtype in (torch.bfloat16, torch.uint8)
    return is_hopper(cache.device) and fits and all(map(_aligned, (latent, rope, cache)))


def mla_heads(num_heads: int) -> int:
    """The heads of a CTA."""
    return min(max(next_power_of_2(num_heads), 8), 64)


def sparse_mla(
    q: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fills `out` and `lse`, whose first axis splits each token's slots."""
    splits, num_tokens, num_heads = lse.shape
    latent, rope = q
    params = {
        "q_latent": latent,
        "q_rope": rope,
        "cache": cache,
        "slots": slots,
        "lengths": lengths,
        "out": out,
        "lse": lse,
        "latent_token_stride": latent.stride(0),
        "latent_head_stride": latent.stride(1),
        "rope_token_stride": rope.stride(0),
        "rope_head_stride": rope.stride(1),
        "page_stride": cache.stride(0) * cache.itemsize,
        "num_tokens": num_tokens,
        "num_heads": num_heads,
        "width": slots.stride(0),
        "splits": splits,
        "scale": scale * LOG2_E,
    }
    heads = mla_heads(num_heads)
    mla = kernel(cache.get_device(), mla_build, heads, cache.dtype == torch.uint8, cache.shape[1])
    mla.launch(splits * num_tokens * cdiv(num_heads, heads), params)
