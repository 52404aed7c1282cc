"""Turns chosen positions into this rank's cache slots."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.dsa.backends.triton.plan import local_length
from thresher.dsa.shard import Shard
from thresher.gpu.launches import FUSED


@triton.jit(
    do_not_specialize=["table_stride", "table_width", "counting"],
    do_not_specialize_on_alignment=["page_table", "requests", "counter"],
)
def _slots(
    positions: tl.tensor,
    positions_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    counter: tl.tensor,
    counting: tl.tensor,
    k: tl.tensor,
    SHARD: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    pages = page_table + tl.load(requests + token).to(tl.int64) * table_stride
    count = 0
    for first in range(0, k, WIDTH):
        position = tl.load(
            positions + token * positions_stride + first + lane, first + lane < k, -1
        )
        own = local_length(position, SHARD)
        owned = (position >= 0) & (position // SHARD[2] % SHARD[1] == SHARD[0])
        page = tl.load(pages + own // PAGE, owned & (own // PAGE < table_width), -1)
        real = (page >= 0).to(tl.int32)
        tl.store(
            slots + token * k + count + tl.cumsum(real) - 1, page * PAGE + own % PAGE, page >= 0
        )
        count += tl.sum(real)
    for first in range(count, k, WIDTH):
        tl.store(slots + token * k + first + lane, -1, first + lane < k)
    tl.store(lengths + token, count)
    tl.atomic_add(counter, 1, (count > 0) & (counting != 0), sem="relaxed")


def find_slots(
    positions: Tensor,
    page_table: Tensor,
    requests: Tensor,
    page_size: int,
    shard: Shard,
    counter: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's slots, moved to the front of its row and followed by -1, and their number."""
    slots = torch.empty(positions.shape, dtype=torch.int32, device=positions.device)
    lengths = slots.new_empty(len(slots))
    _slots[(len(slots),)](
        positions,
        positions.stride(0),
        page_table,
        page_table.stride(0),
        page_table.shape[1],
        requests,
        slots,
        lengths,
        slots.new_empty(1, dtype=torch.int64) if counter is None else counter,  # one variant
        int(counter is not None),
        slots.shape[1],
        shard.numbers,
        page_size,
        WIDTH=2048,
        num_warps=8,
        **FUSED,
    )
    return slots, lengths
