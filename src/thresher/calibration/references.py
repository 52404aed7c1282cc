"""Keeps a dense pass's predictions in bounded memory, and compares a sparse pass's with them."""

from typing import NamedTuple

import torch
from torch import Tensor

FIGURES = "kl", "nll", "dense_nll", "agree", "hit", "dense_hit"


class Reference(NamedTuple):
    """For some positions, the likeliest tokens one by one and all others as one outcome."""

    tokens: Tensor  # [positions, kept] int32
    log_probs: Tensor  # [positions, kept + 1] float32
    best: Tensor  # [positions]
    nll: Tensor  # [positions], of the text's next token


def _outcomes(log_probs: Tensor, tokens: Tensor) -> Tensor:
    others = log_probs.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([log_probs.gather(1, tokens), others], 1)


def _nll(log_probs: Tensor, targets: Tensor) -> Tensor:
    return -log_probs.gather(1, targets[:, None])[:, 0]


def keep(logits: Tensor, targets: Tensor, kept: int) -> Reference:
    """On the host. `logits` are `[positions, vocabulary]`, and `targets` on their device."""
    p = logits.float().log_softmax(-1)
    tokens = p.topk(min(kept, p.shape[1]), sorted=False).indices
    parts = tokens.int(), _outcomes(p, tokens), p.argmax(-1), _nll(p, targets)
    return Reference(*(part.cpu() for part in parts))


def compare(dense: Reference, logits: Tensor, targets: Tensor) -> Tensor:
    """`[FIGURES, positions]`, on the device of `logits`."""
    tokens, p, p_best, p_nll = (part.to(logits.device) for part in dense)
    q = logits.float().log_softmax(-1)
    terms = p.exp() * (p - _outcomes(q, tokens.long()))
    kl, q_best = torch.where(p.isneginf(), 0, terms).sum(-1).clamp(min=0), q.argmax(-1)
    hits = p_best == q_best, q_best == targets, p_best == targets
    return torch.stack([kl, _nll(q, targets), p_nll, *(hit.float() for hit in hits)])
