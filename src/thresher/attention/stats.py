"""Counts of tiles seen and skipped."""

import torch
from torch import Tensor

from thresher.policy.rule import Phase


class TileStats:
    """Adds up tiles over the calls it is passed to, per query head.

    The counts stay on the device, so only reading them syncs with the host.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[Phase, torch.device], Tensor] = {}

    def counters(self, phase: Phase, device: torch.device) -> Tensor:
        """The int64 pair (causal tiles, skipped tiles) that a kernel adds to."""
        if (phase, device) not in self._counts:
            with torch.inference_mode(False):
                self._counts[phase, device] = torch.zeros(2, dtype=torch.int64, device=device)
        return self._counts[phase, device]

    def tiles(self, phase: str | None = None) -> tuple[int, int]:
        """(causal tiles, skipped tiles) of "prefill", of "decode" or of both."""
        wanted = Phase if phase is None else [Phase(phase)]
        pairs = [pair.tolist() for (of, _), pair in self._counts.items() if of in wanted]
        return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)

    def sparsity_of(self, phase: str | None) -> float:
        """Skipped tiles over causal tiles in one phase; 0 before any call."""
        seen, skipped = self.tiles(phase)
        return skipped / seen if seen else 0.0

    @property
    def sparsity(self) -> float:
        """Skipped tiles over causal tiles; 0 before any call."""
        return self.sparsity_of(None)

    def reset(self) -> None:
        """Zeroes the counts in place, so that captured CUDA graphs go on adding to them."""
        for pair in self._counts.values():
            pair.zero_()
