"""Which requests are worth taking from vLLM's dense kernel."""

from dataclasses import dataclass

from thresher.attention.options import MAX_DECODE_ROWS, NEVER, Routing
from thresher.integers import cdiv
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import BLOCK_ROWS, Phase

MIN_PREFILL_ITEMS = 64
"""Prefill is not split along the keys, so fewer (block, head) pairs leave a GPU idle."""


@dataclass(frozen=True)
class BreakEven:
    """The calibrated sparsity above which our kernels beat the dense one; 1 for never."""

    prefill: float
    decode: float


ALWAYS = BreakEven(0.0, 0.0)
HOPPER = BreakEven(prefill=0.15, decode=0.15)
HOPPER_FP8 = BreakEven(prefill=0.7, decode=1.0)
TRITON = BreakEven(prefill=0.6, decode=0.6)


def choose_routing(
    policy: Policy,
    break_even: BreakEven,
    num_q_heads: int,
    group: int,
    speculative_tokens: int,
    max_len: int,
) -> Routing:
    def shortest(phase: Phase, bar: float) -> int:
        length = policy.min_length(phase, bar)
        return length if length and length <= max_len else NEVER

    decode_rows = 1 + speculative_tokens
    if group * decode_rows > MAX_DECODE_ROWS:
        decode_rows = 1
    decode_bar = 1.0 if group > MAX_DECODE_ROWS and break_even is not ALWAYS else break_even.decode
    rows = cdiv(MIN_PREFILL_ITEMS, num_q_heads) * BLOCK_ROWS
    return Routing(
        max_decode_rows=decode_rows,
        min_prefill_rows=0 if break_even is ALWAYS else max(rows, 4 * BLOCK_ROWS),
        min_prefill_len=shortest(Phase.PREFILL, break_even.prefill),
        min_decode_len=shortest(Phase.DECODE, decode_bar),
        query_stride=policy.query_stride,
    )
