"""Screen, list and attend as launches on a GPU."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar, NamedTuple, Self

import torch
import triton
from torch import Tensor

from thresher.attention.backends.triton import attend, blasst, planning, sampled, screened
from thresher.attention.backends.triton.items import TOTAL_BLOCKS
from thresher.attention.backends.triton.listing import make_lists
from thresher.attention.backends.triton.passes import Pass, passes
from thresher.attention.call import Call, Spec, Step
from thresher.attention.replay import Replays
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.attention.workspace import Workspace
from thresher.gpu.devices import is_hopper, multiprocessors
from thresher.gpu.launches import Launch
from thresher.integers import next_power_of_2
from thresher.paging.cache import location
from thresher.policy.routing import BreakEven, Routing
from thresher.policy.rule import BIAS_BITS, Phase
from thresher.policy.workspace import Sizes

HEAD_DIMS = (64, 128, 256)
DTYPES = (torch.bfloat16, torch.float16)
MAX_SAMPLED_LEN = 1 << 31 - BIAS_BITS
"""What an entry of a list has bits for."""

_sizes = lru_cache(maxsize=256)(Sizes)


class Kernels(NamedTuple):
    """A rule's stages. Each launches its kernels and returns the launches."""

    screen: Callable[[Call, Workspace, Pass], list[Launch]]  # fills the scores of prefill
    attend: Callable[[Call, Workspace, Pass], list[Launch]]  # over prefill's lists
    # All three stages. Given a table of scores by request, it fills that too.
    decode: Callable[[Call, Workspace, Tensor | None], list[Launch]]
    make_lists: Callable[[Call, Workspace, Pass], Launch] = make_lists  # from prefill's scores


class Backend:
    """See `backends.Backend`."""

    description = "Triton kernels"
    hopper: ClassVar[bool] = False
    rules: ClassVar[Mapping[str, Kernels]] = {
        "screened": Kernels(screened.screen, attend.attend, screened.decode),
        "sampled": Kernels(sampled.screen, attend.attend, sampled.decode),
        "blasst": Kernels(blasst.screen, attend.attend, blasst.decode),
    }

    @classmethod
    def obstacle(cls, spec: Spec) -> str | None:
        if spec.device.type != "cuda" and not triton.knobs.runtime.interpret:
            return f"{spec.device} is not a GPU"
        if spec.dtype not in DTYPES:
            return f"the GPU kernels take bfloat16 and float16, not {spec.dtype}"
        if spec.capacity.head_dim not in HEAD_DIMS:
            return f"the GPU kernels take head sizes 64, 128 and 256, not {spec.capacity.head_dim}"
        if spec.rule.prefill_floor < 1 and spec.capacity.max_kv_len > MAX_SAMPLED_LEN:
            return f"the GPU kernels sample requests of up to {MAX_SAMPLED_LEN} tokens"
        if spec.rule.name not in cls.rules:
            return f"the {cls.description} lack the {spec.rule.name} rule"
        return None

    @staticmethod
    def break_even(spec: Spec) -> BreakEven:
        """Estimates. FlashAttention's FP8 kernels are the harder to beat. Single keys are gathered
        a tile at a time, which has not been seen to pay."""
        if spec.kv_dtype != spec.dtype and is_hopper(spec.device):
            return BreakEven(prefill=0.7, decode=1.0)
        return BreakEven(prefill=0.6, decode=0.6 if spec.rule.decode_keys > 1 else 1.0)

    def __init__(self, spec: Spec, routing: Routing, share: Self | None = None) -> None:
        sizes = _sizes(spec.capacity, spec.rule, routing, multiprocessors(spec.device), self.hopper)
        self.space: Workspace = Workspace(sizes, spec.device, share.space if share else None)
        self.workspace_bytes, self._kernels = sizes.nbytes, self.rules[spec.rule.name]
        self._idle = False  # whether the plan is known to be empty
        self._plans = Replays()
        self._places: Hashable = None  # of the last plan's tensors; None if it was only a copy

    def plan(self, step: Step) -> Tensor:
        """A batch that is too short to take costs only a copy."""
        space, was_idle = self.space, self._idle
        left = space.left_kv_lens[: step.batch.num_requests]
        self._idle = step.max_kv_len < min(map(space.sizes.routing.min_length, Phase))
        if self._idle:
            self._places = None
            if not was_idle:
                space.totals.zero_()
            return left.copy_(step.batch.kv_lens)
        given = step.batch.cu_seqlens_q, step.batch.kv_lens, step.dense, step.continues
        self._places = tuple(map(location, given))
        if not self._plans.repeat(0, self._places):
            self._plans.remember(0, self._places, [planning.fill(space, step)])
        return left

    def plan_again(self, step: Step) -> None:
        if not self._plans.repeat(0, self._places):
            self.plan(step)

    def signature(self, step: Step) -> object:
        """The screen's grid follows the length."""
        return next_power_of_2(step.max_kv_len)

    def attend(self, call: Call) -> list[Launch]:
        kernels, space, phases = self._kernels, self.space, call.step.phases
        launches = kernels.decode(call, space, None) if Phase.DECODE in phases else []
        if Phase.PREFILL not in phases:
            return launches
        space = space.narrowed(call.step.max_kv_len)
        for part in passes(call, space):
            if call.skipping.prefill is not None:
                launches += kernels.screen(call, space, part)
            launches.append(kernels.make_lists(call, space, part))
            launches += kernels.attend(call, space, part)
        return launches

    def screen(self, call: Call) -> dict[Phase, Tensor]:
        space, sizes, heads = self.space, self.space.sizes, call.num_q_heads
        width = sizes.capacity.max_entries(sizes.rule, Phase.DECODE)
        shape = call.step.batch.num_requests, heads, width
        by_request = torch.full(shape, -1.0, device=space.device)
        skip_all = Thresholds(torch.full((1, heads), torch.inf, device=space.device))
        self._kernels.decode(replace(call, skipping=Skipping(decode=skip_all)), space, by_request)
        blocks = int(space.totals[TOTAL_BLOCKS.value])
        by_block = space.scores.new_empty(blocks, heads, sizes.prefill_entries)
        for part in passes(call, space):
            own = by_block[part.first_block : part.first_block + part.blocks].view(-1)
            scores = space.scores[: len(own)].fill_(-1.0)
            self._kernels.screen(call, space, part)
            own.copy_(scores)
        return {Phase.PREFILL: by_block, Phase.DECODE: by_request}
