"""Turns prefill's scores into lists: the entries that the rule keeps, newest first."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    threshold_arguments,
)
from thresher.attention.backends.triton.items import (
    ITEM_WORDS,
    TOTAL_BLOCKS,
    load_queries_of,
    load_thresholds,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import BIAS_BITS, BIAS_STEPS, draws
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy.rule import TILE_KEYS, Phase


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
    max_entries: tl.tensor,
    layer: tl.tensor,
    first_head: tl.tensor,
    ENTRY_KEYS: tl.constexpr,
    FLOOR: tl.constexpr,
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
    lines = (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_entries
    _, _, num_rows, position = load_queries_of(blocks, first_block + index)
    num_entries = tl.cdiv(position + num_rows, ENTRY_KEYS)
    if thresholds is not None:
        bars = load_thresholds(thresholds, threshold_rows, num_q_heads, heads, item, PER_KEY)

    count, kept = tl.zeros([HEADS], tl.int32), tl.zeros([HEADS], tl.int32)
    for start in range(0, num_entries, WIDTH):
        entries = num_entries - 1 - start - tl.arange(0, WIDTH)[None, :]
        entries = tl.broadcast_to(entries, HEADS, WIDTH)
        keep, listed = entries >= 0, entries
        if FLOOR < 1:
            listed = entries << BIAS_BITS
        if thresholds is not None:
            own = tl.load(scores + lines + entries, keep, 0.0).to(tl.float32)
            if FLOOR < 1:
                chance = draws(layer, first_head + heads[:, None], position, entries)
                keep &= own >= bars[:, None] * tl.maximum(chance, FLOOR)
                bias = tl.where(keep & (own < bars[:, None]), tl.log2(bars[:, None] / own), 0.0)
                listed += (bias * BIAS_STEPS + 0.5).to(tl.int32)
            else:
                keep &= ~(own < bars[:, None])
        places = count[:, None] + tl.cumsum(keep.to(tl.int32), 1) - 1
        tl.store(lists + lines + places, listed, keep)
        count += tl.sum(keep.to(tl.int32), 1)
        kept += tl.sum((keep & (entries % SPAN == 0)).to(tl.int32), 1)
    tl.store(counts + index * num_q_heads + heads, count)
    if counters is not None:
        seen = tl.cdiv(num_entries, SPAN) * HEADS
        tl.atomic_add(counters, seen.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + 1, (seen - tl.sum(kept)).to(tl.int64), sem="relaxed")


def make_lists(call: Call, space: Workspace, part: Pass) -> Launch:
    num_q_heads, thresholds = call.num_q_heads, call.skipping.prefill
    rule = space.sizes.rule
    width = min(256 * TILE_KEYS // rule.prefill_keys, 1024)
    heads = min(num_q_heads & -num_q_heads, 1024 // width)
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
        max_entries=space.sizes.prefill_entries,
        layer=call.skipping.layer,
        first_head=call.skipping.first_head,
        ENTRY_KEYS=rule.prefill_keys,
        FLOOR=rule.prefill_floor,
        SPAN=rule.span,
        HEADS=heads,
        WIDTH=width,
    )
