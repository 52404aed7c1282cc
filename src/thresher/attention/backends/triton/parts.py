"""Merges the parts of the prefill lists that Hopper's attend has cut along the keys."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import LENGTH_ARGUMENTS
from thresher.attention.backends.triton.items import load_queries_of
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import BLOCK_ROWS, INF, query_offsets
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import rule
from thresher.policy.workspace import LIST_PARTS

ROWS = 16


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS)
def _merge_parts(
    split_lists: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    part_outs: tl.tensor,
    part_sums: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    first_block: tl.tensor,
    num_q_heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    number, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if number >= tl.load(split_lists):
        return
    line = tl.load(order + number)
    _request, token, num_rows, _position = load_queries_of(
        blocks, first_block + line // num_q_heads
    )
    slots, real = number * PARTS * BLOCK_ROWS + rows[:, None], rows[:, None] < num_rows
    columns = tl.arange(0, HEAD_DIM)[None, :]
    # Each thread has the sums of its own rows, so nothing passes through shared memory.
    top, total = tl.full([ROWS, 1], -INF, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    merged = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for part in tl.static_range(PARTS):
        own = slots + part * BLOCK_ROWS
        log_sum = tl.load(part_sums + own, real, 0.0)
        best = tl.maximum(top, log_sum)
        decay, share = tl.exp2(top - best), tl.exp2(log_sum - best)
        values = tl.load(part_outs + own * HEAD_DIM + columns, real, 0.0).to(tl.float32)
        top, total, merged = best, total * decay + share, merged * decay + values * share
    offsets = query_offsets(out_strides, token + rows, line % num_q_heads, HEAD_DIM)
    tl.store(out + offsets, merged / total, real)


def merge_parts(call: Call, space: Workspace, part: Pass) -> Launch:
    return launch_triton(
        _merge_parts,
        (space.part_sums.shape[0] // LIST_PARTS, rule.BLOCK_ROWS // ROWS, 1),
        split_lists=space.split_lists,
        order=space.order,
        blocks=space.blocks,
        part_outs=space.part_outs.view(call.q.dtype),
        part_sums=space.part_sums,
        out=call.out,
        out_strides=call.out.stride()[:2],
        first_block=part.first_block,
        num_q_heads=call.num_q_heads,
        HEAD_DIM=call.head_dim,
        PARTS=LIST_PARTS,
        ROWS=ROWS,
    )
