"""Fills `order`: the (block, head) lists in the order in which a persistent grid takes them.

Long lists go first, or the last of them would keep one multiprocessor busy while all others idle.
Lists of like length stay together by KV head, newest block first, so that they share L2.
"""

import triton
import triton.language as tl

from thresher.attention.backends.triton.arguments import (
    LENGTH_ARGUMENTS,
)
from thresher.attention.backends.triton.items import (
    TOTAL_BLOCKS,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import workspace

CLASSES = 14
"""Of length, half an octave each, from twice a worker's whole share down. The last has no end."""

SPLIT_CLASSES = tl.constexpr(4)
"""A list of more than half a share is worth cutting into parts..."""

MIN_SPLIT_SHARE = tl.constexpr(4096.0)
"""...if each part then has several steps."""

SPLIT_LISTS = tl.constexpr(workspace.SPLIT_LISTS)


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
    totals: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    next_item: tl.tensor,
    split_lists: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
    num_q_heads: tl.tensor,
    workers: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    own, lane = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(next_item, 0)
    blocks = tl.minimum(tl.load(totals + TOTAL_BLOCKS) - first_block, max_blocks)
    items = blocks * num_q_heads
    lengths = tl.zeros([WIDTH], tl.int32)
    for start in range(0, items, WIDTH):
        lengths += tl.load(counts + start + lane, start + lane < items, 0)
    share = tl.sum(lengths).to(tl.float32) / workers
    if split_lists is not None:
        share = tl.maximum(share, MIN_SPLIT_SHARE)
    earlier = tl.zeros([WIDTH], tl.int32)
    for start in range(0, items, WIDTH):
        count = tl.load(counts + start + lane, start + lane < items, 0)
        earlier += ((count > 0) & (_class_of(count, share) < own)).to(tl.int32)
    place = tl.sum(earlier)
    if split_lists is not None:
        tl.store(split_lists, tl.minimum(place, SPLIT_LISTS), own == SPLIT_CLASSES)
    for start in range(0, items, WIDTH):
        item, count = _items(counts, start + lane, blocks, num_q_heads, GROUP)
        member = ((count > 0) & (_class_of(count, share) == own)).to(tl.int32)
        tl.store(order + place + tl.cumsum(member, 0) - 1, item, member > 0)
        place += tl.sum(member)


def sort_items(
    call: Call, space: Workspace, part: Pass, workers: int, splits: bool = False
) -> Launch:
    """Follows `make_lists`, whose lists are never empty. Rewinds `next_item`. With `splits`,
    it also counts the `split_lists`."""
    return launch_triton(
        _order,
        (CLASSES, 1, 1),
        totals=space.totals,
        counts=space.counts,
        order=space.order,
        next_item=space.next_item,
        split_lists=space.split_lists if splits else None,
        first_block=part.first_block,
        max_blocks=space.sizes.pass_blocks,
        num_q_heads=call.num_q_heads,
        workers=workers,
        GROUP=call.group,
        WIDTH=2048,
        num_warps=16,
    )
