"""Where attention runs, a folder each. `BACKENDS` registers them, and `choose` picks one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor

from thresher.attention.call import Call, Spec, Step
from thresher.errors import ThresherError
from thresher.gpu.launches import Launch
from thresher.paging.cache import PagedKV
from thresher.policy.routing import BreakEven, Routing
from thresher.policy.rule import Phase

BACKENDS = {"sm90": "cuda", "triton": "cuda", "cpu": "cpu"}
"""Each folder, fastest first, and the type of device that it is chosen for. Its `backend.py`
defines `Backend`, and is imported only when it is a candidate."""


class Backend(Protocol):
    description: ClassVar[str]
    workspace_bytes: int

    @staticmethod
    def obstacle(spec: Spec) -> str | None:
        """Why it cannot take such calls, or None if it can."""

    @staticmethod
    def break_even(spec: Spec) -> BreakEven:
        """What it costs beside an engine's dense kernel."""

    def __init__(self, spec: Spec, routing: Routing, share: Self | None = None) -> None:
        """Allocates all that it will need, but for the scratch that it can `share`."""

    def plan(self, step: Step) -> Tensor:
        """Makes the step's work items. Returns `kv_lens` with 0 for the requests that it takes."""

    def plan_again(self, step: Step) -> None:
        """For the step that was planned last, whose tensors have new values. The lengths that
        `plan` returned follow them."""

    def signature(self, step: Step) -> object:
        """What its launches take from the step, besides tensors' places and shapes."""

    def attend(self, call: Call) -> list[Launch] | None:
        """Writes the rows of `call.out` that it took. Returns its launches if repeating them
        serves any step with the same signature."""

    def screen(self, call: Call) -> dict[Phase, Tensor]:
        """The rule's scores: prefill's by block and decode's by request, `[n, heads, entries]`."""


@dataclass(frozen=True)
class Choice:
    """The backend that serves, and why. Its `str()` says both."""

    name: str
    reason: str

    @property
    def kind(self) -> type[Backend]:
        return _load(self.name)

    def __str__(self) -> str:
        return f"{self.name}: {self.kind.description}, {self.reason}"


@cache
def _load(name: str) -> type[Backend]:
    return import_module(f"{__name__}.{name}.backend").Backend


@lru_cache(maxsize=256)
def choose(spec: Spec, name: str | None = None) -> Choice:
    """The fastest backend that takes `spec`. One that is asked for by `name` never falls back."""
    if name is not None:
        if name not in BACKENDS:
            raise ThresherError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
        if obstacle := _load(name).obstacle(spec):
            raise ThresherError(f"the {name} backend cannot run this: {obstacle}")
        return Choice(name, "as asked")
    device = "cuda" if spec.device.type == "cuda" else "cpu"
    reason = f"the fastest on {spec.device}"
    for candidate in (candidate for candidate, own in BACKENDS.items() if own == device):
        if not (obstacle := _load(candidate).obstacle(spec)):
            return Choice(candidate, reason)
        reason = f"since {obstacle}"
    raise ThresherError(obstacle)


Writer = Callable[[PagedKV, Tensor, Tensor, Tensor | None], Launch | None]
"""Takes (kv, slots, keys, values). It stores new keys, `[tokens, num_kv_heads, head_dim]`, in the
key copy and, if given their values, both in the pages. `slots` are int64, and -1 is not written.
It returns its launch, if it made one."""


@cache
def writer(device: torch.device) -> Writer:
    """All of a device's backends read the same bytes, so they share it."""
    module = "key_copy.launch" if device.type == "cuda" else "cpu.backend"
    return import_module(f"{__name__}.{module}").write


@cache
def widener(device: torch.device) -> Callable[[Tensor, Tensor, torch.dtype], Tensor]:
    """Takes an FP8 query, its scales by KV head, and a type. Returns the real query."""
    module = "triton.widen" if device.type == "cuda" else "cpu.backend"
    return import_module(f"{__name__}.{module}").widen
