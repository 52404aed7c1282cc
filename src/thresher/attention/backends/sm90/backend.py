"""The Triton backend's order of stages, with Hopper's kernels in it."""

from collections.abc import Hashable, Mapping
from typing import ClassVar, Self

from torch import Tensor

from thresher.attention.backends.sm90 import launch
from thresher.attention.backends.sm90.patterns import Layer, Pattern
from thresher.attention.backends.triton import backend as portable
from thresher.attention.backends.triton import blasst
from thresher.attention.backends.triton.backend import Kernels
from thresher.attention.call import Call, Spec, Step
from thresher.gpu.devices import is_hopper
from thresher.gpu.launches import Launch
from thresher.policy.routing import BreakEven, Routing
from thresher.policy.rule import Phase


class Backend(portable.Backend):
    """See `backends.Backend`."""

    description = "CUDA C++ kernels for Hopper"
    hopper = True
    rules: ClassVar[Mapping[str, Kernels]] = {
        "screened": Kernels(launch.screen_screened, launch.attend, launch.decode_screened),
        "sampled": Kernels(
            launch.screen_sampled, launch.attend_sampled, launch.decode_sampled, launch.list_sampled
        ),
        "blasst": Kernels(blasst.screen, launch.attend, blasst.decode),
    }

    @classmethod
    def obstacle(cls, spec: Spec) -> str | None:
        if not is_hopper(spec.device):
            return f"{spec.device} is not a Hopper GPU"
        if spec.kv_dtype != spec.dtype and spec.rule.prefill_keys > 1:
            return f"the cache is FP8 and the rule is {spec.rule.name}"
        if not spec.aligned:
            return "a tensor's rows are not 16-byte aligned"
        return super().obstacle(spec)

    @staticmethod
    def break_even(spec: Spec) -> BreakEven:
        """Single keys cost more than their share, and without the key copy are Triton's.
        FlashAttention is faster over an FP8 cache, and we are not."""
        if spec.rule.decode_keys > 1:
            return BreakEven(prefill=0.15, decode=0.15)
        prefill, decode = (0.15, 0.5) if spec.kv_dtype == spec.dtype else (0.6, 0.8)
        return BreakEven(prefill, decode if spec.rule.copies_keys else 1.0)

    def __init__(self, spec: Spec, routing: Routing, share: Self | None = None) -> None:
        super().__init__(spec, routing, share)
        self._patterns: dict[Hashable, Pattern] = {}  # of the planned step

    def plan(self, step: Step) -> Tensor:
        self._patterns.clear()
        return super().plan(step)

    def attend(self, call: Call) -> list[Launch]:
        """Decode alone has few launches, and mostly runs in a graph."""
        if Phase.PREFILL not in call.step.phases:
            return super().attend(call)
        layer = Layer.of(call)
        if pattern := self._patterns.get(layer.likeness):
            return pattern.launch(layer)
        launches = super().attend(call)
        self._patterns[layer.likeness] = Pattern(launches, layer)
        return launches

    def signature(self, step: Step) -> object:
        """Lengths reach its kernels through the plan, and through the width of the lists."""
        return self.space.sizes.line_keys(step.max_kv_len)
