"""Each layer's thresholds, on the device: from a calibration, or as the caller gives them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from thresher.errors import ThresherError
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import Phase

Threshold = float | Tensor | None

SKIP_NOTHING = -1
"""The threshold row of a work item that is attended to in full."""


@dataclass(frozen=True)
class Thresholds:
    """A rule compares a tile's score with its head's threshold; 0 skips nothing.

    `table` is float32 `[rows, num_q_heads]`. Row i holds for i * LENGTH_STEP visible keys and on,
    the last row for all greater lengths. Under `per_key` it holds ModelOpt's scale factors: the
    threshold is the entry over the request's length, and 0 where that would reach 1.
    """

    table: Tensor
    per_key: bool = False

    @classmethod
    def given(cls, name: str, value: Threshold, heads: int, device: torch.device) -> Self | None:
        """From the argument `name`: a number, `[heads]`, or None to skip nothing."""
        if value is None:
            return None
        if isinstance(value, int | float) and 0 <= value < 1:
            full = torch.full((1, heads), value, dtype=torch.float32, device=device)
            return cls(full) if value else None
        values = torch.as_tensor(value, dtype=torch.float32)
        if values.shape not in ((), (heads,)):
            raise ThresherError(
                f"{name} must be a number or have shape [{heads}]; got {list(values.shape)}"
            )
        # Values on a GPU go unchecked, since reading them would stall the stream.
        if not values.is_cuda and not all(0 <= each < 1 for each in values.reshape(-1).tolist()):
            raise ThresherError(f"{name} must lie in [0, 1); got {value}")
        return cls(values.to(device, non_blocking=True).expand(1, heads).contiguous())

    def at(self, row: int, kv_len: int) -> Tensor:
        """`[num_q_heads]`, for a work item with this threshold row in a request of `kv_len`."""
        entries = self.table[min(row, len(self.table) - 1)] * (row != SKIP_NOTHING)
        return torch.where(entries < kv_len, entries / kv_len, 0.0) if self.per_key else entries


@dataclass(frozen=True)
class Skipping:
    """One layer's thresholds. A phase without any is attended to in full."""

    prefill: Thresholds | None = None
    decode: Thresholds | None = None
    # What a rule that samples draws by, so that ranks draw as one rank would.
    layer: int = 0
    first_head: int = 0

    def of(self, phase: Phase) -> Thresholds | None:
        return self.prefill if phase is Phase.PREFILL else self.decode

    def skips_in(self, phases: Iterable[Phase]) -> bool:
        return any(self.of(phase) is not None for phase in phases)


ByLayer = Callable[[int], Skipping]


def given_thresholds(
    threshold: Threshold, decode_threshold: Threshold, heads: range, device: torch.device
) -> ByLayer:
    """The same for every layer."""
    prefill = decode = Thresholds.given("threshold", threshold, len(heads), device)
    if decode_threshold is not None:
        decode = Thresholds.given("decode_threshold", decode_threshold, len(heads), device)
    return lambda layer: Skipping(prefill, decode, layer, heads.start)


class Calibrated:
    """`ByLayer` for a policy, on a rank that holds these query `heads`.

    `names` are the layers' modules, which ModelOpt's `ignore` is matched against.
    """

    def __init__(
        self,
        policy: Policy,
        heads: range,
        max_len: int,
        device: torch.device,
        names: Mapping[int, str] | None = None,
    ) -> None:
        self._policy, self._heads, self._max_len, self._device = policy, heads, max_len, device
        self._names = names or {}
        self._layers: dict[int, Skipping] = {}
        self._tables: dict[bytes, Thresholds] = {}

    def load(self) -> Self:
        """Copies the thresholds now, so that no later call waits for the host. A bare ModelOpt
        file does not count its layers, but they all share one table."""
        record = self._policy.record
        for layer in self._names or range(record.shape.num_layers if record else 1):
            self(layer)
        return self

    def __call__(self, layer: int) -> Skipping:
        if layer not in self._layers:
            record = self._policy.record
            if record and not 0 <= layer < record.shape.num_layers:
                raise ThresherError(
                    f"the calibration has {record.shape.num_layers} layers; got layer {layer}"
                )
            prefill, decode = (self._thresholds(layer, phase) for phase in Phase)
            self._layers[layer] = Skipping(prefill, decode, layer, self._heads.start)
        return self._layers[layer]

    def _thresholds(self, layer: int, phase: Phase) -> Thresholds | None:
        name = self._names.get(layer, f"model.layers.{layer}.self_attn")
        table = self._policy.table(phase, layer, name, self._max_len)
        if table is None:
            return None
        table = table[:, [head % table.shape[1] for head in self._heads]]  # one column serves all
        if (key := table.tobytes()) not in self._tables:
            own = torch.tensor(table, dtype=torch.float32, device=self._device).contiguous()
            self._tables[key] = Thresholds(own, self._policy.per_key)
        return self._tables[key]
