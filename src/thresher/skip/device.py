"""Runs screen, list and attend on a GPU, with the fastest kernels that take the call."""

from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor

from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import Phase, Rule
from thresher.skip.kernels import attend as triton_attend
from thresher.skip.kernels import screen as triton_screen
from thresher.skip.kernels.call import Call
from thresher.skip.kernels.decode import decode
from thresher.skip.kernels.listing import make_lists
from thresher.skip.kernels.plan import Capacity, Plan, prefill_bounds
from thresher.skip.options import Routing, Scoring, Skipping, Thresholds
from thresher.skip.stats import TileStats


@cache
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) == (9, 0)
    )


def planned(q: Tensor, kv: PagedKV, batch: RaggedBatch, scoring: Scoring, routing: Routing) -> Call:
    """A call with a plan of its own, for callers who keep none between layers."""
    max_kv_len = batch.page_table.shape[1] * kv.page_size
    num_tokens, num_q_heads, head_dim = q.shape
    capacity = Capacity(
        batch.num_requests, num_tokens, max_kv_len, num_q_heads, kv.num_kv_heads, head_dim
    )
    plan = Plan(capacity, routing, q.device)
    plan.fill(batch)
    return Call(q, kv, batch, plan, scoring, max_kv_len)


def hopper_obstacle(call: Call, out: Tensor) -> str | None:
    """Why prefill must use the Triton kernels, or None if Hopper's take it."""
    if not is_hopper(call.q.device):
        return "the GPU is not a Hopper"
    if call.kv.k.dtype != call.q.dtype:
        return "the cache is FP8"
    for tensor in (call.q, call.kv.k, call.kv.v, out):
        if tensor.data_ptr() % 16 or any(s % 8 or not s for s in tensor.stride()[:-1]):
            return "a tensor's rows are not 16-byte aligned"
    return None


def _weigh(call: Call, rule: Rule, first: int, blocks: int, probes: int, hopper: bool) -> None:
    if rule is Rule.BLASST:
        triton_screen.blasst(call, first, blocks)
        return
    triton_screen.seed(call, first, probes)
    if hopper:
        from thresher.skip.hopper import launch

        launch.sampled(call, first, probes)
    else:
        triton_screen.sampled(call, first, probes)


def _passes(call: Call) -> list[tuple[int, int, int]]:
    """(first block, most blocks, most probes) of each pass over the prefill scratch."""
    plan = call.plan
    blocks, probes = prefill_bounds(call.batch.num_requests, len(call.q), plan.routing)
    starts = range(0, blocks, plan.pass_blocks)
    return [(first, min(plan.pass_blocks, blocks - first), probes) for first in starts]


def attend(
    call: Call,
    out: Tensor,
    skipping: Skipping,
    stats: TileStats | None = None,
    phases: Collection[Phase] = tuple(Phase),
) -> None:
    """See `reference.attend`. A caller who knows that a phase is absent saves its launches."""

    def counters(phase: Phase) -> Tensor | None:
        return None if stats is None else stats.counters(phase, out.device)

    if Phase.PREFILL in phases:
        hopper = hopper_obstacle(call, out) is None
        for first, blocks, probes in _passes(call):
            if skipping.prefill is not None:
                _weigh(call, skipping.rule, first, blocks, probes, hopper)
            make_lists(call, first, blocks, skipping.rule, skipping.prefill, counters(Phase.PREFILL))
            if hopper:
                from thresher.skip.hopper import launch

                launch.attend(call, out, first, blocks)
            else:
                triton_attend.attend(call, out, first, blocks)
    if Phase.DECODE in phases:
        decode(call, out, skipping.rule, skipping.decode, counters(Phase.DECODE))


def screen(call: Call, rule: Rule) -> dict[Phase, Tensor]:
    """See `reference.screen`. The weights come from the kernels that serve."""
    plan, out = call.plan, torch.empty_like(call.q)
    hopper = hopper_obstacle(call, out) is None
    shape = call.batch.num_requests, call.num_q_heads, plan.capacity.max_tiles
    by_request = torch.full(shape, -1.0, device=plan.device)
    never = Thresholds(torch.full((1, call.num_q_heads), torch.inf, device=plan.device))
    decode(call, out, rule, never, weights=by_request)
    by_block = [by_request[:0]]
    for first, blocks, probes in _passes(call):
        plan.weights.fill_(-1.0)
        _weigh(call, rule, first, blocks, probes, hopper)
        by_block.append(plan.weights[:blocks].clone())
    prefill = torch.cat(by_block)[: int(plan.num_blocks[0])]
    return {Phase.PREFILL: prefill, Phase.DECODE: by_request}
