"""Drops the tiles whose best key is far lighter than the best of those always kept."""

import torch
from torch import Tensor

from thresher.attention.runs import Run
from thresher.attention.softmax import Softmax
from thresher.policy.rule import TILE_KEYS, Phase


def screen(q: Tensor, run: Run, softmax: Softmax) -> Tensor:
    """A tile's score is its largest exp(logit - seed) over the voters, where a voter's seed is its
    best logit in the tiles that are always kept."""
    voters, positions = run.queries(q, run.items[0].stride)
    logits = run.logits(voters, positions, softmax, run.copied_k)
    best, (seen, always) = logits.unflatten(-1, (-1, TILE_KEYS)).amax(-1), run.entries(TILE_KEYS)
    seeds = best.masked_fill(~always[:, None], -torch.inf).amax(-1, keepdim=True)
    scores = (best - seeds).amax(2).exp().masked_fill(always, torch.inf)
    return scores.masked_fill(~seen, -1.0).transpose(0, 1)


def select(scores: Tensor, thresholds: Tensor, run: Run) -> Tensor:
    """In decode, a KV head's query heads keep a tile if any of them does."""
    keep = ~(scores < thresholds)
    if run.phase is Phase.PREFILL:
        return keep
    votes = keep.unflatten(1, (len(run.k), -1))
    return votes.any(2, keepdim=True).expand_as(votes).flatten(1, 2)
