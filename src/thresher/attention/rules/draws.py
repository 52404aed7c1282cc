"""Keeping an entry with a probability, by a number that depends only on where the entry is.

An entry whose score is the share p < 1 of its threshold is kept with probability p, and then counts
1 / p times. Both sums of the softmax are then right on average.
"""

import torch
from torch import Tensor

from thresher.policy.rule import DRAW_BITS, GOLDEN_STEP, HASH_FACTORS

_WORD = (1 << 32) - 1


def draws(layer: int, heads: Tensor, positions: Tensor, entries: int) -> Tensor:
    """In (0, 1), `[positions, heads, entries]`, for the work items that start at `positions`.

    `heads` are the model's own indices. A hash gives the first draw of a list, and steps of the
    golden ratio spread the others evenly along its keys.
    """
    first, second, third = HASH_FACTORS
    mixed = (positions[:, None] * first + heads * second + layer * third) & _WORD
    for factor in first, second:
        mixed = (mixed ^ mixed >> 15) * factor & _WORD
    steps = torch.arange(entries, device=heads.device) * GOLDEN_STEP
    bits = ((mixed ^ mixed >> 15)[..., None] + steps & _WORD) >> 32 - DRAW_BITS
    return (bits + 0.5) * 2.0**-DRAW_BITS


def factors(scores: Tensor, thresholds: Tensor, draws: Tensor | float) -> Tensor:
    """How many times each entry counts: 0 if it is not listed. A draw of 1 drops all light ones."""
    times = (thresholds / scores).nan_to_num(1.0).clamp(min=1)
    return torch.where(scores >= thresholds * draws, times, 0.0)
