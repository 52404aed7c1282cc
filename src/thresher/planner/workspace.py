"""The scratch memory that Thresher's vLLM backend reserves. Follows `skip.kernels.plan.Plan`."""

from thresher.integers import cdiv, round_up
from thresher.models.blocks import Attention
from thresher.planner.estimate import MIB, Estimate
from thresher.planner.scenario import Scenario
from thresher.policy import rule

_LIST_BYTES = 256 * MIB
_MIN_PREFILL_ROWS = 4 * rule.BLOCK_ROWS
_EXTRA_PROBES = rule.TAIL_BLOCKS * (rule.BLOCK_PROBES - 2) + 31
_HOPPER_BLOCKS_PER_SM = {64: 3, 128: 2, 256: 3}
_KV_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


def plan_bytes(scenario: Scenario, layer: Attention, resident_blocks: int) -> int:
    """On a GPU that runs `resident_blocks` of the decode kernel at once."""
    requests = scenario.batch_requests + 1
    tokens, heads = scenario.batch_tokens, layer.num_q_heads
    tiles = rule.max_tiles(scenario.max_len + rule.BLOCK_ROWS)
    chunks = min(requests, tokens // _MIN_PREFILL_ROWS)
    blocks = chunks + (tokens - chunks) // rule.BLOCK_ROWS if chunks else 0
    splits = cdiv(resident_blocks * 15 // 16, layer.num_kv_heads) + requests
    pass_blocks = max(1, min(blocks, _LIST_BYTES // (heads * tiles * 8)))
    work = 16, 4 * blocks, 2 * blocks + chunks * _EXTRA_PROBES, 8 * splits, requests
    words = sum(round_up(size, 4) for size in (*work, requests * layer.num_kv_heads))
    words += heads * pass_blocks * (2 * tiles + 2)  # tile weights; lists, their lengths and order
    words += heads * (splits * (layer.head_dim + 16) + requests * tiles // 2)  # decode
    return 4 * words


def workspace(scenario: Scenario) -> Estimate:
    """Decode's share grows with the number of multiprocessors, taken to be an H100's 132."""
    usable = (
        scenario.with_thresher and scenario.dtype_bytes == 2 and scenario.kv_dtype in _KV_DTYPES
    )
    for layer, *_ in scenario.layers if usable else ():
        if (
            isinstance(layer, Attention)
            and not layer.window
            and layer.head_dim in _HOPPER_BLOCKS_PER_SM
        ):
            per_sm = _HOPPER_BLOCKS_PER_SM[layer.head_dim] if scenario.hopper else 16
            return Estimate(*(plan_bytes(scenario, layer, per_sm * sms) for sms in (132, 24, 192)))
    return Estimate.exactly(0)
