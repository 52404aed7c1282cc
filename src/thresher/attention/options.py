"""What one attention call needs besides its tensors."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from thresher.paging.batch import Request
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DEFAULT_STRIDE, LENGTH_STEP, Phase, Rule

LOG2_E = math.log2(math.e)
NEVER = 2**31 - 1
"""A minimum length that no request reaches."""

MAX_DECODE_ROWS = 16
"""The most query heads per KV head, times tokens per request, in Hopper's decode kernel. More
would vote to keep too much, on any GPU."""


@dataclass(frozen=True)
class Scoring:
    """How scores become softmax logits."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None  # [num_q_heads] float32, logits that only add to the denominator

    @property
    def base2(self) -> tuple[float, float]:
        """(a, b): a base-2 logit is `score * a`, or under a soft cap `tanh(score * a) * b`."""
        if self.softcap:
            return self.scale / self.softcap, self.softcap * LOG2_E
        return self.scale * LOG2_E, 0.0

    def logits(self, q: Tensor, k: Tensor) -> Tensor:
        """Natural-log logits of `q` `[..., rows, head_dim]` against `k` `[..., keys, head_dim]`."""
        logits = (q * self.scale) @ k.mT
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@dataclass(frozen=True)
class Thresholds:
    """A tile is skipped when its weight is under its head's threshold; 0 skips nothing.

    `table` is float32 `[rows, num_q_heads]`. Row i holds for i * LENGTH_STEP visible keys and on,
    the last row for all greater lengths. Under `per_key` it holds ModelOpt's scale factors: the
    threshold is the entry over the request's length, and 0 where that would reach 1.
    """

    table: Tensor
    per_key: bool = False

    def at(self, visible: int, kv_len: int) -> Tensor:
        """Each head's threshold for queries that see `visible` of a request's `kv_len` keys."""
        row = self.table[min(visible // LENGTH_STEP, len(self.table) - 1)]
        return torch.where(row < kv_len, row / kv_len, 0.0) if self.per_key else row


@dataclass(frozen=True)
class Skipping:
    """One layer's rule and thresholds. A phase without thresholds is attended to in full."""

    rule: Rule = Rule.SCREENED
    prefill: Thresholds | None = None
    decode: Thresholds | None = None

    @classmethod
    def from_policy(
        cls,
        policy: Policy,
        layer: int,
        name: str,
        heads: range,
        max_len: int,
        device: torch.device,
    ) -> Self:
        """The layer with this index and module name, on a rank that holds these query `heads`."""

        def thresholds(phase: Phase) -> Thresholds | None:
            table = policy.table(phase, layer, name, max_len)
            if table is None:
                return None
            columns = [head % table.shape[1] for head in heads]  # one column serves all heads
            own = torch.tensor(table[:, columns], dtype=torch.float32, device=device)
            return Thresholds(own.contiguous(), policy.per_key)

        return cls(policy.rule, thresholds(Phase.PREFILL), thresholds(Phase.DECODE))

    def of(self, phase: Phase) -> Thresholds | None:
        return self.prefill if phase is Phase.PREFILL else self.decode


@dataclass(frozen=True)
class Routing:
    """What a batch's plan depends on: which requests our kernels take, and which of their queries
    weigh the tiles. Other requests are left to the engine's dense kernel."""

    max_decode_rows: int = 1
    min_prefill_rows: int = 0
    min_prefill_len: int = 0
    min_decode_len: int = 0
    query_stride: int = DEFAULT_STRIDE

    def min_length(self, phase: Phase) -> int:
        return self.min_prefill_len if phase is Phase.PREFILL else self.min_decode_len

    def phase(self, request: Request) -> Phase | None:
        if request.q_len <= self.max_decode_rows:
            return Phase.DECODE if request.kv_len >= self.min_decode_len else None
        taken = request.q_len >= self.min_prefill_rows and request.kv_len >= self.min_prefill_len
        return Phase.PREFILL if taken else None
