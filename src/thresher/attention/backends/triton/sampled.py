"""The `sampled` rule's screen and decode."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton import decode as decoding
from thresher.attention.backends.triton.arguments import LENGTH_ARGUMENTS, key_arguments
from thresher.attention.backends.triton.items import (
    IS_LAST,
    ITEM_WORDS,
    TOTAL_BLOCKS,
    load_probes,
    load_queries_of,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import (
    BLOCK_ROWS,
    INF,
    LOG2_E,
    TILE_KEYS,
    add_to_seed,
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

DOT_ROWS = tl.constexpr(16)
"""The fewest that a product can have."""

SEGMENT_TILES, SEED_HEADS, SEED_WARPS = 32, 4, 8
SEED_NUMBERS = 32768
"""Of the keys that one step of seeding takes."""


@triton.jit
def _screened_tiles(blocks: tl.tensor, block: tl.tensor) -> tl.tensor:
    """See `screened_tiles` in plan.cuh."""
    _request, _token, _rows, position = load_queries_of(blocks, block)
    is_last = tl.load(blocks + block * ITEM_WORDS + IS_LAST) != 0
    end_tile = first_local_tile(position)
    return tl.where(is_last | (end_tile <= 1), 0, end_tile)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS)
def _cluster(
    q: tl.tensor,
    q_strides: tl.tuple,
    blocks: tl.tensor,
    totals: tl.tensor,
    voters: tl.tensor,
    voter_seeds: tl.tensor,
    first_block: tl.tensor,
    HEAD_DIM: tl.constexpr,
    VOTERS: tl.constexpr,
) -> None:
    index, head, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_ROWS)
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    if _screened_tiles(blocks, first_block + index) == 0:
        return
    _request, token, _rows, _position = load_queries_of(blocks, first_block + index)
    queries = tl.load(q + query_offsets(q_strides, token + rows, head, HEAD_DIM))
    mean = (tl.sum(queries.to(tl.float32), 0) / BLOCK_ROWS).to(queries.dtype)
    apart = queries.to(tl.float32) - mean.to(tl.float32)[None, :]
    nearest, labels = tl.sum(apart * apart, 1), tl.zeros([BLOCK_ROWS], tl.int32)
    gram = tl.dot(queries, queries.T)
    squares = tl.sum(tl.where(rows[:, None] == rows[None, :], gram, 0.0), 1)
    for label in tl.static_range(1, VOTERS):
        centre = tl.argmax(nearest, 0)
        dots = tl.sum(tl.where(rows[None, :] == centre, gram, 0.0), 1)
        distances = squares - 2 * dots + tl.sum(tl.where(rows == centre, squares, 0.0))
        labels = tl.where(distances < nearest, label, labels)
        nearest = tl.minimum(nearest, distances)

    voter = tl.arange(0, DOT_ROWS)
    members = (voter[:, None] == labels[None, :]).to(tl.float32)
    sizes = tl.sum(members, 1)
    means = tl.dot(members.to(queries.dtype), queries) / tl.maximum(sizes, 1.0)[:, None]
    slots = (index.to(tl.int64) * tl.num_programs(1) + head) * VOTERS + voter
    targets = voters + slots[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(targets, means, (voter < VOTERS)[:, None])
    tl.store(voter_seeds + slots, -tl.log2(sizes / BLOCK_ROWS), voter < VOTERS)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _seed_voters(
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
    sinks: tl.tensor,
    blocks: tl.tensor,
    totals: tl.tensor,
    voters: tl.tensor,
    voter_seeds: tl.tensor,
    scores: tl.tensor,
    next_item: tl.tensor,
    first_block: tl.tensor,
    power: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VOTERS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    index, kv_head = tl.program_id(0), tl.program_id(2)
    tl.store(next_item, 0, index == 0)
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    request, _token, num_rows, position = load_queries_of(blocks, first_block + index)
    local, end = tl.maximum(_screened_tiles(blocks, first_block + index), 1), position + num_rows
    first_line = index.to(tl.int64) * num_q_heads + kv_head * GROUP
    members = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    lines = scores + (first_line + members) * max_tiles * TILE_KEYS
    infinite = tl.full([1, 1], INF, tl.float32)
    for start in range(local * TILE_KEYS, end, 1024):
        kept = start + tl.arange(0, 1024)[None, :]
        tl.store(lines + kept, infinite, (kept < end // 8 * 8) & (members < GROUP))
    # The rest, apart so that the loop's stores are whole vectors.
    rest = tl.arange(0, 2 * TILE_KEYS)[None, :]
    rest = tl.where(rest < TILE_KEYS, rest, end - 1 - rest % 8)
    tl.store(lines + rest, infinite, (rest >= 0) & (rest < end) & (members < GROUP))
    if local == 1:
        return

    voter = tl.program_id(1) * HEADS * VOTERS + tl.arange(0, HEADS * VOTERS)
    slots, real = first_line * VOTERS + voter, voter < GROUP * VOTERS
    own = tl.load(voters + slots[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM), real[:, None], 0)
    pages = page_table + request.to(tl.int64) * table_stride
    scale *= head_scale(k_scales, kv_head)
    seeds = tl.full([HEADS * VOTERS], -INF, tl.float32)
    if sinks is not None:
        seeds = tl.load(sinks + kv_head * GROUP + voter // VOTERS, real, 0.0) * LOG2_E
    before = (local - 1) * TILE_KEYS  # the first tile stands in for the one that starts here
    for start in range(before, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        keys -= tl.where(keys < local * TILE_KEYS, before, 0)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        logits = to_logits(tl.dot(own, tile_k.to(own.dtype).T), scale, cap)
        seeds = add_to_seed(seeds, tl.where(keys[None, :] < end, logits, -INF))
    tl.atomic_add(
        voter_seeds + slots, power * seeds, real, sem="relaxed"
    )  # each slot has one writer


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _screen_sampled(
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
    voters: tl.tensor,
    voter_seeds: tl.tensor,
    scores: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
    power: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VOTERS: tl.constexpr,
    UNITS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    # A unit is a (block, query head). A program's units share a request and a KV head.
    unit, kv_head = tl.program_id(0) * UNITS + tl.arange(0, UNITS), tl.program_id(2)
    _, index, live = load_probes(probes, totals, unit // GROUP, first_block, max_blocks)
    block = tl.where(live, index + first_block, 0)
    request, _token, _rows, _position = load_queries_of(blocks, block)
    ends = tl.where(live, _screened_tiles(blocks, block), 0)
    first_tile = tl.maximum(tl.program_id(1) * SEGMENT, 1)
    end_tile = tl.minimum(tl.max(ends), (tl.program_id(1) + 1) * SEGMENT)
    if end_tile <= first_tile:
        return

    lines = index.to(tl.int64) * num_q_heads + kv_head * GROUP + unit % GROUP
    slots, real = tl.broadcast(lines[:, None] * VOTERS + tl.arange(0, VOTERS), (ends > 1)[:, None])
    slots, real = tl.ravel(slots), tl.ravel(real)
    own = tl.load(voters + slots[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM), real[:, None], 0)
    seeds = tl.load(voter_seeds + slots, real, INF)
    pages = page_table + tl.max(tl.where(live, request, 0)).to(tl.int64) * table_stride
    scale *= head_scale(k_scales, kv_head)
    targets = scores + lines[:, None] * max_tiles * TILE_KEYS + tl.arange(0, TILE_KEYS)
    for tile in range(first_tile, end_tile):
        keys = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, None, PAGE_SIZE, HEAD_DIM)
        logits = to_logits(tl.dot(own, tile_k.to(own.dtype).T), scale, cap)
        shares = tl.exp2(power * logits - seeds[:, None])
        summed = tl.sum(tl.reshape(shares, [UNITS, VOTERS, TILE_KEYS]), 1)
        tl.store(targets + tile * TILE_KEYS, summed, (tile < ends)[:, None])


def _voter_arguments(call: Call, space: Workspace, part: Pass) -> dict[str, object]:
    return {
        "blocks": space.blocks,
        "totals": space.totals,
        "voters": space.voters.view(call.q.dtype),
        "voter_seeds": space.voter_seeds,
        "first_block": part.first_block,
        "VOTERS": space.sizes.rule.block_voters,
    }


def cluster(call: Call, space: Workspace, part: Pass) -> Launch:
    """Fills the voters, and starts each one's seed at -log2 of its share of the queries."""
    return launch_triton(
        _cluster,
        (part.blocks, call.num_q_heads, 1),
        **_voter_arguments(call, space, part),
        q=call.q,
        q_strides=call.q.stride()[:2],
        HEAD_DIM=call.head_dim,
    )


def seed(call: Call, space: Workspace, part: Pass) -> Launch:
    """Adds to each seed the rule's power times log2 of the voter's mass on the keys always kept,
    and scores those keys.

    Also rewinds `next_item` for the screen that follows.
    """
    return launch_triton(
        _seed_voters,
        (part.blocks, cdiv(call.group, SEED_HEADS), call.kv.num_kv_heads),
        **key_arguments(call, space),
        **_voter_arguments(call, space, part),
        sinks=call.softmax.sinks,
        scores=space.scores,
        next_item=space.next_item,
        power=space.sizes.rule.prefill_power,
        HEADS=SEED_HEADS,
        KEYS=SEED_NUMBERS // call.head_dim,
        num_warps=SEED_WARPS,
        num_stages=1,
    )


def screen(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    units = (64 if call.head_dim == 256 else 128) // space.sizes.rule.block_voters
    segments = cdiv(next_power_of_2(call.step.max_kv_len), SEGMENT_TILES * rule.TILE_KEYS)
    launches = [cluster(call, space, part), seed(call, space, part)]
    last = launch_triton(
        _screen_sampled,
        (cdiv(part.probes * call.group, units), segments, call.kv.num_kv_heads),
        **key_arguments(call, space),
        **_voter_arguments(call, space, part),
        probes=space.probes,
        scores=space.scores,
        max_blocks=space.sizes.pass_blocks,
        power=space.sizes.rule.prefill_power,
        UNITS=units,
        SEGMENT=SEGMENT_TILES,
        num_stages=2,
    )
    return [*launches, last]


def decode(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    return [decoding.decode(call, space, "sampled" if call.skipping.decode else "dense", scores)]
