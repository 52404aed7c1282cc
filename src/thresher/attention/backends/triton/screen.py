"""Prefill screens: they fill Plan.weights, as `reference.weigh` defines them."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.call import LENGTH_ARGUMENTS, Call
from thresher.attention.backends.triton.tiles import (
    BLOCK_PROBES,
    BLOCK_ROWS,
    INF,
    PROBE_ROWS,
    TILE_KEYS,
    first_local_tile,
    head_scale,
    load_block,
    load_tile,
    query_offsets,
    to_logits,
)
from thresher.gpu.launches import Launch, launch_triton
from thresher.integers import cdiv, next_power_of_2
from thresher.policy import rule

SEGMENT_TILES = 64
"""Tiles per screening program. Seeds are fixed beforehand, so segments are independent."""


@triton.jit
def _load_probes(
    probes: tl.tensor,
    num_probes: tl.tensor,
    probe: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
) -> tl.tuple:
    """Their entries, their blocks' places in this pass, and whether they have any."""
    code = tl.load(probes + probe, probe < tl.load(num_probes), -1)
    index = code // BLOCK_PROBES - first_block
    return code, index, (code >= 0) & (index >= 0) & (index < max_blocks)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _seed(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    k_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    num_q_heads: tl.tensor,
    max_tiles: tl.tensor,
    blocks: tl.tensor,
    probes: tl.tensor,
    num_probes: tl.tensor,
    seeds: tl.tensor,
    weights: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
    next_item: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    # Two neighbouring probes, which are of one request but may be of two blocks.
    lane, kv_head = tl.arange(0, HEADS * 2 * PROBE_ROWS), tl.program_id(2)
    probe, sample = 2 * tl.program_id(0) + lane // PROBE_ROWS % 2, lane % PROBE_ROWS
    tl.store(next_item, 0, tl.program_id(0) == 0)
    code, index, live = _load_probes(probes, num_probes, probe, first_block, max_blocks)
    if tl.max(live.to(tl.int32)) == 0:
        return
    request, token, num_rows, position = load_block(blocks, tl.where(live, index + first_block, 0))
    local, end = first_local_tile(position), tl.max(tl.where(live, position + num_rows, 0))
    member = tl.program_id(1) * HEADS + lane // (2 * PROBE_ROWS)
    heads, rows = kv_head * GROUP + member, sample * BLOCK_PROBES + code % BLOCK_PROBES
    real = live & (member < GROUP) & (rows < num_rows)
    queries = tl.load(q + query_offsets(q_strides, token + rows, heads, HEAD_DIM), real[:, None], 0)
    pages = page_table + tl.max(tl.where(live, request, 0)).to(tl.int64) * table_stride

    best = tl.full([HEADS * 2 * PROBE_ROWS], -INF, tl.float32)
    first = tl.min(tl.where(live, local, end))
    for turn in range(first - 1, tl.cdiv(end, TILE_KEYS)):
        tile = tl.where(turn < first, 0, turn)
        keys = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        scores = tl.dot(queries, tile_k.to(queries.dtype).T)
        last = tl.where((tile == 0) | (tile >= local), position + rows, -1)
        best = tl.maximum(best, tl.max(tl.where(keys[None, :] <= last[:, None], scores, -INF), 1))
    # A padding row's seed is inf, so it gives every tile weight 0 and never votes.
    best = tl.where(real, to_logits(best, scale * head_scale(k_scales, kv_head), cap), INF)
    slots = (probe.to(tl.int64) * num_q_heads + heads) * PROBE_ROWS + sample
    tl.store(seeds + slots, best, live & (member < GROUP))

    # Every block has this probe, whose rows each start a share of its weights.
    starts = live & (member < GROUP) & (code % BLOCK_PROBES == BLOCK_PROBES - 1)
    lines = weights + (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles
    for start in range(0, tl.cdiv(end, TILE_KEYS), PROBE_ROWS * 32):
        tiles = start + sample[:, None] * 32 + tl.arange(0, 32)[None, :]
        initial = tl.where((tiles == 0) | (tiles >= local[:, None]), INF, 0.0)
        causal = tiles * TILE_KEYS < (position + num_rows)[:, None]
        tl.store(lines + tiles, initial, starts[:, None] & causal)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _sampled(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    k_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    num_q_heads: tl.tensor,
    max_tiles: tl.tensor,
    blocks: tl.tensor,
    probes: tl.tensor,
    num_probes: tl.tensor,
    seeds: tl.tensor,
    weights: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    UNITS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    # A unit is a (probe, query head). A program's units share a request and a KV head.
    unit, kv_head = tl.program_id(0) * UNITS + tl.arange(0, UNITS), tl.program_id(2)
    probe, heads = unit // GROUP, kv_head * GROUP + unit % GROUP
    code, index, live = _load_probes(probes, num_probes, probe, first_block, max_blocks)
    request, token, num_rows, position = load_block(blocks, tl.where(live, index + first_block, 0))
    ends = tl.where(live, first_local_tile(position), 0)
    first_tile = tl.program_id(1) * SEGMENT
    end_tile = tl.minimum(tl.max(ends), first_tile + SEGMENT)
    if end_tile <= first_tile:
        return

    samples = tl.arange(0, PROBE_ROWS)[None, :]
    rows = samples * BLOCK_PROBES + (code % BLOCK_PROBES)[:, None]
    real = live[:, None] & (rows < num_rows[:, None])
    tokens, row_heads = tl.broadcast(token[:, None] + rows, heads[:, None])
    offsets = query_offsets(q_strides, tl.ravel(tokens), tl.ravel(row_heads), HEAD_DIM)
    queries = tl.load(q + offsets, tl.ravel(real)[:, None], 0)
    slots = (probe.to(tl.int64) * num_q_heads + heads)[:, None] * PROBE_ROWS + samples
    seed = tl.ravel(tl.load(seeds + slots, real, INF))
    pages = page_table + tl.max(tl.where(live, request, 0)).to(tl.int64) * table_stride
    scale *= head_scale(k_scales, kv_head)

    columns = tl.arange(0, SEGMENT)[None, :]
    gaps = tl.full([UNITS, SEGMENT], -INF, tl.float32)
    for tile in range(first_tile, end_tile):
        keys = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, None, PAGE_SIZE, HEAD_DIM)
        best = tl.max(tl.dot(queries, tile_k.to(queries.dtype).T), 1)
        gap = tl.max(tl.reshape(to_logits(best, scale, cap) - seed, [UNITS, PROBE_ROWS]), 1)
        gaps = tl.where(columns == tile - first_tile, gap[:, None], gaps)
    # Weights are never negative, so they order as integers.
    lines = weights.to(tl.pointer_type(tl.int32))
    lines += (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles + first_tile
    bits = tl.exp2(gaps).to(tl.int32, bitcast=True)
    tl.atomic_max(lines + columns, bits, first_tile + columns < ends[:, None], sem="relaxed")


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _blasst(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    k_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    num_q_heads: tl.tensor,
    max_tiles: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    weights: tl.tensor,
    first_block: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    index, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    if first_block + index >= tl.load(num_blocks):
        return
    request, token, num_rows, position = load_block(blocks, first_block + index)
    rows, end = tl.arange(0, BLOCK_ROWS), position + num_rows
    offsets = query_offsets(q_strides, token + rows, head, HEAD_DIM)
    queries = tl.load(q + offsets, (rows < num_rows)[:, None], 0)
    pages = page_table + request.to(tl.int64) * table_stride
    line = weights + (index.to(tl.int64) * num_q_heads + head) * max_tiles
    scale *= head_scale(k_scales, head // GROUP)

    top = tl.where(rows < num_rows, -INF, INF)  # padding rows never vote
    for start in range(0, end, 2 * TILE_KEYS):
        keys = start + tl.arange(0, 2 * TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, head // GROUP, keys, end, PAGE_SIZE, HEAD_DIM)
        scores = tl.dot(queries, tile_k.to(queries.dtype).T)
        best = tl.max(tl.where(keys[None, :] <= position + rows[:, None], scores, -INF), 1)
        best = tl.where(best == -INF, -INF, to_logits(best, scale, cap))
        halves = start // TILE_KEYS + tl.arange(0, 2)
        tl.store(line + halves, tl.exp2(tl.max(best - top)), halves * TILE_KEYS < end)
        top = tl.maximum(top, best)


def _probe_arguments(call: Call, first_block: int) -> dict[str, object]:
    plan = call.plan
    return call.key_arguments() | {
        "blocks": plan.blocks,
        "probes": plan.probes,
        "num_probes": plan.num_probes,
        "seeds": plan.seeds,
        "weights": plan.weights,
        "first_block": first_block,
        "max_blocks": plan.pass_blocks,
    }


def seed(call: Call, first_block: int, max_probes: int) -> Launch:
    """Fills Plan.seeds, and starts Plan.weights at inf for the tiles always kept, else at 0.

    Also rewinds Plan.next_item for the screen that follows.
    """
    heads = min(next_power_of_2(call.group), 4)
    grid = cdiv(max_probes, 2), cdiv(call.group, heads), call.kv.num_kv_heads
    return launch_triton(
        _seed,
        grid,
        **_probe_arguments(call, first_block),
        next_item=call.plan.next_item,
        HEADS=heads,
        num_stages=1,
    )


def sampled(call: Call, first_block: int, max_probes: int) -> None:
    """Raises Plan.weights to what the probes see. Follows `seed`."""
    units = 8 if call.q.shape[2] == 256 else 16
    segments = cdiv(call.max_kv_len, SEGMENT_TILES * rule.TILE_KEYS)
    grid = cdiv(max_probes * call.group, units), segments, call.kv.num_kv_heads
    _sampled[grid](
        **_probe_arguments(call, first_block), UNITS=units, SEGMENT=SEGMENT_TILES, num_stages=3
    )


def blasst(call: Call, first_block: int, max_blocks: int) -> None:
    plan = call.plan
    _blasst[max_blocks, call.num_q_heads](
        **call.key_arguments(),
        blocks=plan.blocks,
        num_blocks=plan.num_blocks,
        weights=plan.weights,
        first_block=first_block,
        num_warps=8,
        num_stages=1 if call.q.shape[2] == 256 else 3,
    )
