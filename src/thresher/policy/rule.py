"""The rules, their settings and their sizes. Stored thresholds are valid for these sizes only."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from thresher.errors import ThresherError

BLOCK_ROWS = 128
"""Queries of a prefill chunk that share a list, counted from the chunk's start."""

TILE_KEYS = 64
"""Keys that a kernel takes at a time, counted from the request's first key."""

LOCAL_KEYS = 128
"""A rule with voters keeps at least this many keys before a block, and the first TILE_KEYS."""

QUERY_STRIDES = 8, 16
"""Every 8th or 16th query of a block is a voter..."""

TAIL_BLOCKS = 2
"""...but all queries of a chunk's last blocks are, since a question sits there."""

BLOCK_PROBES = max(QUERY_STRIDES)
PROBE_ROWS = BLOCK_ROWS // BLOCK_PROBES
"""A probe is the queries of a block that share a remainder modulo BLOCK_PROBES."""

LENGTH_STEP = 256
"""Thresholds are tabulated every so many visible keys."""


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class DecodeScreen(StrEnum):
    """What decode's screen reads: the keys themselves, or the key copy."""

    EXACT = "exact"
    INT4 = "int4"


def key_copy_bytes(head_dim: int) -> int:
    """Of one key in the key copy: its 4-bit codes, and its range as two bfloat16."""
    return head_dim // 2 + 4


@dataclass(frozen=True)
class Rule:
    """A rule with its settings. Its reference is the file of this `name` in `attention/rules/`."""

    name: str
    query_stride: int = QUERY_STRIDES[0]
    decode_screen: DecodeScreen = DecodeScreen.EXACT

    strides: tuple[int, ...] = QUERY_STRIDES  # to choose from; none if every query votes
    screens: tuple[DecodeScreen, ...] = tuple(DecodeScreen)
    prefill_keys: int = TILE_KEYS  # for each score and each entry of a list
    decode_keys: int = TILE_KEYS
    span: int = 1  # entries that are decided and counted as one tile
    shares_decode_lists: bool = True  # among the query heads of a KV head
    from_modelopt: bool = False  # calibrated and stored as ModelOpt does
    scratch: tuple[str, ...] = ()  # its own buffers, of those in `policy.workspace`
    copy_scratch: tuple[str, ...] = ()  # and those it needs besides, under the int4 screen

    @property
    def copies_keys(self) -> bool:
        return self.decode_screen is DecodeScreen.INT4

    def entry_keys(self, phase: Phase) -> int:
        return self.prefill_keys if phase is Phase.PREFILL else self.decode_keys

    def with_settings(
        self, query_stride: int | None = None, decode_screen: str | None = None
    ) -> Self:
        """None leaves a setting as it is."""
        if query_stride is not None and query_stride not in self.strides:
            choices = " or ".join(map(str, self.strides))
            raise ThresherError(
                f"--query-stride is {choices}, for the {self.name} rule; got {query_stride}"
                if choices
                else f"--query-stride is not for the {self.name} rule, where every query votes"
            )
        if decode_screen is not None and decode_screen not in self.screens:
            able = [rule.name for rule in RULES.values() if decode_screen in rule.screens]
            raise ThresherError(
                f"--decode-screen {decode_screen} needs the {' or '.join(able)} rule, "
                f"not {self.name}"
                if able
                else f"--decode-screen is {' or '.join(DecodeScreen)}; got {decode_screen!r}"
            )
        screen = DecodeScreen(decode_screen or self.decode_screen)
        return replace(self, query_stride=query_stride or self.query_stride, decode_screen=screen)

    def __str__(self) -> str:
        screen = " with the int4 decode screen" if self.copies_keys else ""
        voters = f", every {self.query_stride}th query" if self.strides else ""
        return f"{self.name} rule{screen}{voters}"


SCREENED = Rule("screened", scratch=("seeds",), copy_scratch=("listed", "listed_counts"))
BLASST = Rule(
    "blasst",
    strides=(),
    screens=(DecodeScreen.EXACT,),
    span=2,
    shares_decode_lists=False,
    from_modelopt=True,
    scratch=("maxima",),
)

RULES = {rule.name: rule for rule in (SCREENED, BLASST)}
CALIBRATED_BY_DEFAULT = SCREENED


def find_rule(name: object) -> Rule:
    if not isinstance(name, str) or name.lower() not in RULES:
        raise ThresherError(f"rule must be {' or '.join(map(repr, RULES))}; got {name!r}")
    return RULES[name.lower()]
