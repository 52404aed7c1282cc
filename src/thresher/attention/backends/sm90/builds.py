"""The variants of Hopper's kernels, and their sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from thresher.attention.backends.params import SIZES
from thresher.gpu.runtime import Build
from thresher.integers import cdiv
from thresher.policy.rule import BLOCK_PROBES, BLOCK_ROWS, TILE_KEYS, key_copy_bytes
from thresher.policy.workspace import HOPPER_DECODE_CTAS, PARTIAL_TAIL, SAMPLED_DECODE_CTAS

CONTROL_BYTES = 1024
"""Shared memory for barriers and the like, after a kernel's buffers."""

# By head size, as measured fastest within a multiprocessor's 227 KiB of shared memory.
ATTEND = {
    64: {"STEP_KEYS": 128, "Q_STAGES": 2, "K_STAGES": 4, "V_STAGES": 4},
    128: {"STEP_KEYS": 128, "Q_STAGES": 2, "K_STAGES": 3, "V_STAGES": 2},
    256: {"STEP_KEYS": 64, "Q_STAGES": 1, "K_STAGES": 2, "V_STAGES": 2},
}
WIDEN = {64: {}, 128: {"Q_STAGES": 1, "V_STAGES": 3}, 256: {}}
"""With FP8, where a third buffer lets the loaders widen one step while the next arrives."""
GATHER = {"LOADER_REGISTERS": 56, "CONTROL_BYTES": 3 * CONTROL_BYTES}
SCREEN = {
    64: {"WARPS": 16, "K_STAGES": 6},
    128: {"WARPS": 16, "K_STAGES": 4},
    256: {"WARPS": 8, "K_STAGES": 3},
}
SEGMENT_TILES = {64: 32, 128: 64, 256: 64}
"""Of the `screened` rule's screen. The `sampled` rule's sizes its segments as it runs."""
SAMPLED_DECODE = {
    (64, 1): {"WARPS": 5, "COPY_STAGES": 3},
    (64, 2): {"WARPS": 5, "COPY_STAGES": 3},
    (128, 1): {"WARPS": 6, "COPY_STAGES": 2},
    (128, 2): {"WARPS": 8, "COPY_STAGES": 3},
    (256, 1): {"WARPS": 8, "COPY_STAGES": 2},
    (256, 2): {"WARPS": 8, "COPY_STAGES": 2},
}
"""Also by a team's rows in eights, since more need more registers. Stages are of 4-bit codes."""
DECODE_WARPS = {64: 4, 128: 4, 256: 2}
MERGE_PARTS = {"WARPS": 4, "AT_ONCE": 8, "CTAS_PER_SM": 6}
ATTEND_WARPS = 12
LIST_WARPS, WIDE_LIST_WARPS = 8, 32
QUEUE_BYTES, LIST_BYTES = 1024, 2052
"""A warp's share of `Control` in sampled_decode.cu and in sampled_list.cu."""


class Variant(NamedTuple):
    head_dim: int
    dtype: torch.dtype
    softcap: bool
    query_stride: int
    entry_keys: int  # of prefill
    copy_bits: int
    fp8: bool = False
    teams_per_head: int = 1
    team_heads: int = 4
    max_rows: int = 1  # tokens of a request in decode
    page_size: int = 0  # if a power of two


Builder = Callable[[Variant], Build]


def _build(name: str, variant: Variant, warps: int, buffer_bytes: int, **own: int) -> Build:
    kinds = {"BF16": variant.dtype is torch.bfloat16, "SOFTCAP": variant.softcap}
    kinds |= {"FP8": variant.fp8}
    defines = SIZES | {"HEAD_DIM": variant.head_dim, "CONTROL_BYTES": CONTROL_BYTES} | kinds | own
    return Build(__package__, name, defines, 32 * warps, buffer_bytes + defines["CONTROL_BYTES"])


def attend(variant: Variant) -> Build:
    own = ATTEND[variant.head_dim] | {"ENTRY_KEYS": variant.entry_keys}
    own |= GATHER if variant.entry_keys == 1 else {"LOADER_REGISTERS": 40}
    own |= WIDEN[variant.head_dim] if variant.fp8 else {}
    rows = own["Q_STAGES"] * BLOCK_ROWS + (own["K_STAGES"] + own["V_STAGES"]) * own["STEP_KEYS"]
    return _build("attend", variant, ATTEND_WARPS, rows * variant.head_dim * 2, **own)


def merge_parts(variant: Variant) -> Build:
    return _build("merge_parts", variant, MERGE_PARTS["WARPS"], 0, CONTROL_BYTES=0, **MERGE_PARTS)


def _screen(name: str, variant: Variant, **own: int) -> Build:
    own |= SCREEN[variant.head_dim]
    buffer_bytes = own["K_STAGES"] * 2 * TILE_KEYS * variant.head_dim * 2
    return _build(name, variant, own["WARPS"] + 1, buffer_bytes, **own)


def screen(variant: Variant) -> Build:
    apart = variant.query_stride == BLOCK_PROBES
    return _screen("screen", variant, SEGMENT_TILES=SEGMENT_TILES[variant.head_dim], APART=apart)


def cluster(variant: Variant) -> Build:
    own = {"VOTERS": BLOCK_ROWS // variant.query_stride, "CONTROL_BYTES": 2 * CONTROL_BYTES}
    return _build("cluster", variant, BLOCK_ROWS // 32, BLOCK_ROWS * variant.head_dim * 2, **own)


def sampled_screen(variant: Variant) -> Build:
    return _screen("sampled_screen", variant, VOTERS=BLOCK_ROWS // variant.query_stride)


def _list(variant: Variant, warps: int) -> Build:
    return _build("sampled_list", variant, warps, 0, WARPS=warps, CONTROL_BYTES=warps * LIST_BYTES)


def sampled_list(variant: Variant) -> Build:
    return _list(variant, LIST_WARPS)


def wide_sampled_list(variant: Variant) -> Build:
    """For lists that are too few to fill the GPU. Each then takes fewer steps."""
    return _list(variant, WIDE_LIST_WARPS)


def _teams(variant: Variant) -> dict[str, int]:
    names = "teams_per_head", "team_heads", "max_rows", "page_size"
    return {name.upper(): getattr(variant, name) for name in names}


def _over_tiles(name: str, variant: Variant) -> Build:
    warps, ctas = DECODE_WARPS[variant.head_dim], HOPPER_DECODE_CTAS[variant.head_dim]
    buffer_bytes = warps * TILE_KEYS * variant.head_dim * 2
    return _build(
        name, variant, warps, buffer_bytes, WARPS=warps, CTAS_PER_SM=ctas, **_teams(variant)
    )


def decode(variant: Variant) -> Build:
    return _over_tiles("decode", variant)


def listed(variant: Variant) -> Build:
    return _over_tiles("listed", variant)


def sampled_decode(variant: Variant) -> Build:
    """A warp's buffers hold its stages, and in the end its result."""
    head_dim, halves = variant.head_dim, cdiv(variant.team_heads * variant.max_rows, 8)
    own = SAMPLED_DECODE[head_dim, halves] | _teams(variant) | {"COPY_BITS": variant.copy_bits}
    own["CTAS_PER_SM"] = SAMPLED_DECODE_CTAS[head_dim, halves]
    own["COPY_STAGES"] = own["COPY_STAGES"] * 4 // variant.copy_bits
    stages_bytes = own["COPY_STAGES"] * TILE_KEYS * key_copy_bytes(head_dim, variant.copy_bits)
    own["WARP_BYTES"] = max(stages_bytes, 8 * halves * (head_dim + PARTIAL_TAIL) * 4)
    own["CONTROL_BYTES"] = own["WARPS"] * QUEUE_BYTES
    build = _build("sampled_decode", variant, own["WARPS"], own["WARPS"] * own["WARP_BYTES"], **own)
    return build._replace(starts_early=True)
