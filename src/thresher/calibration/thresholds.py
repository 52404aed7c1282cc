"""Measures, per head and threshold, the entries kept and the error that leaving the rest adds.

Scores come from the serving screen and do not depend on the threshold, so one pass gives every
threshold's count.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.softmax import Softmax
from thresher.policy.curve import OFF
from thresher.policy.rule import TILE_KEYS

LOG2_GRID = [OFF] + [step / 2 for step in range(-40, 0)]
"""The thresholds tried, as base-2 logarithms."""

MAX_ELEMENTS = 1 << 27
"""Bounds a temporary table, 512 MiB in float32."""

LEAST_KEPT_MASS = 0.1
"""Dropping more than the rest of a row's sum is taken to spoil it no further."""


def _grid(device: torch.device) -> Tensor:
    return torch.tensor([0.0] + [2**step for step in LOG2_GRID[1:]], device=device)


def _reached(scores: Tensor) -> Tensor:
    """How many thresholds each score reaches; none for -1, the mark of an unseen entry."""
    return torch.bucketize(scores.contiguous(), _grid(scores.device), right=True)


def _by_bucket(reached: Tensor, amounts: Tensor) -> Tensor:
    """Sums the last axis by how many thresholds an entry's score reaches."""
    sums = amounts.new_zeros(*reached.shape[:-1], len(LOG2_GRID) + 1)
    return sums.scatter_add_(-1, reached, amounts.expand_as(reached))


def _tiled(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[-1] % TILE_KEYS)).unflatten(-1, (-1, TILE_KEYS))


def kept_entries(scores: Tensor, draws: Tensor | float = 1.0) -> Tensor:
    """`[heads, thresholds]` counts, from `[work items, heads, entries]`."""
    counts = _by_bucket(_reached(scores / draws), scores.new_ones((), dtype=torch.int32)).sum(0)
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

    def squared_errors(self, scores: Tensor, entry_keys: int) -> Tensor:
        """If light entries are dropped. `scores` is `[rows, heads, entries]`."""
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
            times = (own >= grid[:, None]).float()
            mass = times @ shares.sum(-1).view(heads, len(rows), entries, 1) + sunk[..., None]
            out = times @ sums / mass
            change = out - out[:, :, :1]
            if self.norms is not None:
                change /= self.norms[rows, None, None]
            total += (self._project(change) * change).sum((1, 3))
        return total

    def sampling_errors(self, scores: Tensor, floor: float) -> Tensor:
        """On average, if single keys are sampled. `scores` is `[rows, lists, keys]`, and the heads
        that share a list get their mean.

        A key with share a of a row's sum, kept with probability p, adds (1 / p - 1) a^2 times the
        squared distance of its value from the output. One with p under `floor` is dropped. It adds
        a^2 times that distance, and with the others moves the output away from their tiles' values.
        """
        heads, (kv_heads, keys, _), lists = self.q.shape[1], self.k.shape, scores.shape[1]
        v = self.v.repeat_interleave(heads // kv_heads, 0)
        lengths, grid = (self._project(v) * v).sum(-1)[:, None], _grid(v.device)
        means = _tiled(v.mT).sum(-1).mT / _tiled(v.new_ones(keys)).sum(-1, keepdim=True)
        # [buckets, thresholds]. A bucket's scores start at `lowest`; the first has no seen key.
        lowest = pad(grid, (1, 0), value=torch.inf)[:, None]
        dropped = (lowest < 0.99 * floor * grid).float()
        sampled = (lowest < grid).float() - dropped
        total = v.new_zeros(lists, len(grid))
        for rows, shares, sunk in self._pieces(2 * heads * keys):
            shares = shares[..., :keys].div_(shares.sum(-1, keepdim=True) + sunk)
            projected = self._project(out := shares @ v)
            squares = torch.baddbmm(lengths, projected, v.mT, alpha=-2)
            squares.add_((projected * out).sum(-1, keepdim=True)).clamp_(min=0)
            squares = squares.mul_(shares).mul_(shares).unflatten(0, (lists, -1)).mean(1)
            own = scores[rows, :, :keys].transpose(0, 1).float()
            reached = _reached(own)
            plain = _by_bucket(reached, squares)
            boosted = _by_bucket(reached, squares.div_(own.clamp(min=1e-30)))
            errors = (boosted @ sampled * grid - plain @ sampled).clamp_(min=0) + plain @ dropped
            if floor:
                masses = _by_bucket(_tiled(reached), _tiled(shares)).mT  # by bucket and tile
                pulls = (masses.flatten(1, 2) @ means).unflatten(1, masses.shape[1:3])
                pulls = dropped.T @ (pulls - masses.sum(-1, keepdim=True) * out[:, :, None])
                errors += (self._project(pulls) * pulls).sum(-1)
                errors /= (1 - masses.sum(-1) @ dropped).clamp_(min=LEAST_KEPT_MASS).square_()
            total += (errors if self.norms is None else errors / self.norms[rows, None] ** 2).sum(1)
        return total.repeat_interleave(heads // lists, 0)
