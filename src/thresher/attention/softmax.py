"""How the dots of queries and keys become logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Softmax:
    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None  # [num_q_heads] float32, logits that only add to the denominator

    @property
    def base2(self) -> tuple[float, float]:
        """(a, b): a base-2 logit is `dot * a`, or under a soft cap `tanh(dot * a) * b`."""
        if self.softcap:
            return self.scale / self.softcap, self.softcap * LOG2_E
        return self.scale * LOG2_E, 0.0

    def logits(self, q: Tensor, k: Tensor) -> Tensor:
        """Natural-log logits of `q` `[..., rows, head_dim]` against `k` `[..., keys, head_dim]`."""
        logits = (q * self.scale) @ k.mT
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
