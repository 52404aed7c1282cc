"""Exact top-k under one total order: higher score first, then lower index; never NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad

NONE = torch.iinfo(torch.int64).min
CHUNK_ELEMENTS = 1 << 21
"""Scores ranked at once. Ranking takes about 32 bytes for each."""


def best(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Per row, the first `k` candidates: their scores, padded with -inf, and indices, with -1.

    `scores` is float32 and `indices` an integer tensor of its shape, where -1 marks no candidate.
    """
    bits = (scores + 0.0).view(torch.int32).long()  # the sum turns -0.0 into 0.0
    ranks = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32) - indices
    ranks = ranks.masked_fill_(scores.isnan() | (indices < 0), NONE)
    ranks, places = ranks.topk(min(k, ranks.shape[1]))
    missing, padding = ranks == NONE, (0, k - ranks.shape[1])
    return (
        pad(scores.gather(1, places).masked_fill_(missing, -torch.inf), padding, value=-torch.inf),
        pad(indices.gather(1, places).masked_fill_(missing, -1).int(), padding, value=-1),
    )


def leading(lengths: Tensor, start: int, end: int) -> Tensor:
    """`[rows, end - start]`: the indices from `start` on, with -1 from each row's length on."""
    indices = torch.arange(start, end, dtype=torch.int32, device=lengths.device)
    return torch.where(indices < lengths[:, None], indices, -1)


def fill_best(
    scores: Tensor,
    indices: Tensor,
    *,
    lengths: Tensor | None = None,
    labels: Tensor | None = None,
    best_scores: Tensor | None = None,
    counter: Tensor | None = None,
) -> None:
    """Fills `indices` and `best_scores` with `best` of each row.

    The candidates are a row's first `lengths` columns, or else those that `labels` names.
    `counter` is raised by the rows of a length above 0.
    """
    width = scores.shape[1]
    step = max(1, CHUNK_ELEMENTS // max(width, 1))
    for first in range(0, len(indices), step):
        rows = slice(first, first + step)
        if lengths is not None:
            candidates = leading(lengths[rows], 0, width)
        elif labels is not None:
            candidates = labels[rows]
        values, indices[rows] = best(scores[rows], candidates, indices.shape[1])
        if best_scores is not None:
            best_scores[rows] = values
    if counter is not None and lengths is not None:
        counter += (lengths > 0).sum()
