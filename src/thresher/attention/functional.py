"""Skip-softmax attention over a paged cache: the public call, and the choice of CPU or GPU."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from thresher.attention.backends.cpu import reference
from thresher.attention.options import NEVER, Routing, Scoring, Skipping, Thresholds
from thresher.attention.stats import TileStats
from thresher.errors import ThresherError
from thresher.paging import key_copy as sketch
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import Phase, Rule, max_tiles

GPU_HEAD_DIMS = (64, 128, 256)
GPU_DTYPES = (torch.bfloat16, torch.float16)
ZEROED_BYTES = 16 << 20

Threshold = float | Tensor | None


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why no kernel takes such queries, or None if one does."""
    if device.type != "cuda":
        return None if dtype in (*GPU_DTYPES, torch.float32) else f"{dtype} is not supported"
    if dtype not in GPU_DTYPES:
        return f"the GPU kernels take bfloat16 and float16, not {dtype}"
    if head_dim not in GPU_HEAD_DIMS:
        return f"the GPU kernels take head sizes 64, 128 and 256, not {head_dim}"
    return None


def attend(
    q: Tensor,
    kv: PagedKV,
    batch: RaggedBatch,
    out: Tensor,
    *,
    skipping: Skipping,
    scoring: Scoring,
    routing: Routing,
    stats: TileStats | None = None,
) -> None:
    """`reference.attend` on any device."""
    if not q.is_cuda:
        reference.attend(
            q, kv, batch, out, skipping=skipping, scoring=scoring, routing=routing, stats=stats
        )
        return
    from thresher.attention import device

    with torch.cuda.device(q.device):
        device.attend(device.planned(q, kv, batch, scoring, routing), out, skipping, stats)


def screen(
    q: Tensor, kv: PagedKV, batch: RaggedBatch, *, rule: Rule, scoring: Scoring, routing: Routing
) -> dict[Phase, Tensor]:
    """`reference.screen` on any device."""
    if not q.is_cuda:
        width = max_tiles(batch.page_table.shape[1] * kv.page_size)
        return reference.screen(
            q, kv, batch, rule=rule, scoring=scoring, routing=routing, max_tiles=width
        )
    from thresher.attention import device

    with torch.cuda.device(q.device):
        return device.screen(device.planned(q, kv, batch, scoring, routing), rule)


def sketched(kv: PagedKV) -> PagedKV:
    """With a sketch made afresh of all its pages, for a cache that keeps none."""
    target, keys = sketch.empty(kv.k), kv.k.flatten(0, 1)
    kv, slots = replace(kv, sketch=target), torch.arange(len(keys), device=keys.device)
    if not keys.is_cuda:
        sketch.write(target, kv.page_size, slots, keys)
        return kv
    from thresher.attention.key_copy.launch import Writer

    with torch.cuda.device(keys.device):
        Writer(kv)(slots, keys)
    return kv


def _thresholds(name: str, threshold: Threshold, q: Tensor) -> Thresholds | None:
    if threshold is None:
        return None
    if isinstance(threshold, int | float) and 0 <= threshold < 1:
        table = q.new_full((1, q.shape[1]), threshold, dtype=torch.float32)
        return Thresholds(table) if threshold else None
    values = torch.as_tensor(threshold, dtype=torch.float32)
    if values.shape not in ((), (q.shape[1],)):
        raise ThresherError(
            f"{name} must be a number or have shape [{q.shape[1]}]; got {list(values.shape)}"
        )
    # Values on a GPU go unchecked, since reading them would stall the stream.
    if not values.is_cuda and not all(0 <= value < 1 for value in values.reshape(-1).tolist()):
        raise ThresherError(f"{name} must lie in [0, 1); got {threshold}")
    return Thresholds(values.to(q.device, non_blocking=True).expand(1, q.shape[1]).contiguous())


def _new_out(q: Tensor, batch: RaggedBatch) -> Tensor:
    """Zero in the rows of no request. A small one is cheaper to zero whole."""
    if not q.is_cuda or q.nbytes < ZEROED_BYTES:
        return q.new_zeros(q.shape)
    from thresher.attention.backends.triton.padding import clear_padding

    with torch.cuda.device(q.device):
        clear_padding(out := q.new_empty(q.shape), batch)
    return out


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    softmax_scale: float | None = None,
    threshold: Threshold = 1e-3,
    rule: str = "screened",
    stats: TileStats | None = None,
    *,
    decode_threshold: Threshold = None,
    out: Tensor | None = None,
    max_q_len: int | None = None,
) -> Tensor:
    """Causal attention over a paged cache that skips tiles of negligible weight.

    On a GPU it never syncs with the host, and can be captured in a CUDA graph.

    Args:
        q: `[tokens, num_q_heads, head_dim]`, the new tokens of all requests in a row.
        k_pages, v_pages: `[pages, page_size, num_kv_heads, head_dim]`, any strides but the last.
        page_table: `[requests, max_pages]` int32.
        cu_seqlens_q: `[requests + 1]` int32, where each request starts in `q`.
        kv_lens: `[requests]` int32, new tokens included. 0 marks a padding request.
        softmax_scale: `head_dim ** -0.5` by default.
        threshold: a tile is skipped if its best softmax weight, relative to the row's maximum,
            is under this. In [0, 1): a number, `[num_q_heads]`, or None to skip nothing.
        rule: "screened", or "blasst" for ModelOpt's decisions.
        stats: receives the counts of tiles seen and skipped.
        decode_threshold: replaces `threshold` for requests with one new token; 0 skips nothing.
        out: where to write. Its rows that belong to no request are left as they are.
        max_q_len: a bound on any request's new tokens. 1 saves the host all launches for prefill;
            a request with more then counts as no request.

    Returns:
        `[tokens, num_q_heads, head_dim]`. Without `out`, rows of no request are zero.
    """
    kv, batch = PagedKV(k_pages, v_pages), RaggedBatch(page_table, cu_seqlens_q, kv_lens)
    kv.check(q)
    batch.check(q, kv)
    if reason := obstacle(q.device, q.dtype, q.shape[2]):
        raise ThresherError(reason)
    if rule not in list(Rule):
        raise ThresherError(f"rule must be 'screened' or 'blasst'; got {rule!r}")
    scale = q.shape[2] ** -0.5 if softmax_scale is None else float(softmax_scale)
    if not 0 < scale < math.inf:
        raise ThresherError(f"softmax_scale must be a positive number; got {softmax_scale}")
    if max_q_len is not None and max_q_len < 1:
        raise ThresherError(f"max_q_len must be at least 1; got {max_q_len}")
    prefill = decode = _thresholds("threshold", threshold, q)
    if decode_threshold is not None:
        decode = _thresholds("decode_threshold", decode_threshold, q)
    has_work = q.numel() and page_table.numel() and k_pages.numel()
    batch = RaggedBatch(*(t.contiguous() for t in (page_table, cu_seqlens_q, kv_lens)))
    if out is None:
        out = _new_out(q, batch) if has_work and max_q_len != 1 else q.new_zeros(q.shape)
    elif (out.shape, out.dtype, out.device, out.stride(-1)) != (q.shape, q.dtype, q.device, 1):
        raise ThresherError("out must have q's shape, dtype and device, and stride 1 at the end")
    if has_work:
        skipping = Skipping(Rule(rule), prefill, decode)
        with torch.no_grad():
            attend(
                q,
                kv,
                batch,
                out,
                skipping=skipping,
                scoring=Scoring(scale),
                routing=Routing(min_prefill_rows=NEVER if max_q_len == 1 else 0),
                stats=stats,
            )
    return out
