"""Turns a ragged batch into lists of work, on the device and once for all layers."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from thresher.attention.backends.triton.tiles import (
    BLOCK_PROBES,
    BLOCK_ROWS,
    TAIL_BLOCKS,
    TILE_KEYS,
)
from thresher.attention.options import Routing
from thresher.integers import cdiv, round_up
from thresher.paging.batch import RaggedBatch
from thresher.policy import rule

PREFILL_SCRATCH_BYTES = 256 << 20
"""Tile weights and lists stay within this; a batch that needs more goes in several passes."""

PROBE_GROUP = tl.constexpr(32)
"""A request's probes are padded to a multiple of this, so no screening program straddles two."""

SPLIT_FIELDS = tl.constexpr(8)
MIN_SPLIT_TILES = tl.constexpr(8)


@triton.jit
def _route(
    cu_seqlens_q: tl.tensor,
    kv_lens: tl.tensor,
    request: tl.tensor,
    num_requests: tl.tensor,
    routing: tl.constexpr,
) -> tl.tuple:
    """Per request: (prefill blocks, probes, decode tiles, prefill tiles). See Routing.phase."""
    real = request < num_requests
    q_len = tl.load(cu_seqlens_q + request + 1, real, 0) - tl.load(cu_seqlens_q + request, real, 0)
    kv_len = tl.load(kv_lens + request, real, 0)
    live, few = (q_len > 0) & (kv_len >= q_len), q_len <= routing[0]
    prefill = live & ~few & (q_len >= routing[1]) & (kv_len >= routing[2])
    blocks = tl.where(prefill, tl.cdiv(q_len, BLOCK_ROWS), 0)
    tail = tl.minimum(blocks, TAIL_BLOCKS)
    probes = (blocks - tail) * (BLOCK_PROBES // routing[4]) + tail * BLOCK_PROBES
    probes, tiles = tl.cdiv(probes, PROBE_GROUP) * PROBE_GROUP, tl.cdiv(kv_len, TILE_KEYS)
    decode = live & few & (kv_len >= routing[3])
    return blocks, probes, tl.where(decode, tiles, 0), tl.where(prefill, tiles, 0)


@triton.jit(
    do_not_specialize=["num_requests", "target_splits"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "kv_lens"],
)
def _plan(
    cu_seqlens_q: tl.tensor,
    kv_lens: tl.tensor,
    totals: tl.tensor,
    blocks: tl.tensor,
    probes: tl.tensor,
    splits: tl.tensor,
    dense_kv_lens: tl.tensor,
    num_requests: tl.tensor,
    target_splits: tl.tensor,
    ROUTING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, WIDTH)
    all_tiles, longest = 0, 0
    for start in range(0, num_requests, WIDTH):
        others = _route(cu_seqlens_q, kv_lens, start + lane, num_requests, ROUTING)
        all_tiles += tl.sum(others[2])
        longest = tl.maximum(longest, tl.max(others[3]))
    # Even, so that no split cuts a `blasst` tile.
    split_tiles = tl.maximum(tl.cdiv(all_tiles, 2 * target_splits) * 2, MIN_SPLIT_TILES)
    first_block, first_probe, first_split = 0, 0, 0
    for start in range(0, request, WIDTH):
        earlier = _route(cu_seqlens_q, kv_lens, start + lane, request, ROUTING)
        first_block += tl.sum(earlier[0])
        first_probe += tl.sum(earlier[1])
        first_split += tl.sum(tl.cdiv(earlier[2], split_tiles))

    num_blocks, num_probes, tiles, _ = _route(cu_seqlens_q, kv_lens, request, num_requests, ROUTING)
    num_splits = tl.cdiv(tiles, split_tiles)
    split_tiles = tl.cdiv(tiles, 2 * tl.maximum(num_splits, 1)) * 2
    token, kv_len = tl.load(cu_seqlens_q + request), tl.load(kv_lens + request)
    q_len = tl.load(cu_seqlens_q + request + 1) - token
    tl.store(dense_kv_lens + request, tl.where(num_blocks + num_splits > 0, 0, kv_len))
    if request == num_requests - 1:
        tl.store(totals, first_block + num_blocks)
        tl.store(totals + 4, first_probe + num_probes)
        tl.store(totals + 5, longest)
        tl.store(totals + 8, first_split + num_splits)

    for start in range(0, num_blocks, WIDTH):
        row, real = (start + lane) * BLOCK_ROWS, start + lane < num_blocks
        entry = blocks + (first_block + start + lane) * 4
        tl.store(entry, request, real)
        tl.store(entry + 1, token + row, real)
        tl.store(entry + 2, tl.minimum(q_len - row, BLOCK_ROWS), real)
        tl.store(entry + 3, kv_len - q_len + row, real)
    stride = ROUTING[4]
    sampled = tl.maximum(num_blocks - TAIL_BLOCKS, 0) * (BLOCK_PROBES // stride)
    for start in range(0, num_probes, WIDTH):
        probe = start + lane
        code = tl.where(probe < sampled, (probe + 1) * stride - 1, probe + sampled * (stride - 1))
        code = tl.where(code < num_blocks * BLOCK_PROBES, code + first_block * BLOCK_PROBES, -1)
        tl.store(probes + first_probe + probe, code, probe < num_probes)
    for start in range(0, num_splits, WIDTH):
        split, real = start + lane, start + lane < num_splits
        entry = splits + (first_split + split) * SPLIT_FIELDS
        tl.store(entry, request, real)
        tl.store(entry + 1, token, real)
        tl.store(entry + 2, q_len, real)
        tl.store(entry + 3, kv_len, real)
        tl.store(entry + 4, split * split_tiles, real)
        tl.store(entry + 5, tl.minimum((split + 1) * split_tiles, tiles), real)
        tl.store(entry + 6, first_split, real)
        tl.store(entry + 7, num_splits, real)


@dataclass(frozen=True)
class Capacity:
    """The largest batch a plan can hold, and the layers' shape."""

    max_requests: int
    max_tokens: int
    max_kv_len: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def max_tiles(self) -> int:
        return rule.max_tiles(self.max_kv_len)


def prefill_bounds(num_requests: int, num_tokens: int, routing: Routing) -> tuple[int, int]:
    """The most blocks and probes that such a batch can have."""
    fewest_rows = max(routing.min_prefill_rows, routing.max_decode_rows + 1)
    chunks = min(num_requests, num_tokens // fewest_rows)
    blocks = chunks + (num_tokens - chunks) // rule.BLOCK_ROWS if chunks else 0
    each = rule.BLOCK_PROBES // routing.query_stride
    extra = rule.TAIL_BLOCKS * (rule.BLOCK_PROBES - each) + PROBE_GROUP.value - 1
    return blocks, blocks * each + chunks * extra


class Plan:
    """Work lists and scratch memory for batches within a capacity.

    Addresses never change, so a CUDA graph may capture the kernels while `fill` runs outside it.
    Scratch is allocated on first use; `reserve` allocates all of it.

    num_blocks, num_probes, num_splits: counts. The second is followed by the number of tiles of
        the longest prefill request.
    blocks: `[n, 4]` request, first token, rows, first position.
    probes: block * BLOCK_PROBES + remainder of its rows, or -1.
    splits: `[n, 8]` request, first token, rows, kv_len, first tile, end tile, and the request's
        first split and number of splits.
    dense_kv_lens: `kv_lens` with 0 for the requests that we take.
    """

    def __init__(
        self, capacity: Capacity, routing: Routing, device: torch.device, decode_items: int
    ) -> None:
        """Decode is cut into about `decode_items` (split, KV head) pairs."""
        self.capacity, self.routing, self.device = capacity, routing, device
        self._idle = False  # whether the lists are known to be empty
        self.max_blocks, self.max_probes = prefill_bounds(
            capacity.max_requests, capacity.max_tokens, routing
        )
        self.target_splits = cdiv(decode_items, capacity.num_kv_heads)
        self.max_splits = self.target_splits + capacity.max_requests
        block_bytes = capacity.num_q_heads * capacity.max_tiles * 8
        self.pass_blocks = max(1, min(self.max_blocks, PREFILL_SCRATCH_BYTES // block_bytes))
        # One allocation. Every part starts on a 16-byte boundary, as vector loads need.
        sizes = [4, 4, 4, 4, self.max_blocks * 4, self.max_probes]
        sizes += [self.max_splits * SPLIT_FIELDS.value, capacity.max_requests]
        sizes += [capacity.max_requests * capacity.num_kv_heads]
        sizes = [round_up(size, 4) for size in sizes]
        (
            self.num_blocks,
            self.num_probes,
            self.num_splits,
            self.next_item,
            self.blocks,
            self.probes,
            self.splits,
            self.dense_kv_lens,
            self.arrivals,
        ) = torch.zeros(sum(sizes), dtype=torch.int32, device=device).split_with_sizes(sizes)

    def fill(self, batch: RaggedBatch, max_kv_len: int) -> None:
        """`max_kv_len` is a host-side bound. Batches too short to take cost only a copy each."""
        routing, was_idle = self.routing, self._idle
        self._idle = max_kv_len < min(routing.min_prefill_len, routing.min_decode_len)
        if was_idle and self._idle:
            self.dense_kv_lens[: batch.num_requests].copy_(batch.kv_lens)
            return
        _plan[(batch.num_requests,)](
            batch.cu_seqlens_q,
            batch.kv_lens,
            self.num_blocks,
            self.blocks,
            self.probes,
            self.splits,
            self.dense_kv_lens,
            batch.num_requests,
            self.target_splits,
            (
                routing.max_decode_rows,
                routing.min_prefill_rows,
                routing.min_prefill_len,
                routing.min_decode_len,
                routing.query_stride,
            ),
            WIDTH=128,
        )

    def reserve(self, skip_rule: rule.Rule, sketched: bool = False) -> int:
        """Allocates all scratch that `skip_rule` can need and returns its size in bytes."""
        scratch = [self.weights, self.lists, self.counts, self.order, self.partials]
        scratch.append(self.maxima if skip_rule is rule.Rule.BLASST else self.seeds)
        scratch += [self.listed, self.listed_counts] if sketched else []
        return sum(tensor.nbytes for tensor in scratch)

    def _scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @cached_property
    def weights(self) -> Tensor:
        return self._scratch(self.pass_blocks, self.capacity.num_q_heads, self.capacity.max_tiles)

    @cached_property
    def lists(self) -> Tensor:
        shape = self.pass_blocks, self.capacity.num_q_heads, self.capacity.max_tiles
        return self._scratch(*shape, dtype=torch.int32)

    @cached_property
    def counts(self) -> Tensor:
        return self._scratch(self.pass_blocks, self.capacity.num_q_heads, dtype=torch.int32)

    @cached_property
    def order(self) -> Tensor:
        return self._scratch(self.pass_blocks * self.capacity.num_q_heads, dtype=torch.int32)

    @cached_property
    def seeds(self) -> Tensor:
        return self._scratch(self.max_probes, self.capacity.num_q_heads, rule.PROBE_ROWS)

    @cached_property
    def partials(self) -> Tensor:
        """Per split and row: the unnormalised output, its largest logit and its sum."""
        rows = self.capacity.num_q_heads * self.routing.max_decode_rows
        return self._scratch(self.max_splits, rows, self.capacity.head_dim + 16)

    @cached_property
    def listed(self) -> Tensor:
        """Per decode request and KV head, whether the sketch's screen lists each tile."""
        shape = self.capacity.max_requests, self.capacity.num_kv_heads, self.capacity.max_tiles
        return self._scratch(*shape, dtype=torch.uint8)

    @cached_property
    def listed_counts(self) -> Tensor:
        """Per split and KV head: the whole list's length at a request's first split, else 0."""
        return self._scratch(self.max_splits, self.capacity.num_kv_heads, dtype=torch.int32)

    @cached_property
    def maxima(self) -> Tensor:
        """Per decode request and row, the best logit of each `blasst` tile."""
        rows = self.capacity.num_q_heads * self.routing.max_decode_rows
        return self._scratch(self.capacity.max_requests, rows, self.capacity.max_tiles // 2)
