"""The size of every buffer that attention needs on a GPU. Kernels and the planner both ask here."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from thresher.integers import cdiv, next_power_of_2, round_up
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
"""Prefill's scores and lists stay within this; a batch that needs more goes in several passes.
Single keys get twice as much."""

PASS_MULTIPLE, MAX_SAMPLED_PASS = 16, 128
"""A pass over single keys has a multiple of so many blocks, if it can, since the screen takes them
in bundles. And it has at most so many."""

ITEM_WORDS, TOTALS_WORDS = 12, 4
"""The sizes of `WorkItem` and `Totals` in `attention/plan.cuh`."""

PARTIAL_TAIL = 16
"""A partial result's row ends with its largest logit and its sum, padded to so many numbers."""

SHARE_PARTS = 4
"""Hopper's attend cuts long sampled lists into parts, of which at most so many make up one
multiprocessor's share of a pass."""

HOPPER_DECODE_CTAS = {64: 3, 128: 2, 256: 3}
"""Of Hopper's decode kernel on one multiprocessor, by head size. It is fastest with about one
work item and KV head for each; Triton's wants several for each of its programs."""

SAMPLED_DECODE_CTAS = {(64, 1): 3, (64, 2): 2, (128, 1): 2, (128, 2): 1, (256, 1): 1, (256, 2): 1}
"""The same over the `sampled` rule's key copy, also by a team's rows in eights."""

TRITON_DECODE_ITEMS = 16

SAMPLED_ROUNDS, ROUND_TILES = 4, 96
"""Hopper's sampled decode has up to so many items for each CTA, if each has so many tiles."""

LONE_ROUND_TILES = 192
"""The same for a CTA alone on its multiprocessor, which idles as an item starts and ends."""

_ITEMSIZE = {"float32": 4, "int32": 4, "int16": 2, "bfloat16": 2, "uint8": 1}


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

    @property
    def _single_keys(self) -> bool:
        return self.rule.prefill_keys == 1

    @cached_property
    def pass_blocks(self) -> int:
        """The blocks that one pass holds, with a score and a list's place for every entry."""
        entries = self.capacity.num_q_heads * self.prefill_entries
        if not self._single_keys:
            return min(self._largest[0], max(1, PREFILL_SCRATCH_BYTES // (8 * entries)))
        most = min(2 * PREFILL_SCRATCH_BYTES // (6 * entries), MAX_SAMPLED_PASS)
        return min(self._largest[0], most - most % PASS_MULTIPLE or most or 1)

    def line_keys(self, max_kv_len: int) -> int:
        """The length that a batch's lists have room for. Those of single keys are long, so a batch
        of shorter requests takes narrower ones and needs fewer passes."""
        longest = self.capacity.max_kv_len
        if not self._single_keys or self.pass_blocks == min(self._largest[0], MAX_SAMPLED_PASS):
            return longest
        return min(next_power_of_2(max_kv_len), longest)

    def narrowed(self, max_kv_len: int) -> Self:
        """For prefill's passes alone. It fits the buffers of this one."""
        capacity = self.capacity._replace(max_kv_len=self.line_keys(max_kv_len))
        return replace(self, capacity=capacity)

    @cached_property
    def _widths(self) -> list[Self]:
        lengths = (1 << bits for bits in range(self.capacity.max_kv_len.bit_length() + 1))
        return [self.narrowed(n) for n in set(map(self.line_keys, lengths))]

    @cached_property
    def team_heads(self) -> int:
        return self.rule.team_heads(self.capacity.group, self.routing.max_decode_rows)

    @property
    def teams(self) -> int:
        return self.capacity.num_q_heads // self.team_heads

    @property
    def _claims_splits(self) -> bool:
        return self.hopper and self.rule.decode_keys == 1

    @cached_property
    def _decode_items(self) -> int:
        """For each multiprocessor, in a round."""
        head_dim, rows = self.capacity.head_dim, self.team_heads * self.routing.max_decode_rows
        if self._claims_splits:
            return SAMPLED_DECODE_CTAS[head_dim, min(cdiv(rows, 8), 2)]
        return HOPPER_DECODE_CTAS[head_dim] if self.hopper else TRITON_DECODE_ITEMS

    @cached_property
    def target_splits(self) -> int:
        """Decode is cut along the keys into about so many work items, in each of its rounds."""
        return cdiv(self._decode_items * self.multiprocessors * 15 // 16, self.teams)

    @property
    def round_splits(self) -> int:
        """The most that run at once, or 0 if a few more than that do no harm."""
        return self._claims_splits * self._decode_items * self.multiprocessors // self.teams

    @property
    def max_rounds(self) -> int:
        return SAMPLED_ROUNDS if self._claims_splits else 1

    @property
    def round_tiles(self) -> int:
        return LONE_ROUND_TILES if self._decode_items == 1 else ROUND_TILES

    @property
    def max_splits(self) -> int:
        return self.max_rounds * self.target_splits + self.capacity.max_requests

    @cached_property
    def plan_words(self) -> dict[str, int]:
        """The int32 parts of a plan. Each is a multiple of 16 bytes, as vector loads need."""
        (blocks, probes), requests = self._largest, self.capacity.max_requests
        words = {
            "totals": TOTALS_WORDS,
            "next_item": 1,
            "next_split": 1,
            "cuts": 4,
            "blocks": blocks * ITEM_WORDS,
            "probes": probes,
            "splits": self.max_splits * ITEM_WORDS,
            "left_kv_lens": requests,
            "arrivals": requests * self.teams,
        }
        return {name: round_up(count, 4) for name, count in words.items()}

    @cached_property
    def scratch(self) -> dict[str, Buffer]:
        """What this rule needs, and no more."""
        heads, kv_heads, head_dim, requests, *_ = self.capacity
        tiles, rows = self.capacity.max_tiles, heads * self.routing.max_decode_rows
        blocks = max(width.pass_blocks for width in self._widths)
        entries = heads * max(width.pass_blocks * width.prefill_entries for width in self._widths)
        parts = SHARE_PARTS * self.multiprocessors if self.hopper and blocks else 0
        shared = {
            "scores": Buffer((entries,), "bfloat16" if self._single_keys else "float32"),
            "lists": Buffer((entries,), "int32"),
            "counts": Buffer((blocks, heads), "int32"),
            "order": Buffer((blocks * heads,), "int32"),
            "partials": Buffer((self.max_splits, rows, head_dim + PARTIAL_TAIL)),
        }
        by_rule = {
            "seeds": Buffer((self._largest[1], heads, PROBE_ROWS)),
            "voters": Buffer((blocks, heads, self.rule.block_voters, head_dim), "int16"),
            "voter_seeds": Buffer((blocks, heads, self.rule.block_voters)),
            "first_parts": Buffer((parts,), "int32"),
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
