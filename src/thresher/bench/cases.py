"""Attention problems with a known share of negligible tiles, for benchmarks and tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from thresher.integers import cdiv
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV

PLANTED_KEYS = 128
PLANTED_GAP = 22.0
"""A planted run of keys scores this many nats under the others."""


@dataclass(frozen=True)
class Problem:
    q: Tensor
    kv: PagedKV
    batch: RaggedBatch

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The positional arguments of `paged_attention`."""
        batch = self.batch
        return self.q, self.kv.k, self.kv.v, batch.page_table, batch.cu_seqlens_q, batch.kv_lens


def paged(
    q: Tensor,
    keys_and_values: Sequence[Tensor],
    q_lens: Sequence[int],
    *,
    page_size: int = 16,
    heads_first: bool = False,
    seed: int = 0,
) -> Problem:
    """Scatters each request's `[kv_len, num_kv_heads, 2 * head_dim]` over shuffled pages.

    The cache is laid out as vLLM's: K and V are strided views of one tensor, whose pages hold
    tokens first or `heads_first`. Unused slots, and the page that pads the table, hold NaN.
    """
    _, num_kv_heads, width = keys_and_values[0].shape
    counts = [cdiv(len(rows), page_size) for rows in keys_and_values]
    shape = (num_kv_heads, page_size) if heads_first else (page_size, num_kv_heads)
    cache = q.new_full((sum(counts) + 1, *shape, width), torch.nan)
    cache = cache.transpose(1, 2) if heads_first else cache
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(seed)) + 1
    table = torch.zeros(len(counts), max(*counts, 1), dtype=torch.int32, device=q.device)
    for row, pages, rows in zip(table, order.split(counts), keys_and_values, strict=True):
        row[: len(pages)] = pages
        positions = torch.arange(len(rows), device=q.device)
        cache[row[positions // page_size].long(), positions % page_size] = rows
    batch = RaggedBatch(
        table,
        table.new_tensor([0, *accumulate(q_lens)]),
        table.new_tensor([len(rows) for rows in keys_and_values]),
    )
    return Problem(q, PagedKV(*cache.chunk(2, -1)), batch)


def in_fp8(problem: Problem, k_scale: Tensor, v_scale: Tensor) -> Problem:
    """With the cache divided by these scales, `[num_kv_heads]`, and its layout kept."""
    k, v = problem.kv.k, problem.kv.v
    both = torch.empty_strided(
        (*k.shape[:3], 2 * k.shape[3]), k.stride(), dtype=torch.float8_e4m3fn, device=k.device
    )
    new_k, new_v = both.chunk(2, -1)
    kv = PagedKV(new_k, new_v, k_scale, v_scale)
    kv.k.copy_(k / k_scale[:, None])
    kv.v.copy_(v / v_scale[:, None])
    return Problem(problem.q, kv, problem.batch)


def planted(
    lengths: Sequence[tuple[int, int]],
    *,
    sparsity: float = 0.0,
    num_q_heads: int = 32,
    num_kv_heads: int = 8,
    head_dim: int = 128,
    page_size: int = 16,
    heads_first: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Problem:
    """Gaussian requests of (new tokens, all tokens), for the default softmax scale.

    Per KV head, a random share `sparsity` of the runs of 128 keys is negligible, never the first.
    """
    generator = torch.Generator(device).manual_seed(seed)
    size = (PLANTED_GAP * head_dim**0.5) ** 0.5
    q_lens = [q_len for q_len, _ in lengths]
    shape = sum(q_lens), num_q_heads, head_dim
    q = torch.randn(shape, generator=generator, dtype=dtype, device=device)
    q[..., 0] = size
    requests = []
    for _, kv_len in lengths:
        shape = kv_len, num_kv_heads, 2 * head_dim
        rows = torch.randn(shape, generator=generator, dtype=dtype, device=device)
        runs = cdiv(kv_len, PLANTED_KEYS)
        draws = torch.rand(runs, num_kv_heads, generator=generator, device=device)
        cold = (draws.argsort(0) + 0.5) < sparsity * runs
        cold[:1] = False
        rows[..., 0] = cold.repeat_interleave(PLANTED_KEYS, 0)[:kv_len] * -size
        requests.append(rows)
    return paged(q, requests, q_lens, page_size=page_size, heads_first=heads_first, seed=seed)
