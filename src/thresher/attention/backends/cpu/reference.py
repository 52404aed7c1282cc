"""Screen, list and attend in plain PyTorch: the CPU path, and the reference of every kernel.

Queries go a block at a time, so memory is linear in length. Arithmetic is float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.options import Routing, Scoring, Skipping
from thresher.attention.stats import TileStats
from thresher.integers import cdiv
from thresher.paging import key_copy as sketch
from thresher.paging.batch import RaggedBatch, Request
from thresher.paging.cache import PagedKV
from thresher.policy.rule import (
    BLOCK_ROWS,
    LOCAL_KEYS,
    TAIL_BLOCKS,
    TILE_KEYS,
    Phase,
    Rule,
)


@dataclass(frozen=True)
class Block:
    """Consecutive queries of a request that share tile lists."""

    request: Request
    token: int
    rows: int
    position: int
    stride: int = 1  # of the queries that vote under the `screened` rule

    @property
    def end(self) -> int:
        return self.position + self.rows

    @property
    def num_tiles(self) -> int:
        return cdiv(self.end, TILE_KEYS)


@dataclass(frozen=True)
class Run:
    """Blocks of equal height over the same keys, `[num_kv_heads, keys, head_dim]`."""

    phase: Phase
    blocks: list[Block]
    k: Tensor
    v: Tensor
    sketched: Tensor | None = None  # the keys to weigh by, in the place of `k`

    def queries(self, q: Tensor, stride: int = 1) -> tuple[Tensor, Tensor]:
        """Every `stride`th query, `[num_q_heads, blocks, rows, head_dim]`, and their positions."""
        rows = torch.arange(stride - 1, self.blocks[0].rows, stride, device=q.device)
        tokens, positions = rows.new_tensor([(b.token, b.position) for b in self.blocks]).T
        return q[tokens[:, None] + rows].permute(2, 0, 1, 3).float(), positions[:, None] + rows

    def logits(self, q: Tensor, positions: Tensor, scoring: Scoring) -> Tensor:
        """Causal logits of `queries`, `[num_q_heads, blocks, rows, keys]`, in whole tiles."""
        end = max(block.end for block in self.blocks)
        logits = scoring.logits(q.reshape(len(self.k), -1, q.shape[-1]), self.k[:, :end])
        logits = pad(logits.view(*q.shape[:-1], end), (0, -end % TILE_KEYS))
        start = min(block.position for block in self.blocks)
        keys = torch.arange(start, logits.shape[-1], device=q.device)
        logits[..., start:].masked_fill_(keys > positions[..., None], -torch.inf)
        return logits


def runs(kv: PagedKV, batch: RaggedBatch, routing: Routing) -> Iterator[Run]:
    """Each prefill block alone, then decode requests, together where they share their pages."""
    decodes: dict[tuple[int, ...], list[Block]] = {}
    for request in batch.requests():
        number, token, q_len, kv_len = request
        phase, start = routing.phase(request), kv_len - q_len
        if phase is Phase.DECODE:
            key = (q_len, *batch.page_table[number].tolist())
            decodes.setdefault(key, []).append(Block(request, token, q_len, start))
        elif phase is Phase.PREFILL:
            k, v = kv.gather(batch.page_table[number], kv_len)
            for row in range(0, q_len, BLOCK_ROWS):
                stride = routing.query_stride if q_len - row > TAIL_BLOCKS * BLOCK_ROWS else 1
                rows = min(BLOCK_ROWS, q_len - row)
                yield Run(phase, [Block(request, token + row, rows, start + row, stride)], k, v)
    for blocks in decodes.values():
        pages = batch.page_table[blocks[0].request.number]
        length = max(block.end for block in blocks)
        k, v = kv.gather(pages, length)
        rough = None if kv.sketch is None else sketch.read(kv.sketch, *kv.places(pages, length))
        for first in range(0, len(blocks), BLOCK_ROWS):
            yield Run(Phase.DECODE, blocks[first : first + BLOCK_ROWS], k, v, rough)


def weigh(q: Tensor, run: Run, rule: Rule, scoring: Scoring) -> Tensor:
    """Each tile's largest softmax weight relative to its row's reference: `[blocks, heads, tiles]`.

    The reference is the best logit in the tiles that are always kept (`screened`) or in all
    earlier tiles (`blasst`). A tile that is always kept weighs inf, one past the block's end -1.
    """
    if rule is Rule.SCREENED and run.sketched is not None:
        run = replace(run, k=run.sketched)
    queries, positions = run.queries(q, run.blocks[0].stride if rule is Rule.SCREENED else 1)
    best = run.logits(queries, positions, scoring).unflatten(-1, (-1, TILE_KEYS)).amax(-1)
    tiles = torch.arange(best.shape[-1], device=q.device)
    starts, ends = tiles.new_tensor([(b.position, b.end) for b in run.blocks]).T[..., None]
    if rule is Rule.SCREENED:
        forced = (tiles == 0) | (tiles >= (starts - LOCAL_KEYS) // TILE_KEYS)
        seeds = best.masked_fill(~forced[:, None], -torch.inf).amax(-1, keepdim=True)
        weights = (best - seeds).amax(2).exp().masked_fill(forced, torch.inf)
    else:
        best = pad(best, (0, len(tiles) % 2), value=-torch.inf).unflatten(-1, (-1, 2)).amax(-1)
        earlier = pad(best.cummax(-1).values[..., :-1], (1, 0), value=-torch.inf)
        weights = (best - earlier).amax(2).exp()[..., tiles // 2]
    return weights.masked_fill(tiles * TILE_KEYS >= ends, -1.0).transpose(0, 1)


def screen(
    q: Tensor,
    kv: PagedKV,
    batch: RaggedBatch,
    *,
    rule: Rule,
    scoring: Scoring,
    routing: Routing,
    max_tiles: int,
) -> dict[Phase, Tensor]:
    """`weigh` for a batch: prefill by block and decode by request, `[rows, heads, max_tiles]`."""
    decode = q.new_full((batch.num_requests, q.shape[1], max_tiles), -1.0, dtype=torch.float32)
    prefill = [decode[:0]]
    for run in runs(kv, batch, routing):
        weights = weigh(q, run, rule, scoring)
        weights = pad(weights, (0, max_tiles - weights.shape[-1]), value=-1.0)
        if run.phase is Phase.PREFILL:
            prefill.append(weights)
        else:
            decode[[block.request.number for block in run.blocks]] = weights
    return {Phase.PREFILL: torch.cat(prefill), Phase.DECODE: decode}


def select(q: Tensor, run: Run, skipping: Skipping, scoring: Scoring) -> Tensor:
    """Which tiles are listed: bool `[blocks, num_q_heads, tiles]`."""
    thresholds = skipping.of(run.phase)
    if thresholds is None:
        counts = torch.tensor([block.num_tiles for block in run.blocks], device=q.device)
        keep = torch.arange(int(counts.max()), device=q.device) < counts[:, None, None]
        return keep.expand(-1, q.shape[1], -1)
    bars = torch.stack([thresholds.at(block.end, block.request.kv_len) for block in run.blocks])
    keep = ~(weigh(q, run, skipping.rule, scoring) < bars[..., None])
    if run.phase is Phase.DECODE and skipping.rule is Rule.SCREENED:
        votes = keep.unflatten(1, (len(run.k), -1))
        return votes.any(2, keepdim=True).expand_as(votes).flatten(1, 2)
    return keep


def _softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return logits.softmax(-1)
    return (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp()


def _attend_decode(q: Tensor, run: Run, keep: Tensor, scoring: Scoring) -> Tensor:
    queries, positions = run.queries(q)
    logits = run.logits(queries, positions, scoring)
    skipped = ~keep.transpose(0, 1)[:, :, None, :, None]
    logits.unflatten(-1, (-1, TILE_KEYS)).masked_fill_(skipped, -torch.inf)
    sinks = None if scoring.sinks is None else scoring.sinks[:, None, None, None]
    v = run.v[:, : logits.shape[-1]]
    weights = _softmax(logits, sinks)[..., : v.shape[1]].reshape(len(v), -1, v.shape[1])
    return (weights @ v).view(queries.shape).permute(1, 2, 0, 3)


def _attend_prefill(q: Tensor, run: Run, keep: Tensor, scoring: Scoring) -> Tensor:
    (block,) = run.blocks
    queries, positions = run.queries(q)
    listed = keep[0].repeat_interleave(TILE_KEYS, -1)[:, : block.end]
    heads = []
    for head in range(len(queries)):
        kv_head, keys = head * len(run.k) // len(queries), listed[head].nonzero()[:, 0]
        logits = scoring.logits(queries[head, 0], run.k[kv_head].index_select(0, keys))
        logits[:, -block.rows :].masked_fill_(keys[-block.rows :] > positions.T, -torch.inf)
        sink = None if scoring.sinks is None else scoring.sinks[head]
        heads.append(_softmax(logits, sink) @ run.v[kv_head].index_select(0, keys))
    return torch.stack(heads, 1)[None]


def attend(
    q: Tensor,
    kv: PagedKV,
    batch: RaggedBatch,
    out: Tensor,
    *,
    skipping: Skipping,
    scoring: Scoring,
    routing: Routing,
    stats: TileStats | None = None,
) -> None:
    """Writes the rows of `out` whose requests `routing` takes."""
    span = skipping.rule.tile_span
    for run in runs(kv, batch, routing):
        keep = select(q, run, skipping, scoring)
        attend_run = _attend_prefill if run.phase is Phase.PREFILL else _attend_decode
        for block, rows in zip(run.blocks, attend_run(q, run, keep, scoring), strict=True):
            out[block.token : block.token + block.rows] = rows
        if stats is not None:
            seen = q.shape[1] * sum(cdiv(block.num_tiles, span) for block in run.blocks)
            counters = stats.counters(run.phase, q.device)
            counters[0] += seen
            counters[1] += seen - keep[..., ::span].sum()
