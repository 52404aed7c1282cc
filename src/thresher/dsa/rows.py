"""Splits a step's tokens among tensor-parallel ranks, which all hold the same keys."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from thresher.dsa.operations import Indexer
from thresher.integers import round_up
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import tokens_of

TURN = 12
"""Tokens that a rank takes in its turn: whole groups of those that share a reading of the keys."""

SECONDS_PER_DOT = 0.25e-12
"""For a query head and a key, top-k included, on an H200. A slower GPU only gains more."""

HEADROOM = 2
"""The work saved must be so many times the exchange, which is timed without picking the rows."""


@dataclass(frozen=True)
class Ranks:
    """`gather` joins all ranks' tensors along their first axis, and every rank must call it."""

    rank: int
    world: int
    gather: Callable[[Tensor], Tensor]


def _rows_of_a_rank(num_tokens: int, world: int) -> int:
    return round_up(num_tokens, TURN * world) // world


@dataclass(frozen=True)
class Link:
    """How long `world` ranks take to gather their indices, in seconds."""

    world: int
    latency: float
    per_row: float

    @classmethod
    def measure(cls, ranks: Ranks, k: int, device: torch.device, rows: int = 512) -> Self:
        """Every rank must call it."""

        def seconds(own: Tensor) -> float:
            began = time.perf_counter()
            ranks.gather(own)[-1, 0].item()  # which waits for the device
            return time.perf_counter() - began

        owns = (torch.zeros(count, k, dtype=torch.int32, device=device) for count in (1, rows))
        short, long = (min(seconds(own) for _ in range(5)) for own in owns)
        return cls(ranks.world, short, max(long - short, 0) / rows)

    def pays(self, num_tokens: int, dots: float) -> bool:
        """Whether to deal out a step of so many products of a query head and a key."""
        rows = _rows_of_a_rank(num_tokens, self.world)
        saved = dots * SECONDS_PER_DOT * (1 - rows / max(num_tokens, 1))
        return saved > HEADROOM * (self.latency + rows * self.per_row)


def _uploaded(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the GPU."""
    host = torch.from_numpy(values.astype(np.int64))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def narrowed(batch: RaggedBatch, num_tokens: int, tokens: np.ndarray) -> tuple[RaggedBatch, Tensor]:
    """The batch of the rising `tokens` alone, and those on the device.

    Each run of consecutive tokens within a request becomes a request that ends where it does.
    Requests' bounds are read on the device, as the host may only have estimates.
    """
    device = batch.kv_lens.device
    own = _uploaded(tokens, device)
    runs = _uploaded(np.r_[np.flatnonzero(np.diff(tokens, prepend=-2) != 1), len(tokens)], device)
    starts = torch.cat([runs, torch.searchsorted(own, batch.cu_seqlens_q.long())]).sort().values
    requests, visible = tokens_of(batch, num_tokens)
    last = own[(starts[1:] - 1).clamp(min=0)]
    return RaggedBatch(batch.page_table[requests[last]], starts.int(), visible[last].int()), own


class Share:
    """Selects for some of a step's tokens, whose indices fill the first rows of the result.

    `picked` says that the queries will be those tokens' alone.
    """

    def __init__(
        self,
        indexer: Indexer,
        batch: RaggedBatch,
        num_tokens: int,
        max_len: int,
        tokens: np.ndarray,
        picked: bool = False,
    ) -> None:
        self._indexer, self.num_tokens, self._picked = indexer, len(tokens), picked
        if len(tokens):
            own, self._tokens = narrowed(batch, num_tokens, tokens)
            indexer.prepare(own, len(tokens), max_len)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        indices: Tensor,
        counter: Tensor | None = None,
    ) -> None:
        if not self.num_tokens:
            return
        if not self._picked:
            q = q.view(torch.uint8).index_select(0, self._tokens).view(q.dtype)
            weights = weights.index_select(0, self._tokens)
        self._indexer.select(q, weights, cache, indices, counter)


class Deal:
    """The ranks take turns at a step's tokens, and then every rank has the indices of all.

    Short turns even out the work, however the requests' lengths differ.
    """

    def __init__(
        self, indexer: Indexer, batch: RaggedBatch, num_tokens: int, max_len: int, ranks: Ranks
    ) -> None:
        self.num_tokens, self._ranks = num_tokens, ranks
        self._rows = _rows_of_a_rank(num_tokens, ranks.world)
        turns, within = np.divmod(np.arange(num_tokens), TURN)
        rounds, owners = np.divmod(turns, ranks.world)
        own = np.flatnonzero(owners == ranks.rank)
        self._share = Share(indexer, batch, num_tokens, max_len, own)
        self._places = _uploaded(owners * self._rows + rounds * TURN + within, batch.kv_lens.device)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        indices: Tensor,
        counter: Tensor | None = None,
    ) -> None:
        own = indices.new_empty((self._rows, indices.shape[1]))
        self._share.select(q, weights, cache, own, counter)
        torch.index_select(self._ranks.gather(own), 0, self._places, out=indices[: self.num_tokens])
