"""The values that the CUDA kernels of one call share, by the names that their `Params` use."""

from thresher.attention.call import Call
from thresher.attention.thresholds import Thresholds
from thresher.attention.workspace import Workspace
from thresher.paging.cache import PagedKV
from thresher.policy import rule, workspace

SIZES = {
    "BLOCK_ROWS": rule.BLOCK_ROWS,
    "TILE_KEYS": rule.TILE_KEYS,
    "LOCAL_KEYS": rule.LOCAL_KEYS,
    "BLOCK_PROBES": rule.BLOCK_PROBES,
    "PROBE_ROWS": rule.PROBE_ROWS,
    **dict(zip(("FIRST_FACTOR", "SECOND_FACTOR", "THIRD_FACTOR"), rule.HASH_FACTORS, strict=True)),
    "GOLDEN_STEP": rule.GOLDEN_STEP,
    "DRAW_BITS": rule.DRAW_BITS,
    "BIAS_BITS": rule.BIAS_BITS,
    "BIAS_STEPS": rule.BIAS_STEPS,
    "QUERY_LEVELS": rule.QUERY_LEVELS,
    "PARTIAL_TAIL": workspace.PARTIAL_TAIL,
    "ITEM_WORDS": workspace.ITEM_WORDS,
    "TOTALS_WORDS": workspace.TOTALS_WORDS,
}
"""Defined for every source."""


def cache_params(kv: PagedKV) -> dict[str, object]:
    k, v = kv.k.stride(), kv.v.stride()
    return {
        "k": kv.k,
        "k_page_stride": k[0],
        "k_row_stride": k[1],
        "k_head_stride": k[2],
        "v": kv.v,
        "v_page_stride": v[0],
        "v_row_stride": v[1],
        "v_head_stride": v[2],
        "k_scale": kv.k_scale,
        "k_scale_stride": 0 if kv.k_scale is None else kv.k_scale.stride(0),
        "v_scale": kv.v_scale,
        "v_scale_stride": 0 if kv.v_scale is None else kv.v_scale.stride(0),
        "key_copy": kv.key_copy,
        "copy_stride": 0 if kv.key_copy is None else kv.key_copy.stride(0),
        "page_size": kv.page_size,
    }


def params(
    call: Call, space: Workspace, thresholds: Thresholds | None = None, **own: object
) -> dict[str, object]:
    """The workspace's buffers, the call's tensors and sizes, and a kernel's `own` values."""
    q, out, table, sizes = call.q, call.out, call.step.batch.page_table, space.sizes
    scale, cap = call.softmax.base2
    return {
        **vars(space),
        "q": q,
        "q_token_stride": q.stride(0),
        "q_head_stride": q.stride(1),
        "out": out,
        "out_token_stride": out.stride(0),
        "out_head_stride": out.stride(1),
        "page_table": table,
        "table_stride": table.stride(0),
        **cache_params(call.kv),
        "sinks": call.softmax.sinks,
        "scale": scale,
        "cap": cap,
        "thresholds": thresholds.table if thresholds else None,
        "threshold_rows": thresholds.table.shape[0] if thresholds else 0,
        "num_q_heads": call.num_q_heads,
        "group": call.group,
        "max_tiles": sizes.capacity.max_tiles,
        "max_entries": sizes.prefill_entries,
        "max_blocks": sizes.pass_blocks,
        "max_rows": sizes.routing.max_decode_rows,
        "layer": call.skipping.layer,
        "first_head": call.skipping.first_head,
        **own,
    }
