"""The size of every buffer that attention needs on a GPU. Kernels and the planner both ask here."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from thresher.integers import cdiv, round_up
from thresher.policy.routing import Routing
from thresher.policy.rule import (
    BLOCK_PROBES,
    BLOCK_ROWS,
    PROBE_ROWS,
    TILE_KEYS,
    Phase,
    Rule,
)

PREFILL_SCRATCH_BYTES = 256 << 20
"""Prefill's scores and lists stay within this; a batch that needs more goes in several passes."""

ITEM_WORDS, TOTALS_WORDS = 12, 4
"""The sizes of `WorkItem` and `Totals` in `attention/plan.cuh`."""

PARTIAL_TAIL = 16
"""A partial result's row ends with its largest logit and its sum, padded to so many numbers."""

SPLIT_LISTS, LIST_PARTS = 64, 4
"""Hopper's attend cuts up to so many of a pass's longest sampled lists into so many parts."""

HOPPER_DECODE_CTAS = {64: 3, 128: 2, 256: 3}
"""Of Hopper's decode kernel on one multiprocessor, by head size. It is fastest with about one
work item and KV head for each; Triton's wants several for each of its programs."""

TRITON_DECODE_ITEMS = 16

_ITEMSIZE = {"float32": 4, "int32": 4, "int16": 2, "uint8": 1}


class Capacity(NamedTuple):
    """The layers' shape on this rank, and the largest batch."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    max_requests: int
    max_tokens: int
    max_kv_len: int

    @property
    def group(self) -> int:
        return self.num_q_heads // self.num_kv_heads

    @property
    def max_tiles(self) -> int:
        """Even, so that it holds whole `blasst` tiles."""
        return cdiv(self.max_kv_len, 2 * TILE_KEYS) * 2

    def max_entries(self, rule: Rule, phase: Phase) -> int:
        """The width of a table of scores."""
        return self.max_tiles * TILE_KEYS // rule.entry_keys(phase)


def engine_capacity(
    shape: tuple[int, int, int], max_num_seqs: int, max_num_batched_tokens: int, max_model_len: int
) -> Capacity:
    """For vLLM's largest batch. A graph may add a request that pads, and drafts pass the limit."""
    return Capacity(*shape, max_num_seqs + 1, max_num_batched_tokens, max_model_len + BLOCK_ROWS)


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Sizes:
    """`attention.workspace.Workspace` says what each buffer holds."""

    capacity: Capacity
    rule: Rule
    routing: Routing
    multiprocessors: int
    hopper: bool

    def prefill_bounds(self, num_requests: int, num_tokens: int) -> tuple[int, int]:
        """The most blocks and probes that such a batch can have."""
        fewest_rows = max(self.routing.min_prefill_rows, self.routing.max_decode_rows + 1)
        chunks = min(num_requests, num_tokens // fewest_rows)
        blocks = chunks + (num_tokens - chunks) // BLOCK_ROWS if chunks else 0
        each, tail_blocks, multiple = self.rule.probes
        extra = tail_blocks * (BLOCK_PROBES - each) + multiple - 1
        return blocks, blocks * each + chunks * extra

    @cached_property
    def _largest(self) -> tuple[int, int]:
        return self.prefill_bounds(self.capacity.max_requests, self.capacity.max_tokens)

    @cached_property
    def prefill_entries(self) -> int:
        return self.capacity.max_entries(self.rule, Phase.PREFILL)

    @cached_property
    def pass_blocks(self) -> int:
        """The blocks that one pass holds, each with a score and an entry for every tile."""
        block_bytes = self.capacity.num_q_heads * self.prefill_entries * 8
        return min(self._largest[0], max(1, PREFILL_SCRATCH_BYTES // block_bytes))

    @cached_property
    def target_splits(self) -> int:
        """Decode is cut along the keys into about so many work items."""
        each = HOPPER_DECODE_CTAS[self.capacity.head_dim] if self.hopper else TRITON_DECODE_ITEMS
        return cdiv(each * self.multiprocessors * 15 // 16, self.capacity.num_kv_heads)

    @property
    def max_splits(self) -> int:
        return self.target_splits + self.capacity.max_requests

    @cached_property
    def plan_words(self) -> dict[str, int]:
        """The int32 parts of a plan. Each is a multiple of 16 bytes, as vector loads need."""
        (blocks, probes), requests = self._largest, self.capacity.max_requests
        words = {
            "totals": TOTALS_WORDS,
            "next_item": 1,
            "split_lists": 1,
            "blocks": blocks * ITEM_WORDS,
            "probes": probes,
            "splits": self.max_splits * ITEM_WORDS,
            "left_kv_lens": requests,
            "arrivals": requests * self.capacity.num_kv_heads,
        }
        return {name: round_up(count, 4) for name, count in words.items()}

    @cached_property
    def scratch(self) -> dict[str, Buffer]:
        """What this rule needs, and no more."""
        heads, kv_heads, head_dim, requests, *_ = self.capacity
        tiles, rows = self.capacity.max_tiles, heads * self.routing.max_decode_rows
        parts = self.hopper * LIST_PARTS * min(SPLIT_LISTS, self.pass_blocks * heads)
        shared = {
            "scores": Buffer((self.pass_blocks, heads, self.prefill_entries)),
            "lists": Buffer((self.pass_blocks, heads, self.prefill_entries), "int32"),
            "counts": Buffer((self.pass_blocks, heads), "int32"),
            "order": Buffer((self.pass_blocks * heads,), "int32"),
            "partials": Buffer((self.max_splits, rows, head_dim + PARTIAL_TAIL)),
        }
        by_rule = {
            "seeds": Buffer((self._largest[1], heads, PROBE_ROWS)),
            "voters": Buffer((self.pass_blocks, heads, self.rule.block_voters, head_dim), "int16"),
            "voter_seeds": Buffer((self.pass_blocks, heads, self.rule.block_voters)),
            "part_outs": Buffer((parts, BLOCK_ROWS, head_dim), "int16"),
            "part_sums": Buffer((parts, BLOCK_ROWS)),
            "listed": Buffer((requests, kv_heads, tiles), "uint8"),
            "listed_counts": Buffer((self.max_splits, kv_heads), "int32"),
            "maxima": Buffer((requests, rows, tiles // 2)),
        }
        names = self.rule.scratch + (self.rule.copy_scratch if self.rule.copies_keys else ())
        return shared | {name: by_rule[name] for name in names}

    @cached_property
    def nbytes(self) -> int:
        return 4 * sum(self.plan_words.values()) + sum(b.nbytes for b in self.scratch.values())
