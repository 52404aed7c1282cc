"""A plan's tables as Triton reads them, by the fields of `attention/plan.cuh`."""

from importlib.resources import files

import triton
import triton.language as tl

from thresher.attention.backends.triton.tiles import BLOCK_PROBES
from thresher.gpu.structs import Struct
from thresher.policy import workspace

_HEADER = files("thresher.attention").joinpath("plan.cuh").read_text(encoding="utf-8")


def _words(struct: str, *fields: str) -> list[tl.constexpr]:
    offsets = Struct(_HEADER, struct).offsets
    return [tl.constexpr(offsets[field] // 4) for field in fields]


ITEM_WORDS = tl.constexpr(workspace.ITEM_WORDS)
REQUEST, TOKEN, NUM_ROWS, POSITION = _words("WorkItem", "request", "token", "rows", "position")
KV_LEN, FIRST_TILE, END_TILE = _words("WorkItem", "kv_len", "first_tile", "end_tile")
THRESHOLD_ROW, FIRST_SIBLING, SIBLINGS = _words(
    "WorkItem", "threshold_row", "first_sibling", "siblings"
)
(IS_LAST,) = _words("WorkItem", "is_last")
TOTAL_BLOCKS, TOTAL_PROBES, TOTAL_SPLITS, PREFILL_TILES = _words(
    "Totals", "blocks", "probes", "splits", "prefill_tiles"
)
CUT_LISTS, CUT_PARTS, BEFORE_EVEN, BEFORE_ODD = _words(
    "Cuts", "lists", "parts", "before_even", "before_odd"
)


@triton.jit
def load_queries_of(items: tl.tensor, number: tl.tensor) -> tl.tuple:
    """A work item's (request, first token, rows, first position)."""
    item = items + number * ITEM_WORDS
    request, token = tl.load(item + REQUEST), tl.load(item + TOKEN)
    return request, token, tl.load(item + NUM_ROWS), tl.load(item + POSITION)


@triton.jit
def load_thresholds(
    thresholds: tl.tensor,
    threshold_rows: tl.tensor,
    num_q_heads: tl.tensor,
    heads: tl.tensor,
    item: tl.tensor,
    PER_KEY: tl.constexpr,
) -> tl.tensor:
    """See `Thresholds.at`. `item` points at a work item."""
    row, kv_len = (
        tl.minimum(tl.load(item + THRESHOLD_ROW), threshold_rows - 1),
        tl.load(item + KV_LEN),
    )
    entries = tl.where(row < 0, 0.0, tl.load(thresholds + tl.maximum(row, 0) * num_q_heads + heads))
    return tl.where(entries < kv_len, entries / kv_len, 0.0) if PER_KEY else entries


@triton.jit
def load_probes(
    probes: tl.tensor,
    totals: tl.tensor,
    probe: tl.tensor,
    first_block: tl.tensor,
    max_blocks: tl.tensor,
) -> tl.tuple:
    """Their entries, their blocks' places in this pass, and whether they have any."""
    code = tl.load(probes + probe, probe < tl.load(totals + TOTAL_PROBES), -1)
    index = code // BLOCK_PROBES - first_block
    return code, index, (code >= 0) & (index >= 0) & (index < max_blocks)
