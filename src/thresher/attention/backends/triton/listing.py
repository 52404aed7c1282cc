"""Turns prefill's scores into lists: the tiles that pass the threshold, newest first."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    threshold_arguments,
)
from thresher.attention.backends.triton.items import (
    END_TILE,
    ITEM_WORDS,
    TOTAL_BLOCKS,
    load_thresholds,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy.rule import Phase


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["thresholds"])
def _list(
    blocks: tl.tensor,
    totals: tl.tensor,
    scores: tl.tensor,
    thresholds: tl.tensor,
    threshold_rows: tl.tensor,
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
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    item = blocks + (first_block + index) * ITEM_WORDS
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    lines = (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles
    num_tiles = tl.load(item + END_TILE)
    if thresholds is not None:
        bars = load_thresholds(thresholds, threshold_rows, num_q_heads, heads, item, PER_KEY)

    count, kept = tl.zeros([HEADS], tl.int32), tl.zeros([HEADS], tl.int32)
    for start in range(0, num_tiles, WIDTH):
        tiles = tl.broadcast_to(num_tiles - 1 - start - tl.arange(0, WIDTH)[None, :], HEADS, WIDTH)
        keep = tiles >= 0
        if thresholds is not None:
            keep &= ~(tl.load(scores + lines + tiles, keep, 0.0) < bars[:, None])
        places = count[:, None] + tl.cumsum(keep.to(tl.int32), 1) - 1
        tl.store(lists + lines + places, tiles, keep)
        count += tl.sum(keep.to(tl.int32), 1)
        kept += tl.sum((keep & (tiles % SPAN == 0)).to(tl.int32), 1)
    tl.store(counts + index * num_q_heads + heads, count)
    if counters is not None:
        seen = tl.cdiv(num_tiles, SPAN) * HEADS
        tl.atomic_add(counters, seen.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + 1, (seen - tl.sum(kept)).to(tl.int64), sem="relaxed")


def make_lists(call: Call, space: Workspace, part: Pass) -> Launch:
    num_q_heads, thresholds = call.num_q_heads, call.skipping.prefill
    heads = min(num_q_heads & -num_q_heads, 4)
    return launch_triton(
        _list,
        (part.blocks, num_q_heads // heads, 1),
        blocks=space.blocks,
        totals=space.totals,
        scores=space.scores if thresholds else None,
        **threshold_arguments(thresholds),
        lists=space.lists,
        counts=space.counts,
        counters=call.counters.get(Phase.PREFILL),
        first_block=part.first_block,
        num_q_heads=num_q_heads,
        max_tiles=space.sizes.capacity.max_tiles,
        SPAN=space.sizes.rule.span,
        HEADS=heads,
        WIDTH=256,
    )
