"""The indexer's logits from the paged cache, and a request's keys gathered in a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.dsa import caches
from thresher.dsa.backends.triton.fp8 import decode
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan, first_above
from thresher.dsa.backends.triton.writes import GROUP, index_places
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import FUSED
from thresher.integers import next_power_of_2


@triton.jit
def _load_keys(
    cache: tl.tensor,
    page_stride: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    length: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tuple:
    page = tl.load(pages + keys // PAGE, keys < length, -1)
    values, scales = index_places(cache, page_stride, page, keys % PAGE, PAGE)
    return tl.load(values, (page >= 0)[:, None], 0), tl.load(scales, page >= 0, 0.0)


@triton.jit(
    do_not_specialize=["table_stride", "first_token", "end_token"],
    do_not_specialize_on_alignment=["page_table"],
)
def _index_logits(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    visible: tl.tensor,
    sizes: tl.tensor,
    starts: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.load(starts + first_token)
    total = tl.load(starts + end_token) - first
    work = first + total * tl.program_id(0) // tl.num_programs(0)
    end = first + total * (tl.program_id(0) + 1) // tl.num_programs(0)
    heads = tl.arange(0, COLUMNS)
    while work < end:
        leader = first_above(starts + 1, first_token, end_token - first_token, work).to(tl.int64)
        start, stop = tl.load(starts + leader), tl.minimum(end, tl.load(starts + leader + 1))
        last = leader + tl.load(sizes + leader) - 1
        pages = page_table + tl.load(requests + leader).to(tl.int64) * table_stride
        length = tl.minimum(tl.load(visible + last), (stop - start) * TILE)
        for key in range((work - start) * TILE, length, 2 * TILE):
            keys = key + tl.arange(0, 2 * TILE)
            codes, scales = _load_keys(cache, page_stride, pages, keys, length, PAGE)
            tile = decode(codes)
            for token in range(leader, last + 1):
                rows, real = token * HEADS + heads, heads < HEADS
                places = rows[None, :] * GROUP + tl.arange(0, GROUP)[:, None]
                scores = tl.dot(tile, decode(tl.load(q + places, real[None, :], 0)))
                total_score = tl.sum(tl.maximum(scores, 0.0) * tl.load(weights + rows, real, 0), 1)
                line = logits + (token - first_token) * logits_stride
                tl.store(line + keys, total_score * 65536.0 * scales, keys < length)
        work = stop


@triton.jit(do_not_specialize_on_alignment=["pages", "length"])
def _gather(
    cache: tl.tensor,
    page_stride: tl.tensor,
    pages: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    keys = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    codes, factors = _load_keys(cache, page_stride, pages, keys, tl.load(length), PAGE)
    tl.store(values + keys[:, None] * GROUP + tl.arange(0, GROUP)[None, :], codes)
    tl.store(scales + keys, factors)


def index_logits(
    q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, rows: range, logits: Tensor
) -> None:
    """Fills what each of `rows` sees of its line in `logits`."""
    heads = q.shape[1]
    _index_logits[(4 * multiprocessors(q.device),)](
        q.view(torch.uint8),
        weights,
        cache,
        cache.stride(0),
        plan.page_table,
        plan.page_table.stride(0),
        plan.requests,
        plan.visible,
        plan.sizes,
        plan.starts,
        logits,
        logits.stride(0),
        rows.start,
        rows.stop,
        heads,
        max(16, next_power_of_2(heads)),
        cache.shape[1],
        TILE_KEYS,
        num_stages=2,
        **FUSED,
    )


def gather_keys(cache: Tensor, pages: Tensor, length: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A request's first `length[0]` keys and their scales, padded with zeros to `width`."""
    values = cache.new_empty((width, caches.GROUP))
    scales = cache.new_empty(width, dtype=torch.float32)
    _gather[(width // TILE_KEYS,)](
        cache, cache.stride(0), pages, length, values, scales, cache.shape[1], TILE_KEYS, **FUSED
    )
    return values.view(caches.FP8), scales
