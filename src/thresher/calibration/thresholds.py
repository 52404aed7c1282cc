"""Measures, per head and threshold, the tiles kept and the error that skipping the rest adds.

Scores come from the serving screen and do not depend on the threshold, so one pass gives
every threshold's count.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.softmax import Softmax
from thresher.integers import cdiv
from thresher.policy.curve import OFF
from thresher.policy.rule import TILE_KEYS

LOG2_GRID = [OFF] + [step / 2 for step in range(-40, 0)]
"""The thresholds tried, as base-2 logarithms."""

MAX_ELEMENTS = 1 << 27
"""Bounds the logits held at once, 512 MiB in float32."""


def _grid(device: torch.device) -> Tensor:
    return torch.tensor([0.0] + [2**step for step in LOG2_GRID[1:]], device=device)


def kept_tiles(scores: Tensor) -> Tensor:
    """`[heads, thresholds]` counts, from scores `[blocks, heads, tiles]`."""
    passed = torch.bucketize(
        scores.transpose(0, 1).flatten(1).contiguous(), _grid(scores.device), right=True
    )
    counts = passed.new_zeros(len(passed), len(LOG2_GRID) + 1)
    counts.scatter_add_(1, passed, torch.ones_like(passed))
    return counts.flip(1).cumsum(1).flip(1)[:, 1:]


def squared_errors(
    q: Tensor,
    positions: Tensor,
    scores: Tensor,
    k: Tensor,
    v: Tensor,
    softmax: Softmax,
    gram: Tensor | None,
    norms: Tensor | None,
) -> Tensor:
    """`[heads, thresholds]`: the squared change of the layer's output, summed over some queries.

    Args:
        q: `[rows, heads, head_dim]`, at `positions`.
        scores: `[rows, heads, tiles]`, those of each row's block.
        k, v: float32 `[kv_heads, keys, head_dim]`.
        gram: `[heads, head_dim, head_dim]`, each head's output projection times its transpose.
        norms: `[rows]`, the length of the residual stream, which errors are relative to.
    """
    (num_rows, heads, head_dim), (kv_heads, keys, _) = q.shape, k.shape
    tiles = cdiv(keys, TILE_KEYS)
    k, v = (pad(x, (0, 0, 0, -keys % TILE_KEYS)) for x in (k, v))
    key_positions, grid = torch.arange(k.shape[1], device=q.device), _grid(q.device)
    total = k.new_zeros(heads, len(grid))
    for rows in torch.arange(num_rows, device=q.device).split(
        max(1, MAX_ELEMENTS // (heads * keys))
    ):
        logits = softmax.logits(q[rows].float().transpose(0, 1).reshape(kv_heads, -1, head_dim), k)
        logits = logits.view(heads, len(rows), -1)
        logits.masked_fill_(key_positions > positions[rows, None], -torch.inf)
        top = logits.amax(-1, keepdim=True)
        # The floor keeps denormal numbers, which are slow on a CPU, out of the products.
        shares = logits.sub_(top).clamp_(min=-60).exp_().view(kv_heads, -1, tiles, TILE_KEYS)
        sums = shares.transpose(1, 2) @ v.view(kv_heads, tiles, TILE_KEYS, head_dim)
        sums = sums.transpose(1, 2).reshape(heads, len(rows), tiles, head_dim)
        keep = (scores[rows, :, None, :tiles] >= grid[:, None]).transpose(0, 1).float()
        mass = keep @ shares.sum(-1).view(heads, len(rows), tiles, 1)
        if softmax.sinks is not None:
            mass += (softmax.sinks[:, None, None] - top).exp()[..., None]
        out = keep @ sums / mass
        change = out - out[:, :, :1]
        if norms is not None:
            change /= norms[rows, None, None]
        projected = change if gram is None else change @ gram[:, None]
        total += (projected * change).sum((1, 3))
    return total
