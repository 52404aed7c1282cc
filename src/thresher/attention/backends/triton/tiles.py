"""Device functions that the Triton kernels share."""

import triton
import triton.language as tl

from thresher.policy import rule

BLOCK_ROWS = tl.constexpr(rule.BLOCK_ROWS)
TILE_KEYS = tl.constexpr(rule.TILE_KEYS)
LOCAL_KEYS = tl.constexpr(rule.LOCAL_KEYS)
BLOCK_PROBES = tl.constexpr(rule.BLOCK_PROBES)
PROBE_ROWS = tl.constexpr(rule.PROBE_ROWS)
LENGTH_STEP = tl.constexpr(rule.LENGTH_STEP)
BIAS_BITS, BIAS_STEPS = tl.constexpr(rule.BIAS_BITS), tl.constexpr(rule.BIAS_STEPS)
FIRST_FACTOR, SECOND_FACTOR, THIRD_FACTOR = map(tl.constexpr, rule.HASH_FACTORS)
GOLDEN_STEP = tl.constexpr(rule.GOLDEN_STEP)
DRAW_SHIFT, DRAW_UNIT = tl.constexpr(32 - rule.DRAW_BITS), tl.constexpr(2.0**-rule.DRAW_BITS)
BIAS_MASK = tl.constexpr((1 << rule.BIAS_BITS) - 1)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def first_local_tile(position: tl.tensor) -> tl.tensor:
    """A rule with voters keeps this tile and all later ones for a block at `position`."""
    return tl.maximum(position - LOCAL_KEYS, 0) // TILE_KEYS


@triton.jit
def query_offsets(
    strides: tl.tuple, tokens: tl.tensor, heads: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    rows = tokens.to(tl.int64) * strides[0] + heads.to(tl.int64) * strides[1]
    return rows[:, None] + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def load_tile(
    cache: tl.tensor,
    strides: tl.tuple,
    pages: tl.tensor,
    kv_head: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Rows `keys` of K or V. Rows from `end` on, where a slot may hold NaN, read as zeros.

    `end` is None where every key is known to exist. PAGE_SIZE 0 means one page per request.
    """
    if PAGE_SIZE == 0:
        page, row = tl.load(pages), keys
    elif end is None:
        page, row = tl.load(pages + keys // PAGE_SIZE), keys % PAGE_SIZE
    else:
        page, row = tl.load(pages + keys // PAGE_SIZE, keys < end, 0), keys % PAGE_SIZE
    rows = page.to(tl.int64) * strides[0] + row.to(tl.int64) * strides[1]
    start = cache + kv_head.to(tl.int64) * strides[2]
    pointers = start + rows[:, None] + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(pointers) if end is None else tl.load(pointers, (keys < end)[:, None], 0.0)


@triton.jit
def head_scale(scales: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    """An FP8 cache's scale, from their tensor and its stride, or 1 where `scales` is None."""
    if scales is None:
        return 1.0
    else:
        return tl.load(scales[0] + kv_head * scales[1])


@triton.jit
def to_logits(dots: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Base-2 logits; see Softmax.base2. `cap` is None without a soft cap."""
    if cap is None:
        return dots * scale
    else:
        return cap - 2 * cap / (tl.exp2(dots * (2 * LOG2_E * scale)) + 1)


@triton.jit
def draws(layer: tl.tensor, head: tl.tensor, position: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """See `rules.draws.draws`."""
    mixed = position.to(tl.uint32) * FIRST_FACTOR + head.to(tl.uint32) * SECOND_FACTOR
    mixed += layer.to(tl.uint32) * THIRD_FACTOR
    mixed = (mixed ^ mixed >> 15) * FIRST_FACTOR
    mixed = (mixed ^ mixed >> 15) * SECOND_FACTOR
    bits = ((mixed ^ mixed >> 15) + entries.to(tl.uint32) * GOLDEN_STEP) >> DRAW_SHIFT
    return (bits.to(tl.float32) + 0.5) * DRAW_UNIT


@triton.jit
def add_to_seed(seed: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """log2(2^seed + the sum of each row's 2^logits). One of the two must be finite."""
    top = tl.maximum(seed, tl.max(logits, 1))
    return top + tl.log2(tl.exp2(seed - top) + tl.sum(tl.exp2(logits - top[:, None]), 1))


@triton.jit
def accumulate(
    logits: tl.tensor, v: tl.tensor, top: tl.tensor, total: tl.tensor, out: tl.tensor
) -> tl.tuple:
    """One step of the online softmax. A row may have seen no key yet."""
    new_top = tl.maximum(top, tl.max(logits, 1))
    base = tl.where(new_top == -INF, 0.0, new_top)
    probs, decay = tl.exp2(logits - base[:, None]), tl.exp2(top - base)
    out = tl.dot(probs.to(v.dtype), v, out * decay[:, None])
    return new_top, total * decay + tl.sum(probs, 1), out


@triton.jit
def normalise(
    out: tl.tensor, top: tl.tensor, total: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - top)
    return out / total[:, None]
