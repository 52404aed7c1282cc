"""Launches Hopper's kernels, a function for each stage of a rule."""

from typing import Any

from torch import Tensor

from thresher.attention.backends.key_copy.launch import vote
from thresher.attention.backends.params import params
from thresher.attention.backends.sm90 import builds
from thresher.attention.backends.sm90.builds import Variant
from thresher.attention.backends.triton import sampled, screened
from thresher.attention.backends.triton.listing import make_lists
from thresher.attention.backends.triton.order import sort_items
from thresher.attention.backends.triton.passes import Pass
from thresher.attention.call import Call
from thresher.attention.workspace import Workspace
from thresher.gpu.devices import multiprocessors
from thresher.gpu.launches import Launch
from thresher.gpu.runtime import Kernel, kernel, tensor_map
from thresher.paging.cache import PAGE_MULTIPLE, row_units
from thresher.policy.rule import BIAS_STEPS, BLOCK_ROWS, MAX_DECODE_ROWS, Phase

ROW_UNITS = [f"{side}_{name}" for side in "kv" for name in ("unit_bytes", "per_page", "per_row")]
"""See `Source` in load_keys.cuh."""

WIDE_LISTS = 2
"""The wide list kernel takes a pass of up to so many lists for each multiprocessor."""


def _rows(space: Workspace) -> int:
    """Of a team in decode."""
    return space.sizes.team_heads * space.sizes.routing.max_decode_rows


def _kernel(build: builds.Builder, call: Call, space: Workspace) -> Kernel:
    q, sizes, page_size = call.q, space.sizes, call.kv.page_size
    variant = Variant(
        call.head_dim,
        q.dtype,
        bool(call.softmax.softcap),
        sizes.rule.query_stride,
        sizes.rule.prefill_keys,
        sizes.rule.decode_screen.bits,
        call.kv.k_scale is not None,
        call.group // sizes.team_heads,
        sizes.team_heads,
        sizes.routing.max_decode_rows,
        page_size if page_size.bit_count() == 1 else 0,
    )
    return kernel(q.get_device(), build, variant)


def cache_maps(call: Call) -> dict[str, bytes]:
    kv = call.kv
    return {"k_map": tensor_map(kv.k, PAGE_MULTIPLE), "v_map": tensor_map(kv.v, PAGE_MULTIPLE)}


def query_map(call: Call) -> bytes:
    return tensor_map(call.q[None], BLOCK_ROWS)


def _launch(
    build: builds.Builder, call: Call, space: Workspace, most: int | None = None, **own: Any
) -> Launch:
    """A persistent grid: as many CTAs as the GPU holds at once, up to `most`."""
    loaded = _kernel(build, call, space)
    ctas = loaded.build.defines.get("CTAS_PER_SM", 1) * multiprocessors(space.device)
    return loaded.launch(min(ctas, most or ctas), params(call, space, **own) | cache_maps(call))


def _blocks_of(call: Call, part: Pass) -> dict[str, Any]:
    return {"q_map": query_map(call), "first_block": part.first_block}


def screen_screened(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    return [
        screened.seed(call, space, part),
        _launch(builds.screen, call, space, first_block=part.first_block),
    ]


def screen_sampled(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    arguments = params(call, space, **_blocks_of(call, part))
    power = space.sizes.rule.prefill_power
    return [
        _kernel(builds.cluster, call, space).launch(part.blocks * call.num_q_heads, arguments),
        sampled.seed(call, space, part),
        _launch(builds.sampled_screen, call, space, first_block=part.first_block, power=power),
    ]


def list_sampled(call: Call, space: Workspace, part: Pass) -> Launch:
    if call.skipping.prefill is None:
        return make_lists(call, space, part)
    own = {"counters": call.counters.get(Phase.PREFILL), "floor": space.sizes.rule.prefill_floor}
    arguments = params(call, space, call.skipping.prefill, first_block=part.first_block, **own)
    # Both are loaded, so that no later batch compiles one.
    narrow, wide = (
        _kernel(b, call, space) for b in (builds.sampled_list, builds.wide_sampled_list)
    )
    lists = part.blocks * call.num_q_heads
    are_few = lists <= WIDE_LISTS * multiprocessors(space.device)
    return (wide if are_few else narrow).launch(lists, arguments)


def attend(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    whole = dict.fromkeys(("cuts", "first_parts", "part_outs", "part_sums"))
    unused = dict.fromkeys(("bias_step", *ROW_UNITS), 0)
    return [
        sort_items(call, space, part, multiprocessors(space.device)),
        _launch(builds.attend, call, space, **unused, **whole, **_blocks_of(call, part)),
    ]


def merge_parts(call: Call, space: Workspace, part: Pass) -> Launch:
    return _launch(builds.merge_parts, call, space, first_block=part.first_block)


def attend_sampled(call: Call, space: Workspace, part: Pass) -> list[Launch]:
    scale, cap = call.softmax.base2
    bias_step = 1 / (BIAS_STEPS * (cap or scale))
    units = dict(zip(ROW_UNITS, row_units(call.kv.k) + row_units(call.kv.v), strict=True))
    return [
        sort_items(call, space, part, multiprocessors(space.device), cuts=True),
        _launch(builds.attend, call, space, bias_step=bias_step, **_blocks_of(call, part), **units),
        merge_parts(call, space, part),
    ]


def _decode(
    build: builds.Builder, call: Call, space: Workspace, most: int | None = None, **own: Any
) -> Launch:
    absent = dict.fromkeys(("scores", "listed", "listed_counts"))
    counting = {
        "counters": call.counters.get(Phase.DECODE),
        "entry_keys": space.sizes.rule.decode_keys,
    }
    return _launch(build, call, space, most, **absent | counting | own)


def decode_screened(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    thresholds = call.skipping.decode
    if _rows(space) > MAX_DECODE_ROWS:
        return screened.decode(call, space, scores)
    if thresholds is None or call.kv.key_copy is None:
        return [_decode(builds.decode, call, space, thresholds=thresholds, scores=scores)]
    most = space.sizes.target_splits * call.kv.num_kv_heads  # `partials` has a slot for each
    lists = {"listed": space.listed, "listed_counts": space.listed_counts}
    return [vote(call, space, scores), _decode(builds.listed, call, space, most, **lists)]


def decode_sampled(call: Call, space: Workspace, scores: Tensor | None) -> list[Launch]:
    """Triton screens without a key copy, and reads whole tiles of FP8."""
    thresholds = call.skipping.decode
    if call.kv.key_copy is None if thresholds else call.kv.k_scale is not None:
        return sampled.decode(call, space, scores)
    build = builds.sampled_decode if thresholds else builds.decode
    return [_decode(build, call, space, thresholds=thresholds, scores=scores)]
