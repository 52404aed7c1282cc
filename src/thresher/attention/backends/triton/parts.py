"""Merges the parts of the prefill lists that Hopper's attend has cut along the keys."""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import LENGTH_ARGUMENTS
from thresher.attention.backends.triton.items import CUT_LISTS, load_queries_of
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.backends.triton.tiles import BLOCK_ROWS, INF, query_offsets
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import rule

PROGRAMS, ROWS, PARTS_AT_ONCE = 32, 8, 8


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS)
def _merge_parts(
    cuts: tl.tensor,
    first_parts: tl.tensor,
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
    rows, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)[None, :]
    for number in range(tl.program_id(0), tl.load(cuts + CUT_LISTS), tl.num_programs(0)):
        line, end = tl.load(order + number), tl.load(first_parts + number + 1)
        _request, token, num_rows, _position = load_queries_of(
            blocks, first_block + line // num_q_heads
        )
        real = rows[:, None] < num_rows
        # Each thread has the sums of its own rows, so nothing passes through shared memory.
        top, total = tl.full([ROWS, 1], -INF, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        merged = tl.zeros([ROWS, HEAD_DIM], tl.float32)
        for first in range(tl.load(first_parts + number), end, PARTS):
            for part in tl.static_range(PARTS):
                own = (first + part) * BLOCK_ROWS + rows[:, None]
                # Triton's interpreter broadcasts a comparison of scalars as int32, not as a mask.
                live = real & (tl.full([ROWS, 1], first + part, tl.int32) < end)
                log_sum = tl.load(part_sums + own, live, tl.where(real, -INF, 0.0))
                best = tl.maximum(top, log_sum)
                decay, share = tl.exp2(top - best), tl.exp2(log_sum - best)
                values = tl.load(part_outs + own * HEAD_DIM + columns, live, 0.0).to(tl.float32)
                top, total, merged = best, total * decay + share, merged * decay + values * share
        offsets = query_offsets(out_strides, token + rows, line % num_q_heads, HEAD_DIM)
        tl.store(out + offsets, merged / total, real)


def merge_parts(call: Call, space: Workspace, part: Pass) -> Launch:
    return launch_triton(
        _merge_parts,
        (PROGRAMS, rule.BLOCK_ROWS // ROWS, 1),
        cuts=space.cuts,
        first_parts=space.first_parts,
        order=space.order,
        blocks=space.blocks,
        part_outs=space.part_outs.view(call.q.dtype),
        part_sums=space.part_sums,
        out=call.out,
        out_strides=call.out.stride()[:2],
        first_block=part.first_block,
        num_q_heads=call.num_q_heads,
        HEAD_DIM=call.head_dim,
        PARTS=PARTS_AT_ONCE,
        ROWS=ROWS,
    )
