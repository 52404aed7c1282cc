"""Turns Plan.weights into Plan.lists: the tiles that pass the threshold, newest first."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton.call import LENGTH_ARGUMENTS, Call
from thresher.attention.backends.triton.tiles import TILE_KEYS, load_block, load_thresholds
from thresher.attention.options import Thresholds
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy.rule import Rule


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["kv_lens", "table"])
def _list(
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    kv_lens: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    counters: tl.tensor,
    first_block: tl.tensor,
    num_q_heads: tl.tensor,
    max_tiles: tl.tensor,
    PER_KEY: tl.constexpr,
    SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    if first_block + index >= tl.load(num_blocks):
        return
    request, _, num_rows, position = load_block(blocks, first_block + index)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    lines = (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles
    num_tiles = tl.cdiv(position + num_rows, TILE_KEYS)
    if table is not None:
        kv_len = tl.load(kv_lens + request)
        bars = load_thresholds(
            table, table_rows, num_q_heads, heads, position + num_rows, kv_len, PER_KEY
        )

    count, kept = tl.zeros([HEADS], tl.int32), tl.zeros([HEADS], tl.int32)
    for start in range(0, num_tiles, WIDTH):
        tiles = tl.broadcast_to(num_tiles - 1 - start - tl.arange(0, WIDTH)[None, :], HEADS, WIDTH)
        keep = tiles >= 0
        if table is not None:
            keep &= ~(tl.load(weights + lines + tiles, keep, 0.0) < bars[:, None])
        places = count[:, None] + tl.cumsum(keep.to(tl.int32), 1) - 1
        tl.store(lists + lines + places, tiles, keep)
        count += tl.sum(keep.to(tl.int32), 1)
        kept += tl.sum((keep & (tiles % SPAN == 0)).to(tl.int32), 1)
    tl.store(counts + index * num_q_heads + heads, count)
    if counters is not None:
        seen = tl.cdiv(num_tiles, SPAN) * HEADS
        tl.atomic_add(counters, seen.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + 1, (seen - tl.sum(kept)).to(tl.int64), sem="relaxed")


def make_lists(
    call: Call,
    first_block: int,
    max_blocks: int,
    rule: Rule,
    thresholds: Thresholds | None,
    counters: Tensor | None,
) -> Launch:
    plan, num_q_heads = call.plan, call.num_q_heads
    heads = min(num_q_heads & -num_q_heads, 4)
    return launch_triton(
        _list,
        (max_blocks, num_q_heads // heads, 1),
        blocks=plan.blocks,
        num_blocks=plan.num_blocks,
        kv_lens=call.batch.kv_lens,
        weights=plan.weights if thresholds else None,
        table=thresholds.table if thresholds else None,
        table_rows=len(thresholds.table) if thresholds else 0,
        lists=plan.lists,
        counts=plan.counts,
        counters=counters,
        first_block=first_block,
        num_q_heads=num_q_heads,
        max_tiles=plan.capacity.max_tiles,
        PER_KEY=thresholds is not None and thresholds.per_key,
        SPAN=rule.tile_span,
        HEADS=heads,
        WIDTH=256,
    )
