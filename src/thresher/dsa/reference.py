"""The indexer and sparse MLA in plain PyTorch, over paged caches and ragged batches."""

import torch
from torch import Tensor

from thresher.dsa import caches
from thresher.dsa.caches import LATENT_DIM, ROPE_DIM
from thresher.dsa.selection import best, leading
from thresher.paging.tokens import Tokens, slots_of

SCRATCH_BYTES = 256 << 20


def rotate(vectors: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turns the first 64 of the indexer's dimensions; `cos` and `sin` are `[..., 32]`.

    DeepSeek-V3.2 pairs dimension i with i + 32. GLM-5 is `interleaved`: it pairs neighbours.
    """
    axis = -1 if interleaved else -2
    x, y = vectors[..., :ROPE_DIM].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(-2)
    return torch.cat([turned, vectors[..., ROPE_DIM:]], -1)


def index_logits(q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor) -> Tensor:
    """`[tokens, keys]` float32, from `caches.quantise_queries` and `caches.read_index_keys`."""
    return (weights[:, None] @ (q.float() @ keys.float().T).relu_())[:, 0] * key_scales


def select(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    tokens: Tokens,
    k: int,
    *,
    scratch_bytes: int = SCRATCH_BYTES,
) -> tuple[Tensor, Tensor]:
    """From queries to each token's best `k` positions: (scores, indices), as `best` gives them.

    A request's keys are read once for all its tokens. Queries and keys go a piece at a time, so
    scratch memory does not grow with either.
    """
    scores = weights.new_full((len(q), k), -torch.inf)
    indices = scores.new_full((len(q), k), -1, dtype=torch.int32)
    # Half the budget is for a piece of keys, unpacked, and half for the queries that meet it.
    keys_at_once = max(1, min(8192, scratch_bytes // 2 // (8 * caches.INDEX_BYTES)))
    row_bytes = 4 * q.shape[1] * (keys_at_once + q.shape[2]) + 64 * (keys_at_once + k)
    rows_at_once = max(1, scratch_bytes // 2 // row_bytes)
    for request in tokens.requests[tokens.visible > 0].unique().tolist():
        (own,) = torch.where((tokens.requests == request) & (tokens.visible > 0))
        length = min(int(tokens.visible[own].max()), page_table.shape[1] * cache.shape[1])
        for start in range(0, length, keys_at_once):
            end = min(start + keys_at_once, length)
            positions = torch.arange(start, end, device=q.device)
            slots = slots_of(positions[None], page_table[request, None], cache.shape[1])[0]
            keys = caches.read_index_keys(cache, slots)
            for rows in own[tokens.visible[own] > start].split(rows_at_once):
                scores[rows], indices[rows] = best(
                    torch.cat([scores[rows], index_logits(q[rows], weights[rows], *keys)], 1),
                    torch.cat([indices[rows], leading(tokens.visible[rows], start, end)], 1),
                    k,
                )
    return scores, indices


def sparse_mla(
    q: Tensor, cache: Tensor, slots: Tensor, softmax_scale: float, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention of `[tokens, heads, 576]` over the cache rows in `[tokens, k]` slots.

    Slot -1 is a hole, and so is every entry from a row's `lengths` on. Returns the output,
    `[tokens, heads, 512]`, and the natural log-sum-exp, `[tokens, heads]` float32. A row with no
    key gives 0 and -inf.
    """
    if lengths is not None:
        slots = torch.where(leading(lengths, 0, slots.shape[1]) >= 0, slots, -1)
    rows_at_once = max(
        1, SCRATCH_BYTES // (16 * (q.shape[1] + q.shape[2]) * max(slots.shape[1], 1))
    )
    outs, lses = [], []
    for queries, own in zip(q.split(rows_at_once), slots.split(rows_at_once), strict=True):
        latents = caches.read_latents(cache, own.long())
        logits = (queries.float() @ latents.mT * softmax_scale).masked_fill_(
            own[:, None] < 0, -torch.inf
        )
        lses.append(lse := logits.logsumexp(-1))
        outs.append((shares(logits, lse[..., None]) @ latents[..., :LATENT_DIM]).to(q.dtype))
    return torch.cat(outs), torch.cat(lses)


def shares(logits: Tensor, lse: Tensor) -> Tensor:
    """Softmax weights, which are all 0 where there was nothing to weigh."""
    return (logits - lse.masked_fill(lse.isneginf(), 0)).exp()
