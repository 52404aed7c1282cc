"""Which requests our kernels take, and in which phase. An engine's dense kernel has the rest."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from thresher.integers import cdiv
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import BLOCK_ROWS, MAX_DECODE_ROWS, Phase, Rule

NEVER = 2**31 - 1
"""A minimum that no request reaches."""

LONGEST = NEVER - 1
"""A length that reaches every other minimum."""

MIN_PREFILL_BLOCKS, MIN_CUT_BLOCKS = 4, 2
"""In a shorter chunk, most blocks are tail blocks, whose screen costs half of dense attention.
Lists of single keys are cut along the keys instead, and gain from the second number on."""

UNRACED_ITEMS = 64
"""Where no race says better, fewer (block, head) pairs are taken to leave a GPU idle."""

DECODE_SCREEN_SHARE = 0.2
"""About what the screen of the key copy costs, as a share of dense decode."""


def route(q_len: Any, kv_len: Any, limits: Any) -> tuple[Any, Any]:
    """Whether a request is ours as prefill, and whether as decode, under `Routing.limits`.

    It uses operators alone, so the host calls it on numbers and the planning kernel on tensors.
    """
    max_decode_rows, min_prefill_rows, min_prefill_len, min_decode_len = limits
    live = (q_len > 0) & (kv_len >= q_len)
    long_chunk = (q_len > max_decode_rows) & (q_len >= min_prefill_rows)
    prefill = live & long_chunk & (kv_len >= min_prefill_len)
    return prefill, live & (q_len <= max_decode_rows) & (kv_len >= min_decode_len)


class BreakEven(NamedTuple):
    """The calibrated sparsity above which a backend beats a dense kernel; 1 if it cannot."""

    prefill: float
    decode: float

    def with_teams(self, teams: int) -> Self:
        """Each team of a KV head screens all its keys, and reads those that it lists."""
        kept = (1 - self.decode) * (1 / teams - DECODE_SCREEN_SHARE) / (1 - DECODE_SCREEN_SHARE)
        return self._replace(decode=1 - max(kept, 0))


@dataclass(frozen=True)
class Routing:
    """Rows are a request's new tokens, and lengths count all its tokens."""

    max_decode_rows: int = 1
    min_prefill_rows: int = 0
    min_prefill_len: int = 0
    min_decode_len: int = 0
    # A shorter request that we take is attended to in full.
    skip_prefill_len: int = 0
    skip_decode_len: int = 0

    @classmethod
    def for_decode(cls, rule: Rule, group: int, draft_tokens: int) -> Self:
        """Takes every request. Steps with drafts count as decode if a team's rows fit."""
        rows = 1 + draft_tokens
        return cls(rows if rule.team_heads(group, rows) * rows <= MAX_DECODE_ROWS else 1)

    @classmethod
    def for_engine(cls, rule: Rule, group: int, draft_tokens: int) -> Self:
        """Leaves the prefill chunks that are too short to gain on any GPU."""
        rows = (MIN_CUT_BLOCKS if rule.prefill_keys == 1 else MIN_PREFILL_BLOCKS) * BLOCK_ROWS
        return replace(cls.for_decode(rule, group, draft_tokens), min_prefill_rows=rows)

    def unraced(self, num_q_heads: int) -> Self:
        """Also leaves those that may be too short to fill this one."""
        blocks = max(cdiv(UNRACED_ITEMS, num_q_heads), MIN_PREFILL_BLOCKS)
        return replace(self, min_prefill_rows=blocks * BLOCK_ROWS)

    def where_it_pays(self, policy: Policy, break_even: BreakEven, max_len: int) -> Self:
        """Also leaves the lengths at which `policy` skips too little."""

        def shortest(phase: Phase) -> int:
            length = policy.min_length(phase, getattr(break_even, phase))
            return length if length and length <= max_len else NEVER

        prefill, decode = map(shortest, Phase)
        return replace(self, min_prefill_len=prefill, min_decode_len=decode)

    def where_calibrated(self, policy: Policy) -> Self:
        """Skips nothing at the lengths that `policy` keeps dense."""
        prefill, decode = (policy.min_length(phase) or NEVER for phase in Phase)
        return replace(self, skip_prefill_len=prefill, skip_decode_len=decode)

    @property
    def limits(self) -> tuple[int, int, int, int]:
        rows = self.max_decode_rows, self.min_prefill_rows
        return *rows, self.min_prefill_len, self.min_decode_len

    def min_length(self, phase: Phase) -> int:
        return self.min_prefill_len if phase is Phase.PREFILL else self.min_decode_len

    def skip_length(self, phase: Phase) -> int:
        return self.skip_prefill_len if phase is Phase.PREFILL else self.skip_decode_len

    def phase(self, q_len: int, kv_len: int) -> Phase | None:
        prefill, decode = route(q_len, kv_len, self.limits)
        return Phase.PREFILL if prefill else Phase.DECODE if decode else None

    def phases(self, max_q_len: int = LONGEST, max_kv_len: int = LONGEST) -> tuple[Phase, ...]:
        """Those in which a batch within these bounds may have requests of ours."""
        longest = (self.phase(q_len, max_kv_len) for q_len in (min(max_q_len, max_kv_len), 1))
        return tuple(dict.fromkeys(filter(None, longest)))
