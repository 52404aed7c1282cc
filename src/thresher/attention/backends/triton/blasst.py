"""The `blasst` rule's screen and decode."""

import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton import decode as decoding
from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
    key_arguments,
)
from thresher.attention.backends.triton.items import (
    TOTAL_BLOCKS,
    load_queries_of,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import (
    BLOCK_ROWS,
    INF,
    TILE_KEYS,
    head_scale,
    load_tile,
    query_offsets,
    to_logits,
)
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS, do_not_specialize_on_alignment=["page_table"])
def _screen_blasst(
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
    totals: tl.tensor,
    scores: tl.tensor,
    first_block: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    index, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    if first_block + index >= tl.load(totals + TOTAL_BLOCKS):
        return
    request, token, num_rows, position = load_queries_of(blocks, first_block + index)
    rows, end = tl.arange(0, BLOCK_ROWS), position + num_rows
    offsets = query_offsets(q_strides, token + rows, head, HEAD_DIM)
    queries = tl.load(q + offsets, (rows < num_rows)[:, None], 0)
    pages = page_table + request.to(tl.int64) * table_stride
    line = scores + (index.to(tl.int64) * num_q_heads + head) * max_tiles
    scale *= head_scale(k_scales, head // GROUP)

    top = tl.where(rows < num_rows, -INF, INF)  # padding rows never vote
    for start in range(0, end, 2 * TILE_KEYS):
        keys = start + tl.arange(0, 2 * TILE_KEYS)
        tile_k = load_tile(k, k_strides, pages, head // GROUP, keys, end, PAGE_SIZE, HEAD_DIM)
        dots = tl.dot(queries, tile_k.to(queries.dtype).T)
        best = tl.max(tl.where(keys[None, :] <= position + rows[:, None], dots, -INF), 1)
        best = tl.where(best == -INF, -INF, to_logits(best, scale, cap))
        halves = start // TILE_KEYS + tl.arange(0, 2)
        tl.store(line + halves, tl.exp2(tl.max(best - top)), halves * TILE_KEYS < end)
        top = tl.maximum(top, best)


def screen(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    launch = launch_triton(
        _screen_blasst,
        (part.blocks, call.num_q_heads, 1),
        **key_arguments(call, space),
        blocks=space.blocks,
        totals=space.totals,
        scores=space.scores,
        first_block=part.first_block,
        num_warps=8,
        num_stages=1 if call.head_dim == 256 else 3,
    )
    return [launch]


def decode(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    if call.skipping.decode is None:
        return [decoding.decode(call, space, "dense")]
    return [decoding.decode(call, space, m, scores, space.maxima) for m in ("maxima", "blasst")]
