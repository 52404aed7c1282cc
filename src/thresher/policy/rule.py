"""The rules, their settings and their sizes. Stored thresholds are valid for these sizes only."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from thresher.errors import ThresherError
from thresher.integers import next_power_of_2, round_up

BLOCK_ROWS = 128
"""Queries of a prefill chunk that share a list, counted from the chunk's start."""

TILE_KEYS = 64
"""Keys that a kernel takes at a time, counted from the request's first key."""

LOCAL_KEYS = 128
"""A rule with voters keeps at least this many keys before a block, and the first TILE_KEYS."""

QUERY_STRIDES = 8, 16
"""Under the `screened` rule, every 8th or 16th query of a block is a voter..."""

TAIL_BLOCKS = 2
"""...but all queries of a chunk's last blocks are, since a question sits there."""

BLOCK_PROBES = max(QUERY_STRIDES)
PROBE_ROWS = BLOCK_ROWS // BLOCK_PROBES
"""A probe is the queries of a block that share a remainder modulo BLOCK_PROBES."""

MAX_DECODE_ROWS = 16
"""The most query heads, times tokens per request, that decode shares a list among. More would vote
to keep too much."""

LENGTH_STEP = 256
"""Thresholds are tabulated every so many visible keys."""

HASH_FACTORS = 0x7FEB352D, 0x2C1B3C6D, 0x297A2D39
GOLDEN_STEP, DRAW_BITS = 0x9E3779B9, 23
"""What `attention.rules.draws` makes its numbers of, and `paging.rotation` its signs."""

BIAS_BITS, BIAS_STEPS = 10, 255
"""A sampled entry of a prefill list has its bias in its low bits, in so many steps an octave."""

QUERY_LEVELS = 127
"""The largest integer that the `sampled` rule rounds a query to, to meet the key copy."""


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class DecodeScreen(StrEnum):
    """What decode's screen reads: the keys themselves, or the key copy."""

    EXACT = "exact"
    INT4 = "int4"
    INT2 = "int2"

    @property
    def bits(self) -> int:
        """Of a code in the key copy; 0 without one."""
        return {"int4": 4, "int2": 2}.get(self.value, 0)


def key_copy_codes(head_dim: int, bits: int) -> int:
    """How many codes a key has. One of an odd size is padded with zeros."""
    return max(64, next_power_of_2(head_dim) if bits == 2 else round_up(head_dim, 32))


def key_copy_bytes(head_dim: int, bits: int) -> int:
    """Of one key in the key copy: its codes, and its range as two bfloat16."""
    return key_copy_codes(head_dim, bits) * bits // 8 + 4 if bits else 0


@dataclass(frozen=True)
class Rule:
    """A rule with its settings. Its reference is the file of this `name` in `attention/rules/`."""

    name: str
    query_stride: int = QUERY_STRIDES[0]
    decode_screen: DecodeScreen = DecodeScreen.EXACT

    strides: tuple[int, ...] = QUERY_STRIDES  # to choose from; none if every query votes
    screens: tuple[DecodeScreen, ...] = (DecodeScreen.EXACT, DecodeScreen.INT4)
    prefill_keys: int = TILE_KEYS  # for each score and each entry of a list
    decode_keys: int = TILE_KEYS
    prefill_floor: float = 1.0  # the least probability that a light entry is kept with; 1 drops all
    decode_floor: float = 1.0
    prefill_power: float = 1.0  # of a voter's share in a score
    decode_error_share: float = 1.0  # the error that calibration allows decode, over prefill's
    clusters: bool = False  # whether voters are the means of a block's clusters, not its queries
    span: int = 1  # entries that are decided and counted as one tile
    shares_decode_lists: bool = True  # among the query heads of a KV head
    splits_groups: bool = False  # into several teams, if one would have too many rows
    from_modelopt: bool = False  # calibrated and stored as ModelOpt does
    format_version: int = 1  # the first of our calibration's that has it
    scratch: tuple[str, ...] = ()  # its own buffers, of those in `policy.workspace`
    copy_scratch: tuple[str, ...] = ()  # and those it needs besides, with a key copy

    @property
    def copies_keys(self) -> bool:
        return self.decode_screen is not DecodeScreen.EXACT

    def entry_keys(self, phase: Phase) -> int:
        return self.prefill_keys if phase is Phase.PREFILL else self.decode_keys

    def min_probability(self, phase: Phase) -> float:
        return self.prefill_floor if phase is Phase.PREFILL else self.decode_floor

    def team_heads(self, group: int, rows: int) -> int:
        """How many of a KV head's query heads decode together, with so many tokens a request."""
        most = max(MAX_DECODE_ROWS // rows, 1) if self.splits_groups else group
        return max(heads for heads in range(1, most + 1) if not group % heads)

    @property
    def block_voters(self) -> int:
        return BLOCK_ROWS // self.query_stride

    @property
    def probes(self) -> tuple[int, int, int]:
        """How many probes a block has, how many of a chunk's last blocks have all BLOCK_PROBES, and
        the multiple that a request's are padded to, so that no screening program straddles two."""
        return (1, 0, 64) if self.clusters else (BLOCK_PROBES // self.query_stride, TAIL_BLOCKS, 32)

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
        screen = f" with the {self.decode_screen} decode screen" if self.copies_keys else ""
        voters = f", every {self.query_stride}th query" if self.strides else ""
        voters = f", {self.block_voters} voters a block" if self.clusters else voters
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
SAMPLED = Rule(
    "sampled",
    query_stride=32,
    decode_screen=DecodeScreen.INT4,
    strides=(16, 32),
    screens=tuple(DecodeScreen),
    prefill_keys=1,
    decode_keys=1,
    prefill_floor=1 / 16,
    decode_floor=0.0,
    prefill_power=0.8,  # a cluster's mean understates what single queries give to light keys
    decode_error_share=0.25,  # its screen costs more than its keys, so precision is cheap
    clusters=True,
    splits_groups=True,
    format_version=2,
    scratch=("voters", "voter_seeds", "first_parts", "part_outs", "part_sums"),
)

RULES = {rule.name: rule for rule in (SCREENED, SAMPLED, BLASST)}


def find_rule(name: object) -> Rule:
    if not isinstance(name, str) or name.lower() not in RULES:
        raise ThresherError(f"rule must be {' or '.join(map(repr, RULES))}; got {name!r}")
    return RULES[name.lower()]


def default_rule(query_stride: int | None, decode_screen: str | None) -> Rule:
    """What `calibrate` takes without `--rule`: `sampled`, unless a setting calls for `screened`.

    Sampled decode reads all the keys without their copy, which is no faster than dense attention.
    """
    suits = query_stride in (None, *SAMPLED.strides) and decode_screen != DecodeScreen.EXACT
    return SAMPLED if suits else SCREENED
