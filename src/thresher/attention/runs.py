"""A batch's work items on the host, with their keys gathered: what the references work on."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.call import Call
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import SKIP_NOTHING
from thresher.integers import round_up
from thresher.paging import key_copy
from thresher.paging.batch import Request
from thresher.policy.routing import Routing
from thresher.policy.rule import (
    BLOCK_ROWS,
    LENGTH_STEP,
    LOCAL_KEYS,
    TILE_KEYS,
    Phase,
    Rule,
)


@dataclass(frozen=True)
class WorkItem:
    """Consecutive queries of a request that share their lists, over all the keys they see."""

    request: Request
    token: int
    rows: int
    position: int
    skips: bool
    stride: int = 1  # of its voters
    is_last: bool = False  # short, or with any of the last BLOCK_ROWS queries of its prompt

    @property
    def end(self) -> int:
        return self.position + self.rows

    @property
    def threshold_row(self) -> int:
        return self.end // LENGTH_STEP if self.skips else SKIP_NOTHING


@dataclass(frozen=True)
class Run:
    """Work items of equal height over the same keys, float32 `[num_kv_heads, keys, head_dim]`.
    Zeros fill the last tile."""

    phase: Phase
    items: list[WorkItem]
    k: Tensor
    v: Tensor
    layer: int
    first_head: int
    team_heads: int = 1  # the query heads that share a list
    copied_k: Tensor | None = None  # as the key copy gives them back
    copy_bits: int = 0
    power: float = 1.0  # of a voter's share in a score

    def queries(self, q: Tensor, stride: int = 1) -> tuple[Tensor, Tensor]:
        """Every `stride`th query, `[num_q_heads, items, rows, head_dim]`, and their positions."""
        rows = torch.arange(stride - 1, self.items[0].rows, stride, device=q.device)
        tokens, positions = rows.new_tensor([(i.token, i.position) for i in self.items]).T
        return q[tokens[:, None] + rows].permute(2, 0, 1, 3).float(), positions[:, None] + rows

    def logits(
        self, q: Tensor, positions: Tensor, softmax: Softmax, k: Tensor | None = None
    ) -> Tensor:
        """Causal logits of `queries`, `[num_q_heads, items, rows, keys]`, in whole tiles."""
        end = round_up(max(item.end for item in self.items), TILE_KEYS)
        k = (self.k if k is None else k)[:, :end]
        logits = softmax.logits(q.reshape(len(k), -1, q.shape[-1]), k).view(*q.shape[:-1], end)
        start = min(item.position for item in self.items)
        keys = torch.arange(start, logits.shape[-1], device=q.device)
        logits[..., start:].masked_fill_(keys > positions[..., None], -torch.inf)
        return logits

    def entries(self, entry_keys: int) -> tuple[Tensor, Tensor]:
        """Bool `[items, entries]`: those that each item sees, and those that it always keeps."""
        width = max(item.end for item in self.items)
        firsts = torch.arange(0, width + -width % TILE_KEYS, entry_keys, device=self.k.device)
        starts, ends = firsts.new_tensor([(i.position, i.end) for i in self.items]).T[..., None]
        tiles, seen = firsts // TILE_KEYS, firsts < ends
        return seen, seen & ((tiles == 0) | (tiles >= (starts - LOCAL_KEYS) // TILE_KEYS))


def _whole_tiles(keys: Tensor) -> Tensor:
    return pad(keys, (0, 0, 0, -keys.shape[1] % TILE_KEYS))


def runs(call: Call, routing: Routing, rule: Rule) -> Iterator[Run]:
    """Each prefill block alone, then decode requests, together where they share their pages."""
    kv, step, (_, tail_blocks, _) = call.kv, call.step, rule.probes
    where = call.skipping.layer, call.skipping.first_head
    batch, decodes = step.batch, dict[tuple[int, ...], list[WorkItem]]()
    for request in batch.requests():
        number, token, q_len, kv_len = request
        phase, start = routing.phase(q_len, kv_len), kv_len - q_len
        if phase is None or phase not in step.phases:
            continue
        opts_out = step.dense is not None and bool(step.dense[number])
        skips = kv_len >= routing.skip_length(phase) and not opts_out
        if phase is Phase.DECODE:
            key = (q_len, *batch.page_table[number].tolist())
            decodes.setdefault(key, []).append(WorkItem(request, token, q_len, start, skips))
            continue
        k, v = map(_whole_tiles, kv.gather(batch.page_table[number], kv_len))
        continues = step.continues is not None and bool(step.continues[number])
        for row in range(0, q_len, BLOCK_ROWS):
            stride = rule.query_stride if q_len - row > tail_blocks * BLOCK_ROWS else 1
            rows = min(BLOCK_ROWS, q_len - row)
            is_last = q_len - row < (1 if continues else 2) * BLOCK_ROWS
            block = WorkItem(request, token + row, rows, start + row, skips, stride, is_last)
            yield Run(phase, [block], k, v, *where, power=rule.prefill_power)
    # ModelOpt decides for each head by itself.
    team_heads = 1 if rule.from_modelopt else rule.team_heads(call.group, routing.max_decode_rows)
    for items in decodes.values():
        pages = batch.page_table[items[0].request.number]
        length = max(item.end for item in items)
        (k, v), copied = map(_whole_tiles, kv.gather(pages, length)), None
        if kv.key_copy is not None:
            places = kv.places(pages, length)
            copied = _whole_tiles(key_copy.read(kv.key_copy, call.head_dim, *places))
        for first in range(0, len(items), BLOCK_ROWS):
            own = items[first : first + BLOCK_ROWS]
            yield Run(Phase.DECODE, own, k, v, *where, team_heads, copied, kv.copy_bits)
