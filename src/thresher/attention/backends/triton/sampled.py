"""The `sampled` rule's screen and decode."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton import decode as decoding
from thresher.attention.backends.triton.arguments import LENGTH_ARGUMENTS, key_arguments
from thresher.attention.backends.triton.items import (
    ITEM_WORDS,
    KV_LEN,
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

TILE_ENTRIES = tl.constexpr(rule.TILE_KEYS // rule.SAMPLED.prefill_keys)
DOT_ROWS = tl.constexpr(16)
"""The fewest that a product can have."""

SEGMENT_TILES, ELECT_WARPS = 32, 4


@triton.jit
def _cluster(queries: tl.tensor, VOTERS: tl.constexpr) -> tl.tensor:
    """Each query's cluster; see `rules.sampled.voters_of`."""
    rows, gram = tl.arange(0, BLOCK_ROWS), tl.dot(queries, queries.T)
    squares = tl.sum(tl.where(rows[:, None] == rows[None, :], gram, 0.0), 1)
    means = tl.sum(gram, 1) / BLOCK_ROWS
    nearest, labels = (
        squares - 2 * means + tl.sum(means) / BLOCK_ROWS,
        tl.zeros([BLOCK_ROWS], tl.int32),
    )
    for label in tl.static_range(1, VOTERS):
        centre = tl.argmax(nearest, 0)
        dots = tl.sum(tl.where(rows[None, :] == centre, gram, 0.0), 1)
        distances = squares - 2 * dots + tl.sum(tl.where(rows == centre, squares, 0.0))
        labels, nearest = (
            tl.where(distances < nearest, label, labels),
            tl.minimum(nearest, distances),
        )
    return labels


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _elect(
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
    sinks: tl.tensor,
    blocks: tl.tensor,
    totals: tl.tensor,
    voters: tl.tensor,
    voter_seeds: tl.tensor,
    scores: tl.tensor,
    next_item: tl.tensor,
    first_block: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VOTERS: tl.constexpr,
) -> None:
    head, index = tl.program_id(1), tl.program_id(0)
    tl.store(next_item, 0, index == 0)
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    request, token, num_rows, position = load_queries_of(blocks, first_block + index)
    line, end = index.to(tl.int64) * num_q_heads + head, position + num_rows
    is_tail = end + BLOCK_ROWS > tl.load(blocks + (first_block + index) * ITEM_WORDS + KV_LEN)
    local = tl.where(is_tail, 1, tl.maximum(first_local_tile(position), 1))
    for start in range((local - 1) * TILE_ENTRIES, tl.cdiv(end * TILE_ENTRIES, TILE_KEYS), 256):
        entries = start + tl.arange(0, 256)
        entries = tl.where(entries < local * TILE_ENTRIES, entries % TILE_ENTRIES, entries)
        seen = entries * (TILE_KEYS // TILE_ENTRIES) < end
        tl.store(scores + line * max_tiles * TILE_ENTRIES + entries, INF, seen)
    if local == 1:
        return

    queries = tl.load(
        q + query_offsets(q_strides, token + tl.arange(0, BLOCK_ROWS), head, HEAD_DIM)
    )
    voter = tl.arange(0, DOT_ROWS)
    members = voter[:, None] == _cluster(queries, VOTERS)[None, :]
    sizes = tl.sum(members.to(tl.float32), 1)
    means = (
        tl.dot(members.to(tl.float32).to(queries.dtype), queries) / tl.maximum(sizes, 1.0)[:, None]
    )
    means, slots = means.to(queries.dtype), line * VOTERS + voter
    targets = voters + slots[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(targets, means, (voter < VOTERS)[:, None])

    pages, kv_head = page_table + request.to(tl.int64) * table_stride, head // GROUP
    scale *= head_scale(k_scales, kv_head)
    seeds = tl.zeros([DOT_ROWS], tl.float32) + (
        -INF if sinks is None else tl.load(sinks + head) * LOG2_E
    )
    for tile in range(local - 1, tl.cdiv(end, TILE_KEYS)):
        keys = tl.where(tile < local, 0, tile) * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, end, PAGE_SIZE, HEAD_DIM)
        logits = to_logits(tl.dot(means, tile_k.to(means.dtype).T), scale, cap)
        seeds = add_to_seed(seeds, tl.where(keys[None, :] < end, logits, -INF))
    # A voter's share of the queries is part of its seed, which is inf if it has none.
    tl.store(voter_seeds + slots, seeds - tl.log2(sizes / BLOCK_ROWS), voter < VOTERS)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _screen_sampled(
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
    totals: tl.tensor,
    voters: tl.tensor,
    voter_seeds: tl.tensor,
    scores: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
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
    request, _token, num_rows, position = load_queries_of(blocks, block)
    live &= position + num_rows + BLOCK_ROWS <= tl.load(blocks + block * ITEM_WORDS + KV_LEN)
    ends = tl.where(live, first_local_tile(position), 0)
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
    targets = scores + lines[:, None] * max_tiles * TILE_ENTRIES + tl.arange(0, TILE_ENTRIES)
    for tile in range(first_tile, end_tile):
        keys = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, kv_head, keys, None, PAGE_SIZE, HEAD_DIM)
        shares = tl.exp2(
            to_logits(tl.dot(own, tile_k.to(own.dtype).T), scale, cap) - seeds[:, None]
        )
        shares = tl.reshape(shares, [UNITS, VOTERS, TILE_ENTRIES, TILE_KEYS // TILE_ENTRIES])
        tl.store(
            targets + tile * TILE_ENTRIES, tl.sum(tl.sum(shares, 3), 1), (tile < ends)[:, None]
        )


def _voter_arguments(call: Call, space: Workspace, part: Pass) -> dict[str, object]:
    return key_arguments(call, space) | {
        "blocks": space.blocks,
        "totals": space.totals,
        "voters": space.voters.view(call.q.dtype),
        "voter_seeds": space.voter_seeds,
        "scores": space.scores,
        "first_block": part.first_block,
        "VOTERS": space.sizes.rule.block_voters,
    }


def elect(call: Call, space: Workspace, part: Pass) -> Launch:
    """Fills the voters and their seeds, and scores the entries that are always kept.

    Also rewinds `next_item` for the screen that follows.
    """
    return launch_triton(
        _elect,
        (part.blocks, call.num_q_heads, 1),
        **_voter_arguments(call, space, part),
        sinks=call.softmax.sinks,
        next_item=space.next_item,
        num_warps=ELECT_WARPS,
        num_stages=1,
    )


def screen(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    units = (64 if call.head_dim == 256 else 128) // space.sizes.rule.block_voters
    segments = cdiv(next_power_of_2(call.step.max_kv_len), SEGMENT_TILES * rule.TILE_KEYS)
    first = elect(call, space, part)
    second = launch_triton(
        _screen_sampled,
        (cdiv(part.probes * call.group, units), segments, call.kv.num_kv_heads),
        **_voter_arguments(call, space, part),
        probes=space.probes,
        max_blocks=space.sizes.pass_blocks,
        UNITS=units,
        SEGMENT=SEGMENT_TILES,
        num_stages=2,
    )
    return [first, second]


def decode(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    return [decoding.decode(call, space, "sampled" if call.skipping.decode else "dense", scores)]
