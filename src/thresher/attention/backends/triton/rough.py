"""The logits that the `sampled` rule scores decode's keys by, from the key copy if any."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.tiles import FIRST_FACTOR, INF, load_tile, to_logits
from thresher.paging import key_copy
from thresher.policy import rule

BOX = tl.constexpr(key_copy.BOX)
QUERY_LEVELS = tl.constexpr(float(rule.QUERY_LEVELS))
SMALLEST = tl.constexpr(2.0**-14)
ROUNDER = tl.constexpr(1.5 * 2**23)
"""Added to a float32 and taken off again, it leaves the nearest integer."""


@triton.jit
def _rotate(x: tl.tensor) -> tl.tensor:
    """See `paging.rotation.rotate`."""
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    dims = tl.arange(1, width + 1)
    x = tl.where((dims * dims * FIRST_FACTOR < 0)[None, :], -x, x)
    for bit in tl.static_range(8):
        if 1 << bit < width:
            even, odd = tl.split(tl.reshape(x, [rows, width // 2, 2]))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), [rows, width])
    return x


@triton.jit
def rounded_queries(queries: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Queries as integers, in the order of the key copy's low nibbles and of its high ones, and
    each row's unit and sum. `layout.cuh` has that order."""
    rows: tl.constexpr = queries.shape[0]
    width: tl.constexpr = queries.shape[1]
    own = _rotate(queries.to(tl.float32)) if BITS == 2 else queries.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(own), 1), SMALLEST)
    own = own * tl.div_rn(QUERY_LEVELS, largest)[:, None] + ROUNDER - ROUNDER
    # From word, byte % 2, nibble, lane and byte // 2, to lane, word, byte and nibble.
    ordered = tl.permute(tl.reshape(own, [rows, width // 32, 2, 2, 4, 2]), 0, 4, 1, 5, 2, 3)
    low, high = tl.split(tl.reshape(ordered.to(tl.float16), [rows, width // 2, 2]))
    return low, high, largest / (QUERY_LEVELS * (width if BITS == 2 else 1)), tl.sum(own, 1)


@triton.jit
def rough_logits(
    queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    cache: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BITS: tl.constexpr,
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
        size: tl.constexpr = HEAD_DIM * BITS // 8
        byte, mask = tl.arange(0, HEAD_DIM // 2), (1 << BITS) - 1
        if BITS == 4:
            codes = tl.load((box + row % BOX * size)[:, None] + byte)
        else:
            codes = tl.load((box + row % BOX * size)[:, None] + byte // 8 * 4 + byte % 4)
            codes >>= (byte // 4 % 2 * 2).to(tl.uint8)[None, :]
        ranges = tl.load((box + BOX * size + row % BOX * 4).to(tl.pointer_type(tl.int32)))
        base, step = (
            (ranges << 16).to(tl.float32, bitcast=True),
            (ranges & -65536).to(tl.float32, bitcast=True),
        )
        dots = tl.dot(low, (codes & mask).to(tl.float16).T) + tl.dot(
            high, (codes >> 4 & mask).to(tl.float16).T
        )
        dots = (dots * step[None, :] + sums[:, None] * base[None, :]) * unit[:, None]
    return tl.where(keys[None, :] <= positions[:, None], to_logits(dots, scale, cap), -INF)
