"""The values that the CUDA kernels of one call share, by the names that their `Params` use."""

from thresher.attention.call import Call
from thresher.attention.thresholds import Thresholds
from thresher.attention.workspace import Workspace
from thresher.policy import rule, workspace

SIZES = {
    "BLOCK_ROWS": rule.BLOCK_ROWS,
    "TILE_KEYS": rule.TILE_KEYS,
    "LOCAL_KEYS": rule.LOCAL_KEYS,
    "BLOCK_PROBES": rule.BLOCK_PROBES,
    "PROBE_ROWS": rule.PROBE_ROWS,
    "PARTIAL_TAIL": workspace.PARTIAL_TAIL,
    "ITEM_WORDS": workspace.ITEM_WORDS,
    "TOTALS_WORDS": workspace.TOTALS_WORDS,
}
"""Defined for every source."""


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
        "page_size": call.kv.page_size,
        "sinks": call.softmax.sinks,
        "scale": scale,
        "cap": cap,
        "thresholds": thresholds.table if thresholds else None,
        "threshold_rows": thresholds.table.shape[0] if thresholds else 0,
        "num_q_heads": call.num_q_heads,
        "group": call.group,
        "max_tiles": sizes.capacity.max_tiles,
        "max_blocks": sizes.pass_blocks,
        "max_rows": sizes.routing.max_decode_rows,
        **own,
    }
