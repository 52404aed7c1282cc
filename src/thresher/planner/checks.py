"""Settings that vLLM refuses, whatever the memory."""

from thresher.errors import ThresherError
from thresher.models.blocks import Attention, Experts
from thresher.planner.scenario import Scenario


def _check_context_parallelism(scenario: Scenario, ranks: int, parts: int) -> None:
    name = f"--decode-context-parallel-size {parts}"
    if ranks % parts:
        raise ThresherError(f"{name} must divide --tensor-parallel-size {ranks}")
    for block in scenario.model.blocks():
        if not isinstance(block, Attention):
            continue
        if block.window or block.chunk:
            raise ThresherError(f"{name} does not work with sliding-window or chunked layers")
        if ranks < (fewest := parts * block.num_kv_heads):
            raise ThresherError(
                f"{name} needs --tensor-parallel-size {fewest} or more for "
                f"{block.num_kv_heads} KV heads"
            )
        if (group := block.num_q_heads // block.num_kv_heads) % parts:
            raise ThresherError(f"{name} must divide the {group} query heads of a KV head")


def check(scenario: Scenario) -> None:
    settings, model = scenario.settings, scenario.model
    batch = f"--max-num-batched-tokens ({scenario.batch_tokens})"
    if settings.enable_expert_parallel and not model.has(Experts):
        raise ThresherError(f"--enable-expert-parallel needs experts, and {model.name} has none")
    if scenario.batch_tokens < scenario.batch_requests:
        raise ThresherError(f"{batch} is less than --max-num-seqs ({scenario.batch_requests})")
    if not scenario.chunked_prefill and scenario.batch_tokens < scenario.max_len:
        raise ThresherError(
            f"without chunked prefill, {batch} must reach --max-model-len ({scenario.max_len})"
        )
    if (parts := settings.decode_context_parallel_size) > 1:
        _check_context_parallelism(scenario, settings.tensor_parallel_size, parts)
