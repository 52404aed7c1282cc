"""ModelOpt's rule: drops 128 keys whose best is far lighter than the best of all earlier ones."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention.runs import Run
from thresher.attention.softmax import Softmax
from thresher.policy.rule import BLASST, TILE_KEYS


def screen(q: Tensor, run: Run, softmax: Softmax) -> Tensor:
    """A tile's score is its largest exp(logit - the row's best in earlier tiles), over all rows."""
    best = run.logits(*run.queries(q), softmax).unflatten(-1, (-1, TILE_KEYS)).amax(-1)
    entries = torch.arange(best.shape[-1], device=q.device)
    best = pad(best, (0, -len(entries) % BLASST.span), value=-torch.inf)
    best = best.unflatten(-1, (-1, BLASST.span)).amax(-1)
    earlier = pad(best.cummax(-1).values[..., :-1], (1, 0), value=-torch.inf)
    scores = (best - earlier).amax(2).exp()[..., entries // BLASST.span]
    return scores.masked_fill(~run.entries(TILE_KEYS)[0], -1.0).transpose(0, 1)


def select(scores: Tensor, thresholds: Tensor, run: Run) -> Tensor:
    return ~(scores < thresholds)
