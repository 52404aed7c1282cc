"""Decode: screen, list and attend in one persistent kernel, split along the keys.

An item is one split of one request for one team, whose query heads are the rows. K is
read once and V only for tiles that pass; `sampled` reads the key copy, and both for single keys.
The last item of a request to finish merges the splits.
`blasst` compares a tile with all earlier ones, so it first takes every tile's maximum.
"""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    key_arguments,
    threshold_arguments,
    value_arguments,
)
from thresher.attention.backends.triton.items import (
    END_TILE,
    FIRST_SIBLING,
    FIRST_TILE,
    ITEM_WORDS,
    SIBLINGS,
    TOTAL_SPLITS,
    load_queries_of,
    load_thresholds,
)
from thresher.attention.backends.triton.rough import rough_logits, rounded_queries
from thresher.attention.backends.triton.tiles import (
    INF,
    LOG2_E,
    TILE_KEYS,
    accumulate,
    add_to_seed,
    draws,
    first_local_tile,
    head_scale,
    load_tile,
    normalise,
    query_offsets,
    to_logits,
)
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch, launch_triton
from thresher.integers import next_power_of_2
from thresher.policy import workspace
from thresher.policy.rule import Phase

PARTIAL_TAIL = tl.constexpr(workspace.PARTIAL_TAIL)


@triton.jit
def _logits(
    queries: tl.tensor,
    positions: tl.tensor,
    tile_k: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
) -> tl.tensor:
    logits = to_logits(tl.dot(queries, tile_k.to(queries.dtype).T), scale, cap)
    return tl.where(keys[None, :] <= positions[:, None], logits, -INF)


@triton.jit
def _per_head(values: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Gives each row the largest value among the rows of its head."""
    if TOKENS > 1:
        by_head = tl.reshape(values, [values.shape[0] // TOKENS, TOKENS])
        values = tl.ravel(tl.broadcast_to(tl.max(by_head, 1, keep_dims=True), by_head.shape))
    return values


@triton.jit
def _merge(
    parts: tl.tensor,
    real: tl.tensor,
    num_splits: tl.tensor,
    split_stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Combines a request's partial results. Other programs wrote them, so loads bypass L1."""
    top = tl.full(real.shape, -INF, tl.float32)
    total = tl.zeros(real.shape, tl.float32)
    sums = tl.zeros([real.shape[0], HEAD_DIM], tl.float32)
    for split in tl.range(0, num_splits, num_stages=1, loop_unroll_factor=4):
        part = parts + split * split_stride
        part_top = tl.load(part + HEAD_DIM, real, 0.0, cache_modifier=".cg")
        part_total = tl.load(part + HEAD_DIM + 1, real, 1.0, cache_modifier=".cg")
        columns = part[:, None] + tl.arange(0, HEAD_DIM)[None, :]
        part_sums = tl.load(columns, real[:, None], 0.0, cache_modifier=".cg")
        # The first split holds the first tile, which is always kept: `new_top` is finite.
        new_top = tl.maximum(top, part_top)
        old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
        top, total = new_top, total * old + part_total * new
        sums = sums * old[:, None] + part_sums * new[:, None]
    return top, total, sums


@triton.jit(
    do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table", "thresholds"]
)
def _decode(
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
    splits: tl.tensor,
    totals: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    maxima: tl.tensor,
    thresholds: tl.tensor,
    threshold_rows: tl.tensor,
    counters: tl.tensor,
    scores: tl.tensor,
    listed: tl.tensor,
    key_copy: tl.tensor,
    copy_strides: tl.tuple,
    layer: tl.tensor,
    first_head: tl.tensor,
    GROUP: tl.constexpr,
    TEAM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MODE: tl.constexpr,
    BITS: tl.constexpr,
    PER_KEY: tl.constexpr,
    ENTRY_KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    teams = num_q_heads // TEAM
    member, row = tl.arange(0, ROWS) // TOKENS, tl.arange(0, ROWS) % TOKENS
    lane = tl.arange(0, TILE_KEYS)
    for item in range(tl.program_id(0), tl.load(totals + TOTAL_SPLITS) * teams, tl.num_programs(0)):
        split, team = item // teams, item % teams
        kv_head = team * TEAM // GROUP
        entry = splits + split * ITEM_WORDS
        request, token, q_len, position = load_queries_of(splits, split)
        request, kv_len = request.to(tl.int64), position + q_len
        first_tile, end_tile = tl.load(entry + FIRST_TILE), tl.load(entry + END_TILE)
        heads = team * TEAM + tl.minimum(member, TEAM - 1)
        real, positions = (member < TEAM) & (row < q_len), position + row
        offsets = query_offsets(q_strides, token + row, heads, HEAD_DIM)
        queries = tl.load(q + offsets, real[:, None], 0)
        pages = page_table + request * table_stride
        k_scale = scale * head_scale(k_scales, kv_head)
        slot = heads * MAX_ROWS + row
        if maxima is not None:
            own_maxima = maxima + (request * num_q_heads * MAX_ROWS + slot) * (max_tiles // 2)
        if scores is not None:
            own_scores = scores + (request * num_q_heads + heads) * max_tiles * (
                TILE_KEYS // ENTRY_KEYS
            )
        if thresholds is not None:
            bars = load_thresholds(thresholds, threshold_rows, num_q_heads, heads, entry, PER_KEY)

        top, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, HEAD_DIM], tl.float32)
        skipped = 0
        if MODE == "dense":  # over all tiles, or over those that a screen has listed
            line = (request * teams + team) * max_tiles
            for tile in range(first_tile, end_tile):
                if listed is None or tl.load(listed + line + tile) != 0:
                    keys = tile * TILE_KEYS + lane
                    tile_k = load_tile(
                        k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM
                    )
                    tile_v = load_tile(
                        v, v_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM
                    )
                    logits = _logits(queries, positions, tile_k, keys, k_scale, cap)
                    top, total, sums = accumulate(
                        logits, tile_v.to(queries.dtype), top, total, sums
                    )
                else:
                    skipped += TEAM
        elif MODE == "screened":
            local = first_local_tile(position)
            seed = tl.where(real, -INF, INF)  # padding rows never vote
            for tile in range(local - 1, tl.cdiv(kv_len, TILE_KEYS)):
                keys = tl.where(tile < local, 0, tile) * TILE_KEYS + lane
                tile_k = load_tile(k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM)
                logits = _logits(queries, positions, tile_k, keys, k_scale, cap)
                seed = tl.maximum(seed, tl.max(logits, 1))
            floor = tl.where(real, seed + tl.log2(bars), INF)
            for tile in range(first_tile, end_tile):
                keys = tile * TILE_KEYS + lane
                tile_k = load_tile(k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM)
                logits = _logits(queries, positions, tile_k, keys, k_scale, cap)
                forced = (tile == 0) | (tile >= local)
                if scores is not None:
                    score = tl.exp2(_per_head(tl.max(logits, 1) - seed, TOKENS))
                    tl.store(own_scores + tile, tl.where(forced, INF, score), real & (row == 0))
                if (tl.max((logits >= floor[:, None]).to(tl.int32)) > 0) | forced:
                    tile_v = load_tile(
                        v, v_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM
                    ).to(queries.dtype)
                    top, total, sums = accumulate(logits, tile_v, top, total, sums)
                else:
                    skipped += TEAM
        elif MODE == "sampled":
            rough = queries if key_copy is None else rounded_queries(queries, BITS)
            rough_scale = k_scale if key_copy is None else scale
            cache = (k, k_strides, key_copy, copy_strides, pages, kv_head, kv_len, rough_scale, cap)
            local, bar = first_local_tile(position), tl.min(bars)
            seed = top if sinks is None else tl.load(sinks + heads) * LOG2_E
            for tile in range(tl.maximum(local, 1) - 1, tl.cdiv(kv_len, TILE_KEYS)):
                keys = tl.where(tile < local, 0, tile) * TILE_KEYS + lane
                logits = rough_logits(rough, positions, keys, cache, PAGE_SIZE, HEAD_DIM, BITS)
                seed = add_to_seed(seed, logits)
            # The mean over the rows is part of the seed, and padding rows add nothing to it.
            seed = tl.where(real, seed + 0.5 * tl.log2(q_len * (TEAM * 1.0)), INF)
            for tile in range(first_tile, end_tile):
                keys = tile * TILE_KEYS + lane
                logits = rough_logits(rough, positions, keys, cache, PAGE_SIZE, HEAD_DIM, BITS)
                score = tl.sqrt(tl.sum(tl.exp2(2 * (logits - seed[:, None])), 0))
                score = tl.where((tile == 0) | (tile >= local), INF, score)
                if scores is not None:
                    wanted = (real & (row == 0))[:, None] & (keys < kv_len)[None, :]
                    tl.store(own_scores[:, None] + keys[None, :], score[None, :], wanted)
                chance = draws(layer, first_head + team * TEAM, position, keys)
                keep = (keys < kv_len) & (score >= bar * chance)
                skipped += TEAM * tl.sum(((keys < kv_len) & ~keep).to(tl.int32))
                if tl.max(keep.to(tl.int32)) > 0:
                    ends = tl.where(keep, kv_len, 0)  # so that only the kept rows are read
                    tile_k = load_tile(
                        k, k_strides, pages, kv_head, keys, ends, PAGE_SIZE, HEAD_DIM
                    )
                    tile_v = load_tile(
                        v, v_strides, pages, kv_head, keys, ends, PAGE_SIZE, HEAD_DIM
                    )
                    biases = tl.where(keep, tl.where(score < bar, tl.log2(bar / score), 0.0), -INF)
                    logits = (
                        _logits(queries, positions, tile_k, keys, k_scale, cap) + biases[None, :]
                    )
                    top, total, sums = accumulate(
                        logits, tile_v.to(queries.dtype), top, total, sums
                    )
        elif MODE == "maxima":
            best = top
            for tile in range(first_tile, end_tile):
                keys = tile * TILE_KEYS + lane
                tile_k = load_tile(k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM)
                logits = _logits(queries, positions, tile_k, keys, k_scale, cap)
                best = tl.maximum(tl.where(tile % 2 == 0, -INF, best), tl.max(logits, 1))
                tl.store(own_maxima + tile // 2, best, real)
        else:
            earlier = tl.where(real, -INF, INF)  # padding rows never vote
            for start in range(0, first_tile // 2, TILE_KEYS):
                before = real[:, None] & (start + lane < first_tile // 2)[None, :]
                line = tl.load(own_maxima[:, None] + start + lane[None, :], before, -INF)
                earlier = tl.maximum(earlier, tl.max(line, 1))
            for tile in range(first_tile, end_tile):
                best = tl.load(own_maxima + tile // 2, real, -INF)
                score = tl.exp2(_per_head(best - earlier, TOKENS))
                keep = real & ~(score < bars)
                earlier = tl.where(tile % 2 == 0, earlier, tl.maximum(earlier, best))
                skipped += tl.sum((real & ~keep & (row == 0) & (tile % 2 == 0)).to(tl.int32))
                if scores is not None:
                    tl.store(own_scores + tile, score, real & (row == 0))
                if tl.max(keep.to(tl.int32)) > 0:
                    keys = tile * TILE_KEYS + lane
                    tile_k = load_tile(
                        k, k_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM
                    )
                    tile_v = load_tile(
                        v, v_strides, pages, kv_head, keys, kv_len, PAGE_SIZE, HEAD_DIM
                    ).to(queries.dtype)
                    logits = _logits(queries, positions, tile_k, keys, k_scale, cap)
                    logits = tl.where(keep[:, None], logits, -INF)
                    top, total, sums = accumulate(logits, tile_v, top, total, sums)

        if MODE != "maxima":
            if counters is not None:
                own_keys = tl.minimum(end_tile * TILE_KEYS, kv_len) - first_tile * TILE_KEYS
                seen = tl.cdiv(own_keys, ENTRY_KEYS * SPAN) * TEAM
                tl.atomic_add(counters, seen.to(tl.int64), sem="relaxed")
                tl.atomic_add(counters + 1, skipped, sem="relaxed")
            split_stride = num_q_heads * MAX_ROWS * (HEAD_DIM + PARTIAL_TAIL)
            parts = partials + slot * (HEAD_DIM + PARTIAL_TAIL)
            part = parts + split * split_stride
            tl.store(part[:, None] + tl.arange(0, HEAD_DIM)[None, :], sums, real[:, None])
            tl.store(part + HEAD_DIM, top, real)
            tl.store(part + HEAD_DIM + 1, total, real)
            tl.debug_barrier()
            arrived, siblings = (
                arrivals + request * teams + team,
                tl.load(entry + SIBLINGS),
            )
            if tl.atomic_add(arrived, 1, sem="acq_rel") == siblings - 1:
                tl.store(arrived, 0)
                parts += tl.load(entry + FIRST_SIBLING) * split_stride
                top, total, sums = _merge(parts, real, siblings, split_stride, HEAD_DIM)
                result = normalise(sums, top, total, sinks, heads) * head_scale(v_scales, kv_head)
                offsets = query_offsets(out_strides, token + row, heads, HEAD_DIM)
                tl.store(out + offsets, result, real[:, None])


def decode(
    call: Call,
    space: Workspace,
    mode: str,
    scores: Tensor | None = None,
    maxima: Tensor | None = None,
    listed: Tensor | None = None,
) -> Launch:
    """`mode` names one of the kernel's branches, each of which is compiled on its own."""
    max_rows = space.sizes.routing.max_decode_rows
    copy = call.kv.key_copy if mode == "sampled" else None
    tokens = next_power_of_2(max_rows)
    rows = max(16, next_power_of_2(space.sizes.team_heads) * tokens)
    # Occupancy hides the wait for V, so registers are capped to fit this many programs.
    programs = 4 if rows * call.head_dim <= 16 * 128 else 2
    return launch_triton(
        _decode,
        (programs * multiprocessors(space.device), 1, 1),
        **key_arguments(call, space),
        **value_arguments(call),
        **threshold_arguments(None if mode == "dense" else call.skipping.decode),
        splits=space.splits,
        totals=space.totals,
        partials=space.partials,
        arrivals=space.arrivals,
        maxima=maxima,
        counters=call.counters.get(Phase.DECODE),
        scores=scores,
        listed=listed,
        MODE=mode,
        TEAM=space.sizes.team_heads,
        key_copy=copy,
        BITS=0 if copy is None else call.kv.copy_bits,
        copy_strides=None if copy is None else copy.stride()[:3],
        layer=call.skipping.layer,
        first_head=call.skipping.first_head,
        ENTRY_KEYS=space.sizes.rule.decode_keys,
        SPAN=space.sizes.rule.span,
        MAX_ROWS=max_rows,
        TOKENS=tokens,
        ROWS=rows,
        num_stages=2,
        maxnreg=min(512 // programs, 255),
    )
