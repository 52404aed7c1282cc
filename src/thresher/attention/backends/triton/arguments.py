"""The arguments that the Triton kernels of one call share."""

from torch import Tensor

from thresher.attention.call import Call
from thresher.attention.thresholds import Thresholds
from thresher.attention.workspace import Workspace

LENGTH_ARGUMENTS = [
    "table_stride",
    "max_tiles",
    "max_entries",
    "first_block",
    "max_blocks",
    "threshold_rows",
    "layer",
    "first_head",
]
"""Those that change with lengths or layers: Triton must not specialise on them."""


def strided(scales: Tensor | None) -> tuple[Tensor, int] | None:
    return None if scales is None else (scales, scales.stride(0))


def key_arguments(call: Call, space: Workspace) -> dict[str, object]:
    """What a kernel needs to turn queries and keys into logits."""
    q, k, table = call.q, call.kv.k, call.step.batch.page_table
    scale, cap = call.softmax.base2
    return {
        "q": q,
        "q_strides": q.stride()[:2],
        "k": k,
        "k_strides": k.stride()[:3],
        "k_scales": strided(call.kv.k_scale),
        "page_table": table,
        "table_stride": table.stride(0),
        "scale": scale,
        "cap": cap or None,
        "num_q_heads": call.num_q_heads,
        "max_tiles": space.sizes.capacity.max_tiles,
        "GROUP": call.group,
        # A contiguous cache is one page per request, whose size must not cause a compile.
        "PAGE_SIZE": k.shape[1] if table.shape[1] > 1 else 0,
        "HEAD_DIM": call.head_dim,
    }


def value_arguments(call: Call) -> dict[str, object]:
    """What a kernel needs to turn logits into the output."""
    return {
        "v": call.kv.v,
        "v_strides": call.kv.v.stride()[:3],
        "v_scales": strided(call.kv.v_scale),
        "sinks": call.softmax.sinks,
        "out": call.out,
        "out_strides": call.out.stride()[:2],
    }


def threshold_arguments(thresholds: Thresholds | None) -> dict[str, object]:
    """For `items.load_thresholds`."""
    return {
        "thresholds": thresholds.table if thresholds else None,
        "threshold_rows": thresholds.table.shape[0] if thresholds else 0,
        "PER_KEY": thresholds is not None and thresholds.per_key,
    }
