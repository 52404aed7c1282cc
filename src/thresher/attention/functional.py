"""`SparseAttention` as one function, for a single layer's call."""

from torch import Tensor

from thresher.attention.api import SparseAttention
from thresher.attention.call import spec_for
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Threshold, given_thresholds
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.routing import NEVER, Routing
from thresher.policy.rule import find_rule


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
    """Causal attention over a paged cache that skips negligible tiles.

    On a GPU it never syncs with the host, and can be captured in a CUDA graph.

    Args:
        q: `[tokens, num_q_heads, head_dim]`, the new tokens of all requests in a row.
        k_pages, v_pages: `[pages, page_size, num_kv_heads, head_dim]`, any strides but the last.
        page_table: `[requests, max_pages]` int32.
        cu_seqlens_q: `[requests + 1]` int32, where each request starts in `q`.
        kv_lens: `[requests]` int32, new tokens included. 0 marks a padding request.
        softmax_scale: `head_dim ** -0.5` by default.
        threshold: a tile is skipped if its best probability, relative to the row's largest,
            is under this. In [0, 1): a number, `[num_q_heads]`, or None to skip nothing.
        rule: "screened"; "blasst" for ModelOpt's decisions; or "sampled", under which keys whose
            share of the softmax is under the threshold are sampled, not dropped.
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
    batch.check(q.device)
    batch.check_against(q, kv)
    attention = SparseAttention.from_spec(
        spec_for(q, kv, batch, find_rule(rule), out),
        Routing(min_prefill_rows=NEVER if max_q_len == 1 else 0),
        given_thresholds(threshold, decode_threshold, range(q.shape[1]), q.device),
    )
    attention.plan(page_table, cu_seqlens_q, kv_lens, max_q_len=max_q_len)
    return attention.run(0, q, k_pages, v_pages, out=out, stats=stats, softmax_scale=softmax_scale)
