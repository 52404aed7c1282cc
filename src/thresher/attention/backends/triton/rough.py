"""The logits that the `sampled` rule scores decode's keys by, from the key copy if any."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.tiles import INF, load_tile, to_logits
from thresher.paging import key_copy
from thresher.policy import rule

BOX = tl.constexpr(key_copy.BOX)
QUERY_LEVELS = tl.constexpr(float(rule.QUERY_LEVELS))
SMALLEST = tl.constexpr(2.0**-14)
ROUNDER = tl.constexpr(1.5 * 2**23)
"""Added to a float32 and taken off again, it leaves the nearest integer."""


@triton.jit
def rounded_queries(
    q: tl.tensor,
    q_strides: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Queries as integers, in the order of the key copy's low nibbles and of its high ones, and
    each row's unit and sum. `layout.cuh` has that order."""
    byte = tl.arange(0, HEAD_DIM // 2)
    lane, word, place = byte // (HEAD_DIM // 8), byte % (HEAD_DIM // 8) // 4, byte % 4
    dims = 32 * word + 16 * (place % 2) + 2 * lane + place // 2
    rows = q + tokens.to(tl.int64) * q_strides[0] + heads.to(tl.int64) * q_strides[1]
    low = tl.load(rows[:, None] + dims[None, :], real[:, None], 0).to(tl.float32)
    high = tl.load(rows[:, None] + dims[None, :] + 8, real[:, None], 0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1), SMALLEST)
    factor, unit = tl.div_rn(QUERY_LEVELS, largest)[:, None], largest / QUERY_LEVELS
    low, high = low * factor + ROUNDER - ROUNDER, high * factor + ROUNDER - ROUNDER
    return low.to(tl.float16), high.to(tl.float16), unit, tl.sum(low + high, 1)


@triton.jit
def rough_logits(
    queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    cache: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Causal, in base 2. With a key copy, `queries` come from `rounded_queries`."""
    k, k_strides, copy, copy_strides, pages, kv_head, kv_len, scale, cap = cache
    if copy is None:
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM)
        dots = tl.dot(queries, tile_k.to(queries.dtype).T)
    else:
        low, high, unit, sums = queries
        known = tl.minimum(keys, kv_len - 1)
        if PAGE_SIZE == 0:
            page, row = tl.load(pages), known
        else:
            page, row = tl.load(pages + known // PAGE_SIZE), known % PAGE_SIZE
        box = copy + page.to(tl.int64) * copy_strides[0] + kv_head.to(tl.int64) * copy_strides[1]
        box += row // BOX * copy_strides[2]
        codes = tl.load((box + row % BOX * (HEAD_DIM // 2))[:, None] + tl.arange(0, HEAD_DIM // 2))
        ranges = tl.load((box + BOX * HEAD_DIM // 2 + row % BOX * 4).to(tl.pointer_type(tl.int32)))
        base, step = (
            (ranges << 16).to(tl.float32, bitcast=True),
            (ranges & -65536).to(tl.float32, bitcast=True),
        )
        dots = tl.dot(low, (codes & 15).to(tl.float16).T) + tl.dot(
            high, (codes >> 4).to(tl.float16).T
        )
        dots = (dots * step[None, :] + sums[:, None] * base[None, :]) * unit[:, None]
    return tl.where(keys[None, :] <= positions[:, None], to_logits(dots, scale, cap), -INF)
