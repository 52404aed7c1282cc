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
    BEFORE_EVEN,
    BEFORE_ODD,
    CUT_LISTS,
    CUT_PARTS,
    TOTAL_BLOCKS,
)
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.launches import Launch, launch_triton
from thresher.policy import workspace

CLASSES = 14
"""Of length, half an octave each, from twice a worker's whole share down. The last has no end."""

CUT_CLASSES, EVEN_CLASSES, ODD_CLASSES = tl.constexpr(4), tl.constexpr(5), tl.constexpr(8)
"""A list of more than half a share is cut into parts. An even part has about 3/8 of a share, and an
odd one 1/8."""

SHARE_PARTS = tl.constexpr(workspace.SHARE_PARTS)

MIN_PART_KEYS = tl.constexpr(1024)
"""A part has several steps."""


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
    cuts: tl.tensor,
    first_parts: tl.tensor,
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
    part_keys = tl.maximum(tl.cdiv(tl.sum(lengths), SHARE_PARTS * workers), MIN_PART_KEYS)
    if cuts is not None:
        share = (part_keys * SHARE_PARTS).to(tl.float32)
    earlier, their_parts = tl.zeros([WIDTH], tl.int32), tl.zeros([WIDTH], tl.int32)
    cut = tl.zeros([WIDTH], tl.int32)
    for start in range(0, items, WIDTH):
        count = tl.load(counts + start + lane, start + lane < items, 0)
        theirs = tl.where(count > 0, _class_of(count, share), own)
        earlier += (theirs < own).to(tl.int32)
        if cuts is not None:
            is_cut = theirs < tl.minimum(own, CUT_CLASSES)
            cut += is_cut.to(tl.int32)
            their_parts += tl.where(is_cut, count // part_keys, 0)
    place, part = tl.sum(earlier), tl.sum(their_parts)
    if cuts is not None:
        cut_lists = tl.sum(cut)
        tl.store(cuts + BEFORE_EVEN, place - cut_lists, own == EVEN_CLASSES)
        if own == ODD_CLASSES:
            tl.store(cuts + CUT_LISTS, cut_lists)
            tl.store(cuts + CUT_PARTS, part)
            tl.store(cuts + BEFORE_ODD, place - cut_lists)
            tl.store(first_parts + cut_lists, part)
    for start in range(0, items, WIDTH):
        item, count = _items(counts, start + lane, blocks, num_q_heads, GROUP)
        member = ((count > 0) & (_class_of(count, share) == own)).to(tl.int32)
        places = place + tl.cumsum(member, 0) - 1
        tl.store(order + places, item, member > 0)
        place += tl.sum(member)
        if cuts is not None:  # noqa: SIM102, since Triton decides on the first when it compiles
            if own < CUT_CLASSES:
                parts = member * (count // part_keys)
                tl.store(first_parts + places, part + tl.cumsum(parts, 0) - parts, member > 0)
                part += tl.sum(parts)


def sort_items(
    call: Call, space: Workspace, part: Pass, workers: int, cuts: bool = False
) -> Launch:
    """Follows `make_lists`, whose lists are never empty. Rewinds `next_item`. With `cuts`, it also
    cuts the longest lists into parts."""
    return launch_triton(
        _order,
        (CLASSES, 1, 1),
        totals=space.totals,
        counts=space.counts,
        order=space.order,
        next_item=space.next_item,
        cuts=space.cuts if cuts else None,
        first_parts=space.first_parts if cuts else None,
        first_block=part.first_block,
        max_blocks=space.sizes.pass_blocks,
        num_q_heads=call.num_q_heads,
        workers=workers,
        GROUP=call.group,
        WIDTH=512,
        num_warps=4,
    )
