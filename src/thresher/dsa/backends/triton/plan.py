"""Turns a ragged batch into the indexer's work, on the device and once for all layers."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from thresher.dsa.caches import INDEX_BYTES
from thresher.dsa.shard import Shard
from thresher.gpu.launches import FUSED
from thresher.integers import round_up
from thresher.paging.batch import RaggedBatch

TILE_KEYS = 64
ROW_SLACK = 512
"""Logits by which DeepGEMM may pad a row."""


def group_tokens(heads: int) -> int:
    """Tokens of a request that meet its keys together."""
    return 3 * max(1, 128 // heads)


@triton.jit
def local_length(lengths: tl.tensor, shard: tl.constexpr) -> tl.tensor:
    """See `Shard.local_length`. `shard` is (rank, world, interleave)."""
    cycle: tl.constexpr = shard[1] * shard[2]
    rest = tl.minimum(tl.maximum(lengths % cycle - shard[0] * shard[2], 0), shard[2])
    return lengths // cycle * shard[2] + rest


@triton.jit
def first_above(values: tl.tensor, first: tl.tensor, count: tl.tensor, bar: tl.tensor) -> tl.tensor:
    """Among `count` rising values from `first` on, where `bar` is first passed; else the last."""
    while count > 1:
        half = count // 2
        first += tl.where(tl.load(values + first + half - 1) > bar, 0, half)
        count -= half
    return first


@triton.jit(
    do_not_specialize=["num_requests", "num_tokens", "max_len", "piece_rows"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "kv_lens"],
)
def _plan(
    cu_seqlens_q: tl.tensor,
    kv_lens: tl.tensor,
    requests: tl.tensor,
    visible: tl.tensor,
    sizes: tl.tensor,
    starts: tl.tensor,
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    max_len: tl.tensor,
    piece_rows: tl.tensor,
    SHARD: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    work = tl.zeros([], tl.int64)
    for first in range(0, num_tokens, WIDTH):
        token = first + tl.arange(0, WIDTH)
        request = first_above(cu_seqlens_q + 1, tl.zeros_like(token), num_requests, token)
        start, end = tl.load(cu_seqlens_q + request), tl.load(cu_seqlens_q + request + 1)
        piece = token // piece_rows * piece_rows
        size = tl.minimum(tl.minimum(end, piece + piece_rows), num_tokens) - token
        size = tl.minimum(size, GROUP_TOKENS)
        seen = tl.load(kv_lens + request) - (end - 1 - token)
        own = tl.minimum(local_length(tl.maximum(seen, 0), SHARD), max_len)
        last = tl.minimum(local_length(tl.maximum(seen + size - 1, 0), SHARD), max_len)
        leads = (size > 0) & ((token - tl.maximum(start, piece)) % GROUP_TOKENS == 0)
        tiles = tl.where(leads, tl.cdiv(last, TILE), 0).to(tl.int64)
        real = token < num_tokens
        tl.store(requests + token, request, real)
        tl.store(visible + token, tl.where(size > 0, own, 0), real)
        tl.store(sizes + token, size, real)
        tl.store(starts + token + 1, work + tl.cumsum(tiles), real)
        work += tl.sum(tiles)


class Plan:
    """Each token's work. Addresses never change, so `fill` may run outside a CUDA graph.

    requests, visible: a token's request, and how many of this rank's keys it sees.
    sizes: the tokens of the group that a token leads, if it leads one. A group lies within one
        request and one piece.
    starts: a token leads the tiles from `starts[token]` to `starts[token + 1]` of all work.
    """

    def __init__(
        self, max_tokens: int, heads: int, shard: Shard, scratch_bytes: int, device: torch.device
    ) -> None:
        self.heads, self.shard, self.scratch_bytes = heads, shard, scratch_bytes
        lines = torch.empty(3, round_up(max_tokens, 4), dtype=torch.int32, device=device)
        self.requests, self.visible, self.sizes = lines
        self.starts = torch.zeros(max_tokens + 1, dtype=torch.int64, device=device)

    def fill(self, batch: RaggedBatch, num_tokens: int, max_len: int) -> None:
        """`max_len` bounds this rank's keys of a request; those past it are not seen."""
        self.page_table, self.num_tokens = batch.page_table, num_tokens
        self.width = round_up(max(max_len, 1), TILE_KEYS)
        room = self.scratch_bytes - self.width * INDEX_BYTES  # for keys gathered in a row
        rows, group = room // (4 * (self.width + ROW_SLACK)), group_tokens(self.heads)
        whole = 2 * group  # and a multiple of four, to which DeepGEMM pads the rows
        self.piece_rows = max(1, min(rows // whole * whole or rows, 1 << 30))
        _plan[(1,)](
            batch.cu_seqlens_q,
            batch.kv_lens,
            self.requests,
            self.visible,
            self.sizes,
            self.starts,
            batch.num_requests,
            num_tokens,
            max_len,
            self.piece_rows,
            self.shard.numbers,
            group,
            TILE_KEYS,
            WIDTH=1024,
            num_warps=16,
            **FUSED,
        )

    def pieces(self) -> Iterator[range]:
        """Tokens whose logits fit the scratch memory together."""
        for first in range(0, self.num_tokens, self.piece_rows):
            yield range(first, min(first + self.piece_rows, self.num_tokens))
