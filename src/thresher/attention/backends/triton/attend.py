"""Exact attention of each prefill (block, head) over its list."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    key_arguments,
    value_arguments,
)
from thresher.attention.backends.triton.items import (
    TOTAL_BLOCKS,
    load_queries_of,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import (
    BIAS_BITS,
    BIAS_MASK,
    BIAS_STEPS,
    BLOCK_ROWS,
    INF,
    TILE_KEYS,
    accumulate,
    head_scale,
    load_tile,
    normalise,
    query_offsets,
    to_logits,
)
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import rule


@triton.jit
def _listed(
    entries: tl.tensor, step: tl.tensor, count: tl.tensor, ENTRY_KEYS: tl.constexpr
) -> tl.tuple:
    """The list's next TILE_KEYS keys, and what to add to their base-2 logits."""
    lane = tl.arange(0, TILE_KEYS)
    if ENTRY_KEYS == TILE_KEYS:
        return tl.load(entries + step) * TILE_KEYS + lane, 0.0
    else:
        places = step * TILE_KEYS + lane
        listed = tl.load(entries + places, places < count, 0)
        biases = tl.where(places < count, (listed & BIAS_MASK) / BIAS_STEPS, -INF)
        return listed >> BIAS_BITS, biases[None, :]


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _attend(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    k_scales: tl.tuple,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    num_q_heads: tl.tensor,
    max_tiles: tl.tensor,
    v: tl.tensor,
    v_strides: tl.tuple,
    v_scales: tl.tuple,
    sinks: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    blocks: tl.tensor,
    totals: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    first_block: tl.tensor,
    ENTRY_KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    part = tl.num_programs(1) - 1 - tl.program_id(1)  # longest first
    index, kv_head = part * ROWS // BLOCK_ROWS, tl.program_id(2)
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    request, token, num_rows, position = load_queries_of(blocks, first_block + index)
    head, end = kv_head * GROUP + tl.program_id(0), position + num_rows
    rows = part * ROWS % BLOCK_ROWS + tl.arange(0, ROWS)
    real = (rows < num_rows)[:, None]
    queries = tl.load(q + query_offsets(q_strides, token + rows, head, HEAD_DIM), real, 0)
    pages = page_table + request.to(tl.int64) * table_stride
    line = index.to(tl.int64) * num_q_heads + head
    count, tiles = tl.load(counts + line), lists + line * max_tiles * (TILE_KEYS // ENTRY_KEYS)
    scale *= head_scale(k_scales, kv_head)

    top, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    # Lists run newest first, so only their first entries can meet the causal mask.
    steps = tl.cdiv(count, TILE_KEYS // ENTRY_KEYS)
    masked = tl.minimum(steps, BLOCK_ROWS // TILE_KEYS + 1)
    for step in tl.range(0, masked, num_stages=1):
        keys, biases = _listed(tiles, step, count, ENTRY_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        tile_v = load_tile(v, v_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        logits = to_logits(tl.dot(queries, tile_k.to(queries.dtype).T), scale, cap) + biases
        logits = tl.where(keys[None, :] <= position + rows[:, None], logits, -INF)
        top, total, sums = accumulate(logits, tile_v.to(queries.dtype), top, total, sums)
    for step in range(masked, steps):
        keys, biases = _listed(tiles, step, count, ENTRY_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, None, PAGE_SIZE, HEAD_DIM)
        tile_v = load_tile(v, v_strides, pages, kv_head, keys, None, PAGE_SIZE, HEAD_DIM)
        logits = to_logits(tl.dot(queries, tile_k.to(queries.dtype).T), scale, cap) + biases
        top, total, sums = accumulate(logits, tile_v.to(queries.dtype), top, total, sums)
    result = normalise(sums, top, total, sinks, head) * head_scale(v_scales, kv_head)
    tl.store(out + query_offsets(out_strides, token + rows, head, HEAD_DIM), result, real)


LAUNCH = {64: (128, 4, 4), 128: (128, 8, 4), 256: (64, 4, 1)}
"""Head size -> (rows per program, warps, stages)."""


def attend(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    rows, warps, stages = LAUNCH[call.head_dim]
    launch = launch_triton(
        _attend,
        (call.group, part.blocks * rule.BLOCK_ROWS // rows, call.kv.num_kv_heads),
        **key_arguments(call, space),
        **value_arguments(call),
        blocks=space.blocks,
        totals=space.totals,
        lists=space.lists,
        counts=space.counts,
        first_block=part.first_block,
        ENTRY_KEYS=space.sizes.rule.prefill_keys,
        ROWS=rows,
        num_warps=warps,
        num_stages=stages,
    )
    return [launch]
