"""Turns a ragged batch into work items, on the device and once for all layers."""

from types import FunctionType

import triton
import triton.language as tl

from thresher.attention.backends.triton.items import (
    END_TILE,
    FIRST_SIBLING,
    FIRST_TILE,
    IS_LAST,
    ITEM_WORDS,
    KV_LEN,
    NUM_ROWS,
    POSITION,
    PREFILL_TILES,
    REQUEST,
    SIBLINGS,
    THRESHOLD_ROW,
    TOKEN,
    TOTAL_BLOCKS,
    TOTAL_PROBES,
    TOTAL_SPLITS,
)
from thresher.attention.backends.triton.tiles import (
    BLOCK_PROBES,
    BLOCK_ROWS,
    LENGTH_STEP,
    TILE_KEYS,
)
from thresher.attention.call import Step
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import routing

MIN_SPLIT_TILES = tl.constexpr(8)

STRETCHES = tl.constexpr(16)
"""Splits may be up to twice as long as their target, in so many steps."""

# The host's own function. Triton wants its language among the globals of what it compiles,
# and reads annotations there too.
_route = triton.jit(FunctionType(routing.route.__code__, globals() | {"Any": tl.tensor}))

_SCALARS = ["num_requests", "max_tokens", "max_kv_len", "target_splits", "round_splits"]
_SCALARS += ["max_decode_rows", "min_prefill_rows", "min_prefill_len", "min_decode_len"]
_SCALARS += ["skip_prefill_len", "skip_decode_len"]


@triton.jit
def _work_of(
    batch: tl.tuple,
    request: tl.tensor,
    end_request: tl.tensor,
    limits: tl.tuple,
    probing: tl.tuple,
) -> tl.tuple:
    """For each request: its prefill blocks, probes and tiles, and its decode tiles."""
    cu_seqlens_q, kv_lens, max_tokens, max_kv_len = batch
    each, tail_blocks, multiple = probing
    real = request < end_request
    end, kv_len = tl.load(cu_seqlens_q + request + 1, real, 0), tl.load(kv_lens + request, real, 0)
    q_len = end - tl.load(cu_seqlens_q + request, real, 0)
    fits = (end <= max_tokens) & (kv_len <= max_kv_len)  # or it would overrun the workspace
    prefill, decode = _route(tl.where(fits, q_len, 0), kv_len, limits)
    blocks = tl.where(prefill, tl.cdiv(q_len, BLOCK_ROWS), 0)
    tail = tl.minimum(blocks, tail_blocks)
    probes = (blocks - tail) * each + tail * BLOCK_PROBES
    probes, tiles = tl.cdiv(probes, multiple) * multiple, tl.cdiv(kv_len, TILE_KEYS)
    return blocks, probes, tl.where(prefill, tiles, 0), tl.where(decode, tiles, 0)


@triton.jit
def _store_items(
    items: tl.tensor,
    real: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    skips: tl.tensor,
    first_sibling: tl.tensor,
    siblings: tl.tensor,
) -> None:
    request, token, rows, position = queries
    kv_len, first_tile, end_tile = keys
    tl.store(items + REQUEST, request, real)
    tl.store(items + TOKEN, token, real)
    tl.store(items + NUM_ROWS, rows, real)
    tl.store(items + POSITION, position, real)
    tl.store(items + KV_LEN, kv_len, real)
    tl.store(items + FIRST_TILE, first_tile, real)
    tl.store(items + END_TILE, end_tile, real)
    tl.store(items + THRESHOLD_ROW, tl.where(skips, (position + rows) // LENGTH_STEP, -1), real)
    tl.store(items + FIRST_SIBLING, first_sibling, real)
    tl.store(items + SIBLINGS, siblings, real)


@triton.jit(
    do_not_specialize=_SCALARS,
    do_not_specialize_on_alignment=["cu_seqlens_q", "kv_lens", "dense", "continues"],
)
def _plan(
    cu_seqlens_q: tl.tensor,
    kv_lens: tl.tensor,
    dense: tl.tensor,
    continues: tl.tensor,
    totals: tl.tensor,
    blocks: tl.tensor,
    probes: tl.tensor,
    splits: tl.tensor,
    left_kv_lens: tl.tensor,
    num_requests: tl.tensor,
    max_tokens: tl.tensor,
    max_kv_len: tl.tensor,
    target_splits: tl.tensor,
    round_splits: tl.tensor,
    max_decode_rows: tl.tensor,
    min_prefill_rows: tl.tensor,
    min_prefill_len: tl.tensor,
    min_decode_len: tl.tensor,
    skip_prefill_len: tl.tensor,
    skip_decode_len: tl.tensor,
    EACH: tl.constexpr,
    TAIL_BLOCKS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    MAX_ROUNDS: tl.constexpr,
    ROUND_TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, WIDTH)
    batch = (cu_seqlens_q, kv_lens, max_tokens, max_kv_len)
    limits = (max_decode_rows, min_prefill_rows, min_prefill_len, min_decode_len)
    probing = (EACH, TAIL_BLOCKS, MULTIPLE)  # see Rule.probes
    all_tiles, longest = 0, 0
    for start in range(0, num_requests, WIDTH):
        _b, _p, prefill_tiles, decode_tiles = _work_of(
            batch, start + lane, num_requests, limits, probing
        )
        all_tiles += tl.sum(decode_tiles)
        longest = tl.maximum(longest, tl.max(prefill_tiles))
    rounds = tl.minimum(tl.maximum(all_tiles // (target_splits * ROUND_TILES), 1), MAX_ROUNDS)
    # Even, so that no split cuts a `blasst` tile.
    split_tiles = tl.maximum(tl.cdiv(all_tiles, 2 * rounds * target_splits) * 2, MIN_SPLIT_TILES)
    if (round_splits > 0) & (all_tiles > 0):  # a few splits too many would cost another round
        stretched = tl.cdiv(split_tiles * (STRETCHES + tl.arange(0, STRETCHES)), 2 * STRETCHES) * 2
        counts = tl.zeros([STRETCHES], tl.int32)
        for start in range(0, num_requests, WIDTH):
            _b, _p, _t, their_tiles = _work_of(batch, start + lane, num_requests, limits, probing)
            counts += tl.sum(tl.cdiv(their_tiles[None, :], stretched[:, None]), 1)
        fits = counts <= rounds * round_splits
        shortest = tl.min(tl.where(fits, stretched, 2 * split_tiles + 2))
        split_tiles = tl.where(shortest > 2 * split_tiles, split_tiles, shortest)
    first_block, first_probe, first_split = 0, 0, 0
    for start in range(0, request, WIDTH):
        their_blocks, their_probes, _t, their_tiles = _work_of(
            batch, start + lane, request, limits, probing
        )
        first_block += tl.sum(their_blocks)
        first_probe += tl.sum(their_probes)
        first_split += tl.sum(tl.cdiv(their_tiles, split_tiles))

    num_blocks, num_probes, _, tiles = _work_of(batch, request, num_requests, limits, probing)
    num_splits = tl.cdiv(tiles, split_tiles)
    split_tiles = tl.cdiv(tiles, 2 * tl.maximum(num_splits, 1)) * 2
    token, kv_len = tl.load(cu_seqlens_q + request), tl.load(kv_lens + request)
    q_len = tl.load(cu_seqlens_q + request + 1) - token
    skips = kv_len >= tl.where(num_blocks > 0, skip_prefill_len, skip_decode_len)
    if dense is not None:
        skips &= tl.load(dense + request) == 0
    tl.store(left_kv_lens + request, tl.where(num_blocks + num_splits > 0, 0, kv_len))
    if request == num_requests - 1:
        tl.store(totals + TOTAL_BLOCKS, first_block + num_blocks)
        tl.store(totals + TOTAL_PROBES, first_probe + num_probes)
        tl.store(totals + TOTAL_SPLITS, first_split + num_splits)
        tl.store(totals + PREFILL_TILES, longest)

    last_rows = 2 * BLOCK_ROWS
    if continues is not None:
        last_rows = tl.where(tl.load(continues + request) != 0, BLOCK_ROWS, last_rows)
    for start in range(0, num_blocks, WIDTH):
        block, row = first_block + start + lane, (start + lane) * BLOCK_ROWS
        rows, position = tl.minimum(q_len - row, BLOCK_ROWS), kv_len - q_len + row
        _store_items(
            blocks + block * ITEM_WORDS,
            start + lane < num_blocks,
            (request, token + row, rows, position),
            (kv_len, 0, tl.cdiv(position + rows, TILE_KEYS)),
            skips,
            block,
            1,
        )
        is_last = (q_len - row < last_rows).to(tl.int32)
        tl.store(blocks + block * ITEM_WORDS + IS_LAST, is_last, start + lane < num_blocks)
    strided, stride = tl.maximum(num_blocks - TAIL_BLOCKS, 0) * EACH, BLOCK_PROBES // EACH
    for start in range(0, num_probes, WIDTH):
        probe = start + lane
        code = tl.where(probe < strided, (probe + 1) * stride - 1, probe + strided * (stride - 1))
        code = tl.where(code < num_blocks * BLOCK_PROBES, code + first_block * BLOCK_PROBES, -1)
        tl.store(probes + first_probe + probe, code, probe < num_probes)
    for start in range(0, num_splits, WIDTH):
        split = start + lane
        _store_items(
            splits + (first_split + split) * ITEM_WORDS,
            split < num_splits,
            (request, token, q_len, kv_len - q_len),
            (kv_len, split * split_tiles, tl.minimum((split + 1) * split_tiles, tiles)),
            skips,
            first_split,
            num_splits,
        )


def fill(space: Workspace, step: Step) -> Launch:
    batch, sizes = step.batch, space.sizes
    each, tail_blocks, multiple = sizes.rule.probes
    return launch_triton(
        _plan,
        (batch.num_requests, 1, 1),
        cu_seqlens_q=batch.cu_seqlens_q,
        kv_lens=batch.kv_lens,
        dense=step.dense,
        continues=step.continues,
        totals=space.totals,
        blocks=space.blocks,
        probes=space.probes,
        splits=space.splits,
        left_kv_lens=space.left_kv_lens,
        num_requests=batch.num_requests,
        max_tokens=sizes.capacity.max_tokens,
        max_kv_len=sizes.capacity.max_kv_len,
        target_splits=sizes.target_splits,
        round_splits=sizes.round_splits,
        **vars(sizes.routing),
        EACH=each,
        TAIL_BLOCKS=tail_blocks,
        MULTIPLE=multiple,
        MAX_ROUNDS=sizes.max_rounds,
        ROUND_TILES=sizes.round_tiles,
        WIDTH=128,
    )
