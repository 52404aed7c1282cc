"""Runs screen, list and attend on a GPU, with the fastest kernels that take the call."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.attention.backends.sm90 import launch as hopper
from thresher.attention.backends.triton import attend as triton_attend
from thresher.attention.backends.triton import decode as triton_decode
from thresher.attention.backends.triton import screen as triton_screen
from thresher.attention.backends.triton.call import Call
from thresher.attention.backends.triton.listing import make_lists
from thresher.attention.backends.triton.plan import Capacity, Plan, prefill_bounds
from thresher.attention.key_copy import launch as sketch
from thresher.attention.options import MAX_DECODE_ROWS, Routing, Scoring, Skipping, Thresholds
from thresher.attention.stats import TileStats
from thresher.gpu.devices import is_hopper, multiprocessors
from thresher.gpu.launches import Launch
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import Phase, Rule


def new_plan(capacity: Capacity, routing: Routing, device: torch.device) -> Plan:
    """Hopper's decode is fastest with about one item per resident block, Triton's with several."""
    per_sm = hopper.DECODE[capacity.head_dim]["BLOCKS_PER_SM"] if is_hopper(device) else 16
    return Plan(capacity, routing, device, per_sm * multiprocessors(device) * 15 // 16)


def planned(q: Tensor, kv: PagedKV, batch: RaggedBatch, scoring: Scoring, routing: Routing) -> Call:
    """A call with a plan of its own, for callers who keep none between layers."""
    max_kv_len = batch.page_table.shape[1] * kv.page_size
    num_tokens, num_q_heads, head_dim = q.shape
    capacity = Capacity(
        batch.num_requests, num_tokens, max_kv_len, num_q_heads, kv.num_kv_heads, head_dim
    )
    plan = new_plan(capacity, routing, q.device)
    plan.fill(batch, max_kv_len)
    return Call(q, kv, batch, plan, scoring, max_kv_len)


def hopper_obstacle(call: Call, out: Tensor) -> str | None:
    """Why the call needs the Triton kernels, or None if Hopper's take it."""
    if not is_hopper(call.q.device):
        return "the GPU is not a Hopper"
    if call.kv.k.dtype != call.q.dtype:
        return "the cache is FP8"
    for tensor in (call.q, call.kv.k, call.kv.v, out):
        if tensor.data_ptr() % 16 or any(s % 8 or not s for s in tensor.stride()[:-1]):
            return "a tensor's rows are not 16-byte aligned"
    return None


class _Pass(NamedTuple):
    """The prefill blocks that share the scratch memory. Counts are host-side upper bounds."""

    first_block: int
    blocks: int
    probes: int


def _passes(call: Call) -> list[_Pass]:
    plan = call.plan
    blocks, probes = prefill_bounds(call.batch.num_requests, len(call.q), plan.routing)
    starts = range(0, blocks, plan.pass_blocks)
    return [_Pass(first, min(plan.pass_blocks, blocks - first), probes) for first in starts]


def _weigh(call: Call, rule: Rule, part: _Pass, on_hopper: bool) -> list[Launch | None]:
    if rule is Rule.BLASST:
        triton_screen.blasst(call, part.first_block, part.blocks)
        return [None]
    seed = triton_screen.seed(call, part.first_block, part.probes)
    if on_hopper:
        return [seed, hopper.sampled(call, part.first_block)]
    triton_screen.sampled(call, part.first_block, part.probes)
    return [None]


def _decode(
    call: Call,
    out: Tensor,
    skipping: Skipping,
    on_hopper: bool,
    counters: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[Launch | None]:
    thresholds, listed, screened = skipping.decode, None, skipping.rule is Rule.SCREENED
    launches: list[Launch | None] = []
    if screened and thresholds and call.kv.sketch is not None:
        launches.append(sketch.vote(call, thresholds, weights))
        thresholds, weights, listed = None, None, call.plan.listed
    fits = call.group * call.plan.routing.max_decode_rows <= MAX_DECODE_ROWS
    if on_hopper and fits and screened:
        return [*launches, hopper.decode(call, out, thresholds, counters, weights, listed)]
    triton_decode.decode(call, out, skipping.rule, thresholds, counters, weights, listed)
    return [None]


def attend(
    call: Call,
    out: Tensor,
    skipping: Skipping,
    stats: TileStats | None = None,
    phases: Collection[Phase] = tuple(Phase),
) -> list[Launch] | None:
    """See `reference.attend`. A caller who knows that a phase is absent saves its launches.

    Returns the launches if repeating them serves any batch of as many tokens and requests, as it
    does when all are Hopper's.
    """
    launches: list[Launch | None] = []
    on_hopper = hopper_obstacle(call, out) is None
    counters = {phase: stats.counters(phase, out.device) if stats else None for phase in phases}
    if Phase.DECODE in phases:
        launches += _decode(call, out, skipping, on_hopper, counters[Phase.DECODE])
    for part in _passes(call) if Phase.PREFILL in phases else ():
        first, blocks, _ = part
        if skipping.prefill is not None:
            launches += _weigh(call, skipping.rule, part, on_hopper)
        counted = counters[Phase.PREFILL]
        launches.append(make_lists(call, first, blocks, skipping.rule, skipping.prefill, counted))
        if on_hopper:
            launches += hopper.attend(call, out, first)
        else:
            triton_attend.attend(call, out, first, blocks)
    return list(filter(None, launches)) if on_hopper and all(launches) else None


def screen(call: Call, rule: Rule) -> dict[Phase, Tensor]:
    """See `reference.screen`. The weights come from the kernels that serve."""
    plan, out = call.plan, torch.empty_like(call.q)
    on_hopper = hopper_obstacle(call, out) is None
    shape = call.batch.num_requests, call.num_q_heads, plan.capacity.max_tiles
    by_request = torch.full(shape, -1.0, device=plan.device)
    skip_all = Thresholds(torch.full((1, call.num_q_heads), torch.inf, device=plan.device))
    _decode(call, out, Skipping(rule, decode=skip_all), on_hopper, weights=by_request)
    by_block = [by_request[:0]]
    for part in _passes(call):
        plan.weights.fill_(-1.0)
        _weigh(call, rule, part, on_hopper)
        by_block.append(plan.weights[: part.blocks].clone())
    prefill = torch.cat(by_block)[: int(plan.num_blocks[0])]
    return {Phase.PREFILL: prefill, Phase.DECODE: by_request}
