"""The workspace that Thresher's vLLM backend reserves."""

from thresher.models.sublayers import Attention
from thresher.planner.estimate import Estimate
from thresher.planner.scenario import Scenario
from thresher.policy.routing import Routing
from thresher.policy.workspace import HOPPER_DECODE_CTAS, Sizes, engine_capacity

_KV_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
_MULTIPROCESSORS = 132, 24, 192
"""Decode's share grows with their number: an H100's, and the fewest and most to expect."""


def workspace(scenario: Scenario) -> Estimate:
    rule = scenario.rule
    layers = [
        layer
        for layer, *_ in scenario.layers
        if isinstance(layer, Attention)
        and not layer.window
        and layer.head_dim in HOPPER_DECODE_CTAS
    ]
    if not (rule and layers and scenario.dtype_bytes == 2 and scenario.kv_dtype in _KV_DTYPES):
        return Estimate.exactly(0)
    shape = layers[0].num_q_heads, layers[0].num_kv_heads, layers[0].head_dim
    batch = scenario.batch_requests, scenario.batch_tokens, scenario.max_len
    capacity = engine_capacity(shape, *batch)
    routing = Routing.for_engine(rule, capacity.group, scenario.draft_tokens)
    hopper = scenario.hopper and (rule.prefill_keys == 1 or not scenario.kv_dtype.startswith("fp8"))
    return Estimate(
        *(Sizes(capacity, rule, routing, count, hopper).nbytes for count in _MULTIPROCESSORS)
    )
