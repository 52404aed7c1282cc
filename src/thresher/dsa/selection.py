"""Exact top-k under one total order: higher score first, then lower index; never NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.errors import ThresherError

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


def topk(logits: Tensor, lengths: Tensor, k: int) -> Tensor:
    """The indices of the `k` largest logits among each row's first `lengths`, best first.

    Exact for any input: the lower index wins a tie, and NaN is never chosen.

    Args:
        logits: `[rows, n]` float32.
        lengths: `[rows]` int32. A length outside 0 to n counts as the nearer of the two.

    Returns:
        `[rows, k]` int32, padded with -1.
    """
    if logits.ndim != 2 or logits.dtype != torch.float32:
        raise ThresherError(f"logits must be 2-D float32; got {logits.ndim}-D {logits.dtype}")
    if (lengths.shape, lengths.dtype, lengths.device) != (
        logits.shape[:1],
        torch.int32,
        logits.device,
    ):
        raise ThresherError(
            f"lengths must be int32 [{len(logits)}] on {logits.device}; got {lengths.dtype} "
            f"{list(lengths.shape)} on {lengths.device}"
        )
    if k < 0:
        raise ThresherError(f"k must not be negative; got {k}")
    width = logits.shape[1]
    rows = max(1, CHUNK_ELEMENTS // max(width, 1))
    chunks = zip(logits.detach().split(rows), lengths.split(rows), strict=True)
    return torch.cat([best(scores, leading(ends, 0, width), k)[1] for scores, ends in chunks])
