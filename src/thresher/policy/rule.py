"""The two skip rules and their sizes. Stored thresholds are valid for these sizes only."""

from enum import StrEnum

from thresher.integers import cdiv

BLOCK_ROWS = 128
"""Queries of a prefill chunk that share a tile list, counted from the chunk's start."""

TILE_KEYS = 64
"""Keys per entry of a tile list, counted from the request's first key."""

LOCAL_KEYS = 128
"""The `screened` rule keeps at least this many keys before a block, and the first tile."""

QUERY_STRIDES = 8, 16
"""The `screened` rule weighs tiles by every 8th or 16th query of a block..."""

TAIL_BLOCKS = 2
"""...but by all queries of a chunk's last blocks, since a question sits there."""

DEFAULT_STRIDE, BLOCK_PROBES = QUERY_STRIDES
PROBE_ROWS = BLOCK_ROWS // BLOCK_PROBES
"""A probe is the queries of a block that share a remainder modulo BLOCK_PROBES."""

LENGTH_STEP = 256
"""Thresholds are tabulated every so many visible keys."""


def max_tiles(max_kv_len: int) -> int:
    """The width of a table of tiles: even, so that it holds whole `blasst` tiles."""
    return cdiv(max_kv_len, 2 * TILE_KEYS) * 2


class Rule(StrEnum):
    SCREENED = "screened"
    BLASST = "blasst"

    @property
    def tile_span(self) -> int:
        """List entries per tile of this rule: `blasst` decides on 128 keys at a time."""
        return 2 if self is Rule.BLASST else 1


class DecodeScreen(StrEnum):
    """Which keys the `screened` rule weighs decode's tiles by."""

    EXACT = "exact"
    INT4 = "int4"


def key_copy_bytes(head_dim: int) -> int:
    """Of one key's 4-bit copy: its codes, and its range as two bfloat16."""
    return head_dim // 2 + 4


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
