"""Fills Plan.order: the (block, head) items in the order in which a persistent grid takes them.

Long lists go first, or the last of them would keep one multiprocessor busy while all others idle.
Lists of like length stay together by KV head, newest block first, so that they share L2.
"""

import triton
import triton.language as tl

from thresher.attention.backends.triton.call import LENGTH_ARGUMENTS, Call
from thresher.gpu.launches import Launch, launch_triton

CLASSES = 14
"""Of length, half an octave each, from twice a worker's whole share down. The last has no end."""


@triton.jit
def _items(
    counts: tl.tensor,
    number: tl.tensor,
    blocks: tl.tensor,
    num_q_heads: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """The items at these places of the unsorted order, and their lengths; 0 past the end."""
    block = blocks - 1 - number // GROUP % blocks
    item = block * num_q_heads + number // (GROUP * blocks) * GROUP + number % GROUP
    return item, tl.load(counts + item, number < blocks * num_q_heads, 0)


@triton.jit
def _class_of(count: tl.tensor, share: tl.tensor) -> tl.tensor:
    halves = 2 * tl.log2(2 * share / tl.maximum(count, 1))
    return tl.minimum(tl.maximum(halves.to(tl.int32), 0), tl.num_programs(0) - 1)


@triton.jit(do_not_specialize=LENGTH_ARGUMENTS)
def _order(
    num_blocks: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    next_item: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
    num_q_heads: tl.tensor,
    workers: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    own, lane = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(next_item, 0)
    blocks = tl.minimum(tl.load(num_blocks) - first_block, max_blocks)
    items = blocks * num_q_heads
    totals = tl.zeros([WIDTH], tl.int32)
    for start in range(0, items, WIDTH):
        totals += tl.load(counts + start + lane, start + lane < items, 0)
    share = tl.sum(totals).to(tl.float32) / workers
    earlier = tl.zeros([WIDTH], tl.int32)
    for start in range(0, items, WIDTH):
        count = tl.load(counts + start + lane, start + lane < items, 0)
        earlier += ((count > 0) & (_class_of(count, share) < own)).to(tl.int32)
    place = tl.sum(earlier)
    for start in range(0, items, WIDTH):
        item, count = _items(counts, start + lane, blocks, num_q_heads, GROUP)
        member = ((count > 0) & (_class_of(count, share) == own)).to(tl.int32)
        tl.store(order + place + tl.cumsum(member, 0) - 1, item, member > 0)
        place += tl.sum(member)


def sort_items(call: Call, first_block: int, workers: int) -> Launch:
    """Follows `make_lists`, whose lists are never empty. Also rewinds Plan.next_item."""
    plan = call.plan
    return launch_triton(
        _order,
        (CLASSES, 1, 1),
        num_blocks=plan.num_blocks,
        counts=plan.counts,
        order=plan.order,
        next_item=plan.next_item,
        first_block=first_block,
        max_blocks=plan.pass_blocks,
        num_q_heads=call.num_q_heads,
        workers=workers,
        GROUP=call.group,
        WIDTH=2048,
        num_warps=16,
    )
