"""Attention written the plainest way, sharing no code with the product."""

import torch


def request_tensors(problem, request):
    pages = problem.batch.page_table[request.number, : -(-request.kv_len // problem.kv.page_size)]
    q = problem.q[request.token : request.token + request.q_len].transpose(0, 1)
    k, v = (
        cache[pages.long()].flatten(0, 1)[: request.kv_len].transpose(0, 1)
        for cache in (problem.kv.k, problem.kv.v)
    )
    if (kv := problem.kv).k_scale is not None:
        k, v = k.double() * kv.k_scale[:, None, None], v.double() * kv.v_scale[:, None, None]
    return q, *(x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))


def causal(q_len, kv_len, device):
    return torch.ones(q_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - q_len)


def dense(problem, dtype=torch.float64, scale=None, softcap=0.0, sinks=None):
    """Every step is rounded to `dtype`, as PyTorch's own attention would be."""
    out = torch.zeros_like(problem.q, dtype=dtype)
    for request in problem.batch.requests():
        q, k, v = (x.to(dtype) for x in request_tensors(problem, request))
        logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        logits = logits.masked_fill(~causal(request.q_len, request.kv_len, q.device), -torch.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks.to(dtype)[:, None, None].expand(*q.shape[:2], 1)], -1)
        rows = logits.softmax(-1)[..., : request.kv_len] @ v
        out[request.token : request.token + request.q_len] = rows.transpose(0, 1)
    return out


def blasst_counts(problem, threshold):
    """(visited, skipped) tiles by the loop of the BLASST paper, with 128 x 128 tiles."""
    visited = skipped = 0
    for request in problem.batch.requests():
        q, k, _ = (x.double() for x in request_tensors(problem, request))
        logits = q @ k.mT * q.shape[-1] ** -0.5
        logits = logits.masked_fill(~causal(request.q_len, request.kv_len, q.device), -torch.inf)
        for head in logits:
            for rows in head.split(128):
                top = torch.full((len(rows),), -torch.inf, device=q.device)
                for tile in rows.split(128, 1):
                    if tile.isfinite().any():
                        visited += 1
                        skipped += bool(((tile.amax(1) - top).exp() < threshold).all())
                        top = torch.maximum(top, tile.amax(1))
    return visited, skipped


def row_error(out, exact):
    """The largest relative error of any (token, head), so that one bad row cannot hide."""
    difference = (out.double() - exact.double()).norm(dim=-1)
    return float((difference / exact.double().norm(dim=-1).clamp(min=1e-9)).max())
