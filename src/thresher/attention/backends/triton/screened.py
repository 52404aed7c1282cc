"""The `screened` rule's screen and decode."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.key_copy.launch import vote
from thresher.attention.backends.triton import decode as decoding
from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    key_arguments,
)
from thresher.attention.backends.triton.items import (
    load_probes,
    load_queries_of,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import (
    BLOCK_PROBES,
    INF,
    PROBE_ROWS,
    TILE_KEYS,
    first_local_tile,
    head_scale,
    load_tile,
    query_offsets,
    to_logits,
)
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.integers import cdiv, next_power_of_2
from thresher.policy import rule

SEGMENT_TILES = 64
"""Tiles per screening program. Seeds are fixed beforehand, so segments are independent."""


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _seed(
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
    blocks: tl.tensor,
    probes: tl.tensor,
    totals: tl.tensor,
    seeds: tl.tensor,
    scores: tl.tensor,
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
    probe, voter = 2 * tl.program_id(0) + lane // PROBE_ROWS % 2, lane % PROBE_ROWS
    tl.store(next_item, 0, tl.program_id(0) == 0)
    code, index, live = load_probes(probes, totals, probe, first_block, max_blocks)
    if tl.max(live.to(tl.int32)) == 0:
        return
    request, token, num_rows, position = load_queries_of(
        blocks, tl.where(live, index + first_block, 0)
    )
    local, end = first_local_tile(position), tl.max(tl.where(live, position + num_rows, 0))
    member = tl.program_id(1) * HEADS + lane // (2 * PROBE_ROWS)
    heads, rows = kv_head * GROUP + member, voter * BLOCK_PROBES + code % BLOCK_PROBES
    real = live & (member < GROUP) & (rows < num_rows)
    queries = tl.load(q + query_offsets(q_strides, token + rows, heads, HEAD_DIM), real[:, None], 0)
    pages = page_table + tl.max(tl.where(live, request, 0)).to(tl.int64) * table_stride

    best = tl.full([HEADS * 2 * PROBE_ROWS], -INF, tl.float32)
    first = tl.min(tl.where(live, local, end))
    for turn in range(first - 1, tl.cdiv(end, TILE_KEYS)):
        tile = tl.where(turn < first, 0, turn)
        keys = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        dots = tl.dot(queries, tile_k.to(queries.dtype).T)
        last = tl.where((tile == 0) | (tile >= local), position + rows, -1)
        best = tl.maximum(best, tl.max(tl.where(keys[None, :] <= last[:, None], dots, -INF), 1))
    # A padding row's seed is inf, so it gives every tile score 0 and never votes.
    best = tl.where(real, to_logits(best, scale * head_scale(k_scales, kv_head), cap), INF)
    slots = (probe.to(tl.int64) * num_q_heads + heads) * PROBE_ROWS + voter
    tl.store(seeds + slots, best, live & (member < GROUP))

    # Every block has this probe, whose rows each start a share of its scores.
    starts = live & (member < GROUP) & (code % BLOCK_PROBES == BLOCK_PROBES - 1)
    lines = scores + (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles
    for start in range(0, tl.cdiv(end, TILE_KEYS), PROBE_ROWS * 32):
        tiles = start + voter[:, None] * 32 + tl.arange(0, 32)[None, :]
        initial = tl.where((tiles == 0) | (tiles >= local[:, None]), INF, 0.0)
        causal = tiles * TILE_KEYS < (position + num_rows)[:, None]
        tl.store(lines + tiles, initial, starts[:, None] & causal)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _screen(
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
    blocks: tl.tensor,
    probes: tl.tensor,
    totals: tl.tensor,
    seeds: tl.tensor,
    scores: tl.tensor,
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
    code, index, live = load_probes(probes, totals, probe, first_block, max_blocks)
    request, token, num_rows, position = load_queries_of(
        blocks, tl.where(live, index + first_block, 0)
    )
    ends = tl.where(live, first_local_tile(position), 0)
    first_tile = tl.program_id(1) * SEGMENT
    end_tile = tl.minimum(tl.max(ends), first_tile + SEGMENT)
    if end_tile <= first_tile:
        return

    voters = tl.arange(0, PROBE_ROWS)[None, :]
    rows = voters * BLOCK_PROBES + (code % BLOCK_PROBES)[:, None]
    real = live[:, None] & (rows < num_rows[:, None])
    tokens, row_heads = tl.broadcast(token[:, None] + rows, heads[:, None])
    offsets = query_offsets(q_strides, tl.ravel(tokens), tl.ravel(row_heads), HEAD_DIM)
    queries = tl.load(q + offsets, tl.ravel(real)[:, None], 0)
    slots = (probe.to(tl.int64) * num_q_heads + heads)[:, None] * PROBE_ROWS + voters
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
    # Scores are never negative, so they order as integers.
    lines = scores.to(tl.pointer_type(tl.int32))
    lines += (index.to(tl.int64) * num_q_heads + heads)[:, None] * max_tiles + first_tile
    bits = tl.exp2(gaps).to(tl.int32, bitcast=True)
    tl.atomic_max(lines + columns, bits, first_tile + columns < ends[:, None], sem="relaxed")


def _probe_arguments(call: Call, space: Workspace, part: Pass) -> dict[str, object]:
    return key_arguments(call, space) | {
        "blocks": space.blocks,
        "probes": space.probes,
        "totals": space.totals,
        "seeds": space.seeds,
        "scores": space.scores,
        "first_block": part.first_block,
        "max_blocks": space.sizes.pass_blocks,
    }


def seed(call: Call, space: Workspace, part: Pass) -> Launch:
    """Fills the seeds, and starts the scores at inf for the tiles always kept, else at 0.

    Also rewinds `next_item` for the screen that follows.
    """
    heads = min(next_power_of_2(call.group), 4)
    grid = cdiv(part.probes, 2), cdiv(call.group, heads), call.kv.num_kv_heads
    arguments = _probe_arguments(call, space, part)
    return launch_triton(
        _seed, grid, **arguments, next_item=space.next_item, HEADS=heads, num_stages=1
    )


def screen(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    units = 8 if call.head_dim == 256 else 16
    segments = cdiv(next_power_of_2(call.step.max_kv_len), SEGMENT_TILES * rule.TILE_KEYS)
    grid = cdiv(part.probes * call.group, units), segments, call.kv.num_kv_heads
    arguments = _probe_arguments(call, space, part)
    return [
        seed(call, space, part),
        launch_triton(_screen, grid, **arguments, UNITS=units, SEGMENT=SEGMENT_TILES, num_stages=3),
    ]


def decode(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    if call.skipping.decode is None:
        return [decoding.decode(call, space, "dense")]
    if call.kv.key_copy is None:
        return [decoding.decode(call, space, "screened", scores)]
    return [vote(call, space, scores), decoding.decode(call, space, "dense", listed=space.listed)]
