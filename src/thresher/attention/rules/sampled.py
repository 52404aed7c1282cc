"""Keeps the heavy keys, and samples the light ones in proportion to their share of the softmax.

Shares are relative to the mass of the keys that are always kept, which is known before the others
are seen. An error in a score makes the result noisier, and does not bias it.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from thresher.attention.rules.draws import draws, factors
from thresher.attention.runs import Run
from thresher.attention.softmax import Softmax
from thresher.paging import key_copy
from thresher.policy.rule import BLOCK_ROWS, QUERY_LEVELS, SAMPLED, Phase


def voters_of(q: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Clusters each head's queries, `[heads, rows, head_dim]`. Returns the clusters' means,
    `[heads, count, head_dim]` rounded to `dtype`, and their shares of the rows, `[heads, count]`.

    The first centre is the mean, and each next one the query farthest from all earlier centres. So
    a query that looks for something that its neighbours do not has a voter of its own.
    """
    gram = q @ q.mT
    squares = gram.diagonal(0, 1, 2)
    nearest = (q - q.mean(1, keepdim=True).to(dtype)).square().sum(2)
    labels = torch.zeros_like(nearest, dtype=torch.long)
    for label in range(1, count):
        centre = nearest.argmax(1, keepdim=True)
        dots = gram.take_along_dim(centre[..., None], 1)[:, 0]
        distances = squares - 2 * dots + squares.take_along_dim(centre, 1)
        labels, nearest = labels.masked_fill(distances < nearest, label), nearest.minimum(distances)
    members = one_hot(labels, count).float().mT
    sizes = members.sum(2)
    return (members @ q / sizes.clamp(min=1)[..., None]).to(dtype).float(), sizes / q.shape[1]


def _rounded(q: Tensor, bits: int) -> Tensor:
    """Queries meet the key copy as 8-bit integers."""
    own = key_copy.to_codes_basis(q, bits)
    largest = own.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float16).tiny)
    own = (own * (largest.new_tensor(QUERY_LEVELS) / largest)).round() * (largest / QUERY_LEVELS)
    return key_copy.from_codes_basis(own, bits, q.shape[-1])


def _log_shares(logits: Tensor, always: Tensor, softmax: Softmax) -> Tensor:
    """Of `[heads, items, rows, keys]`; `always` is `[items, keys]`."""
    (keys,) = torch.where(always.any(0))
    seeds = logits[..., keys].masked_fill_(~always[:, None, keys], -torch.inf)
    seeds = seeds.logsumexp(-1, keepdim=True)
    if softmax.sinks is not None:
        seeds = seeds.logaddexp(softmax.sinks[:, None, None, None])
    return logits.sub_(seeds)


def _prefill_scores(q: Tensor, run: Run, softmax: Softmax, always: Tensor) -> Tensor:
    """A power of each key's share, as a mean over the queries for which the voters stand."""
    (block,), queries = run.items, run.queries(q)[0][:, 0]
    voters, sizes = voters_of(queries, BLOCK_ROWS // block.stride, q.dtype)
    last = torch.full((1, voters.shape[1]), block.end - 1, device=q.device)
    logits = run.logits(voters[:, None], last, softmax)
    shares = _log_shares(logits, always, softmax).mul_(run.power).exp_()
    sizes = sizes[:, None, :, None]
    return shares.mul_(sizes).masked_fill_(sizes == 0, 0.0).sum(2).bfloat16().float()


def _decode_scores(q: Tensor, run: Run, softmax: Softmax, always: Tensor) -> Tensor:
    """Each key's share, as a root mean square over the rows of a team."""
    queries, positions = run.queries(q)
    queries = queries if run.copied_k is None else _rounded(queries, run.copy_bits)
    logits = run.logits(queries, positions, softmax, run.copied_k)
    squares = _log_shares(logits, always, softmax).exp_().square_()
    return squares.unflatten(0, (-1, run.team_heads)).mean((1, 3)).sqrt_()


def screen(q: Tensor, run: Run, softmax: Softmax) -> Tensor:
    """A prompt's last blocks keep all keys, since a question sits there."""
    seen, always = run.entries(1)
    if run.phase is Phase.DECODE:
        scores = _decode_scores(q, run, softmax, always)
    elif not run.items[0].is_last:
        scores = _prefill_scores(q, run, softmax, always)
    else:
        scores = seen.new_full((q.shape[1], *seen.shape), torch.inf, dtype=torch.float32)
    scores = scores.masked_fill_(always, torch.inf).masked_fill_(~seen, -1.0)
    return scores.repeat_interleave(run.team_heads, 0).transpose(0, 1)


def select(scores: Tensor, thresholds: Tensor, run: Run) -> Tensor:
    """A team's query heads share one list, under the least of their thresholds."""
    team = run.team_heads
    heads = run.first_head + torch.arange(0, scores.shape[1], team, device=scores.device)
    positions = heads.new_tensor([item.position for item in run.items])
    own = draws(run.layer, heads, positions, scores.shape[2])
    own = own.clamp(min=SAMPLED.min_probability(run.phase))
    thresholds = thresholds.unflatten(1, (-1, team)).amin(2)
    return factors(scores[:, ::team], thresholds, own).repeat_interleave(team, 1)
