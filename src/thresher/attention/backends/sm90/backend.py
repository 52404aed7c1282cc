"""The Triton backend's order of stages, with Hopper's kernels in it."""

from collections.abc import Mapping
from typing import ClassVar

from thresher.attention.backends.sm90 import launch
from thresher.attention.backends.triton import backend as portable
from thresher.attention.backends.triton import blasst
from thresher.attention.backends.triton.backend import Kernels
from thresher.attention.call import Spec, Step
from thresher.gpu.devices import is_hopper
from thresher.policy.routing import BreakEven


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

    def signature(self, step: Step) -> object:
        """Lengths reach its kernels through the plan, and through the width of the lists."""
        return self.space.sizes.line_keys(step.max_kv_len)
