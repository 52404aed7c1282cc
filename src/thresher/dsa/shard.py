"""Which rank holds which of a request's keys under decode context parallelism."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from thresher.errors import ThresherError


@dataclass(frozen=True)
class Shard:
    """This rank's part, where each of `world` ranks takes `interleave` positions in its turn."""

    rank: int = 0
    world: int = 1
    interleave: int = 1
    group: "distributed.ProcessGroup | None" = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world or self.interleave < 1:
            raise ThresherError(f"need 0 <= rank < world and interleave >= 1; got {self.numbers}")

    @property
    def numbers(self) -> tuple[int, int, int]:
        return self.rank, self.world, self.interleave

    def local_length(self, lengths: Tensor) -> Tensor:
        """How many of the first `lengths` positions are this rank's."""
        size, cycle = self.interleave, self.interleave * self.world
        return lengths // cycle * size + (lengths % cycle - self.rank * size).clamp(0, size)

    def to_local(self, positions: Tensor) -> Tensor:
        """-1 for -1, and for other ranks' positions."""
        owned = (positions >= 0) & (positions // self.interleave % self.world == self.rank)
        return torch.where(owned, self.local_length(positions), -1)

    def to_global(self, indices: Tensor) -> Tensor:
        """Keeps their order, so a tie that is broken locally is broken as on one rank."""
        turn = indices // self.interleave * self.world + self.rank
        return torch.where(indices >= 0, turn * self.interleave + indices % self.interleave, -1)

    def gather(self, own: Tensor) -> list[Tensor]:
        """Every rank must call it, also one that holds no keys."""
        parts = [own.new_empty(own.shape) for _ in range(self.world)]
        distributed.all_gather(parts, own.contiguous(), self.group)
        return parts


ONE_RANK = Shard()
