"""Measures, per head and threshold, the entries kept and the error that leaving the rest adds.

Scores come from the serving screen and do not depend on the threshold, so one pass gives every
threshold's count.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.rules.draws import factors
from thresher.attention.softmax import Softmax
from thresher.policy.curve import OFF
from thresher.policy.rule import TILE_KEYS

LOG2_GRID = [OFF] + [step / 2 for step in range(-40, 0)]
"""The thresholds tried, as base-2 logarithms."""

MAX_ELEMENTS = 1 << 27
"""Bounds a temporary table, 512 MiB in float32."""


def _grid(device: torch.device) -> Tensor:
    return torch.tensor([0.0] + [2**step for step in LOG2_GRID[1:]], device=device)


def _by_bucket(scores: Tensor, *amounts: Tensor) -> Iterator[Tensor]:
    """Sums `[rows, heads, entries]` by head and by how many thresholds a score reaches."""
    reached = torch.bucketize(scores.contiguous(), _grid(scores.device), right=True)
    for amount in amounts:
        sums = amount.new_zeros(*scores.shape[:2], len(LOG2_GRID) + 1)
        yield sums.scatter_add_(2, reached, amount.expand_as(reached)).sum(0)


def kept_entries(scores: Tensor, draws: Tensor | float = 1.0) -> Tensor:
    """`[heads, thresholds]` counts, from `[work items, heads, entries]`."""
    (counts,) = _by_bucket(scores / draws, scores.new_ones((), dtype=torch.int32))
    return counts.flip(1).cumsum(1).flip(1)[:, 1:]


@dataclass(frozen=True)
class Queries:
    """Some of a layer's queries. Each method gives `[heads, thresholds]`: the squared change of the
    layer's output, summed over them."""

    q: Tensor  # [rows, heads, head_dim]
    positions: Tensor  # [rows]
    k: Tensor  # float32 [kv_heads, keys, head_dim]
    v: Tensor
    softmax: Softmax
    gram: Tensor | None  # [heads, head_dim, head_dim], each output projection times its transpose
    norms: Tensor | None  # [rows], the length of the residual stream, which errors are relative to

    def _pieces(self, row_elements: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some rows, their exp(logit - top) as `[heads, rows, keys]`, and that of the sinks."""
        (num_rows, heads, head_dim), (kv_heads, keys, _) = self.q.shape, self.k.shape
        k = pad(self.k, (0, 0, 0, -keys % TILE_KEYS))
        key_positions = torch.arange(k.shape[1], device=k.device)
        for rows in torch.arange(num_rows, device=k.device).split(
            max(1, MAX_ELEMENTS // row_elements)
        ):
            grouped = self.q[rows].float().transpose(0, 1).reshape(kv_heads, -1, head_dim)
            logits = self.softmax.logits(grouped, k).view(heads, len(rows), -1)
            logits.masked_fill_(key_positions > self.positions[rows, None], -torch.inf)
            top, sinks = logits.amax(-1, keepdim=True), self.softmax.sinks
            sunk = torch.zeros_like(top) if sinks is None else (sinks[:, None, None] - top).exp()
            # The floor keeps denormal numbers, which are slow on a CPU, out of the products.
            yield rows, logits.sub_(top).clamp_(min=-40).exp_(), sunk

    def _project(self, x: Tensor) -> Tensor:
        """Of `[heads, ..., head_dim]`."""
        return x if self.gram is None else (x.flatten(1, -2) @ self.gram).view(x.shape)

    def squared_errors(self, scores: Tensor, draws: Tensor | None, entry_keys: int) -> Tensor:
        """By attending to each list. `scores` and `draws` are `[rows, heads, entries]`."""
        (_, heads, head_dim), (kv_heads, keys, _) = self.q.shape, self.k.shape
        v = pad(self.v, (0, 0, 0, -keys % TILE_KEYS)).unflatten(1, (-1, entry_keys))
        entries, grid = v.shape[1], _grid(v.device)
        total = v.new_zeros(heads, len(grid))
        for rows, shares, sunk in self._pieces(heads * entries * max(head_dim, entry_keys)):
            shares = shares.view(kv_heads, -1, entries, entry_keys)
            sums = (
                (shares.transpose(1, 2) @ v).transpose(1, 2).reshape(heads, len(rows), entries, -1)
            )
            own = scores[rows, :, None, :entries].transpose(0, 1)
            if draws is None:
                times = (own >= grid[:, None]).float()
            else:
                times = factors(own, grid[:, None], draws[rows, :, None, :entries].transpose(0, 1))
            mass = times @ shares.sum(-1).view(heads, len(rows), entries, 1) + sunk[..., None]
            out = times @ sums / mass
            change = out - out[:, :, :1]
            if self.norms is not None:
                change /= self.norms[rows, None, None]
            total += (self._project(change) * change).sum((1, 3))
        return total

    def sampling_variance(self, scores: Tensor) -> Tensor:
        """On average, if single keys are sampled with no floor, by `[rows, kv_heads, keys]` scores.

        A key with share a of a row's sum, kept with probability p, adds (1 / p - 1) a^2 times the
        squared distance of its value from the output. A KV head's query heads get their mean.
        """
        heads, (kv_heads, keys, _) = self.q.shape[1], self.k.shape
        group = heads // kv_heads
        v = self.v.repeat_interleave(group, 0)
        lengths, grid = (self._project(v) * v).sum(-1)[:, None], _grid(v.device)
        total = v.new_zeros(kv_heads, len(grid), dtype=torch.float64)
        for rows, shares, sunk in self._pieces(heads * keys):
            shares = shares[..., :keys].div_(shares.sum(-1, keepdim=True) + sunk)
            projected = self._project(out := shares @ v)
            squares = torch.baddbmm(lengths, projected, v.mT, alpha=-2)
            squares.add_((projected * out).sum(-1, keepdim=True)).clamp_(min=0)
            squares.mul_(shares).mul_(shares)
            squares = squares.unflatten(0, (kv_heads, group)).mean(1).transpose(0, 1)
            if self.norms is not None:
                squares = squares / self.norms[rows, None, None].square()
            own = scores[rows, :, :keys]
            own = own.masked_fill(own < 0, torch.inf)  # past a row's end
            amounts = squares / own.clamp(min=1e-30), squares
            boosted, plain = (x.double().cumsum(1)[:, :-1] for x in _by_bucket(own, *amounts))
            total += (grid * boosted - plain).clamp(min=0)
        return total.repeat_interleave(group, 0)
