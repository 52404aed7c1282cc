"""Settings that vLLM refuses, whatever the memory."""

from thresher.errors import ThresherError
from thresher.models.sublayers import Attention, Experts
from thresher.planner.scenario import Scenario


def _check_context_parallelism(scenario: Scenario, ranks: int, parts: int) -> None:
    name = f"--decode-context-parallel-size {parts}"
    if ranks % parts:
        raise ThresherError(f"{name} must divide --tensor-parallel-size {ranks}")
    for sublayer in scenario.model.sublayers():
        if not isinstance(sublayer, Attention):
            continue
        if sublayer.window or sublayer.chunk:
            raise ThresherError(f"{name} does not work with sliding-window or chunked layers")
        if ranks < (fewest := parts * sublayer.num_kv_heads):
            raise ThresherError(
                f"{name} needs --tensor-parallel-size {fewest} or more for "
                f"{sublayer.num_kv_heads} KV heads"
            )
        if (group := sublayer.num_q_heads // sublayer.num_kv_heads) % parts:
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
    if settings.fully_sharded_loras and settings.max_lora_rank % settings.tensor_parallel_size:
        raise ThresherError("--fully-sharded-loras needs a rank that the GPUs divide evenly")
    if (parts := settings.decode_context_parallel_size) > 1:
        _check_context_parallelism(scenario, settings.tensor_parallel_size, parts)
