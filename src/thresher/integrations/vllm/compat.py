"""Everything that depends on vLLM's version.

The backend derives from vLLM's own dense one and reads strides from the tensors, so the cache's
shape, layout and update, which differ between versions, are inherited and need nothing here.
"""

import asyncio
import sys
from collections.abc import Callable, Container
from dataclasses import replace
from importlib import metadata
from typing import Any

from packaging.version import Version
from wrapt import wrap_function_wrapper

from thresher.errors import ThresherError
from thresher.models import graphs

TESTED = ("0.26", "0.35")
SERVE_COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def require() -> None:
    if installed_version() is None:
        raise ThresherError("vLLM is not installed; install thresher-attn with its `vllm` extra")


def version_warning(version: str) -> str | None:
    release = Version(version)
    if f"{release.major}.{release.minor}" in TESTED:
        return None
    return f"Thresher is tested with vLLM {' and '.join(TESTED)}, not with {version}"


def model_obstacle(vllm_config: Any) -> str | None:
    """A setting of the whole engine under which attention is not plain causal attention."""
    import vllm.envs

    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    reasons = {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "bidirectional attention over media": model.is_mm_prefix_lm,
        "a reference sliding window": model.rswa_window is not None,
        "microbatches": parallel.use_ubatching,
        "batch-invariant mode": vllm.envs.VLLM_BATCH_INVARIANT,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def draft_tokens(vllm_config: Any) -> int:
    speculation = vllm_config.speculative_config
    return speculation.num_speculative_tokens if speculation else 0


def graphed_rows(vllm_config: Any) -> int:
    """The most tokens per request of a batch that may run in a full CUDA graph."""
    graphed = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return 1 + draft_tokens(vllm_config) if graphed else 0


def graphed_tokens(vllm_config: Any) -> int:
    """The most tokens of a batch whose attention runs between graphs. It is padded to a graph's
    size, and every batch of that size has its queries and outputs at the same addresses."""
    graphs = vllm_config.compilation_config
    has_pieces = graphs.cudagraph_mode.has_piecewise_cudagraphs()
    return graphs.max_cudagraph_capture_size if has_pieces else 0


def verifies_adaptively(vllm_config: Any) -> bool:
    """In 0.35, one graph may then replay any decode batch of up to `graphed_rows` a request."""
    return getattr(vllm_config.speculative_config, "enable_adaptive_verification", False)


def writes_its_cache(model: Any) -> bool:
    """Some of 0.35's models store keys in a kernel of their own, without asking the backend."""
    return any(getattr(module, "fuse_kv_insert", False) for module in model.modules())


def after_inputs(runner: Any, see: Callable[[Any, list[str], Container[str]], None]) -> None:
    """Calls `see(scheduled, batch, known)` once a step, before attention's metadata is built.

    It gets the scheduler's output, the ids of the batch's rows, and the ids that may run again.
    """

    def second(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        batch = method(*args, **kwargs)
        see(args[0], batch.req_ids, runner.req_states.req_id_to_index)
        return batch

    def first(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        prepared = method(*args, **kwargs)
        see(args[0], runner.input_batch.req_ids, runner.requests)
        return prepared

    if hasattr(runner, "prepare_inputs"):
        wrap_function_wrapper(runner, "prepare_inputs", second)
    elif hasattr(runner, "_prepare_inputs"):  # 0.26's older runner
        wrap_function_wrapper(runner, "_prepare_inputs", first)


def copy_with_pages(runner: Any, paddings: Callable[[], list[Any]]) -> None:
    """0.35 can leave out a page's padding when it copies a shared page for a request to write."""

    def update(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        if copies := args[0].kv_cache_block_copies:
            from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

            copy_kv_cache_blocks_inplace(paddings(), runner.kv_cache_config.num_blocks, copies)

    if hasattr(runner, "update_requests") and _spec_method() == "get_kv_cache_config":
        wrap_function_wrapper(runner, "update_requests", update)


def split_small_batches_only(builder: Any, vllm_config: Any) -> None:
    """FlashAttention 3 takes 32 partial results for each token of a batch of a graph's size. Graphs
    for whole chunks leave attention out, and need none."""
    if largest := getattr(builder, "max_cudagraph_size", None):
        decoding = vllm_config.scheduler_config.max_num_seqs * graphed_rows(vllm_config)
        builder.max_cudagraph_size = min(largest, max(decoding, graphs.LARGEST_OWN))


def _spec_method() -> str:
    from vllm.model_executor.layers.attention import Attention

    return "get_kv_cache_spec" if "get_kv_cache_spec" in vars(Attention) else "get_kv_cache_config"


def has_cache(module: Any) -> bool:
    """Whether it is one of vLLM's layers with state: attention of any kind, or Mamba."""
    return hasattr(module, _spec_method())


def change_page_specs(change: Callable[[Any, Any], Any]) -> None:
    """Has each attention layer pass its page's spec through `change(layer, spec)`.

    A backend's own hook is not in 0.26, and in 0.35 is not told whose spec it has.
    """
    from vllm.model_executor.layers.attention import Attention

    def changed(method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
        found = method(*args, **kwargs)
        if hasattr(found, "spec"):  # 0.35
            return replace(found, spec=change(layer, found.spec))
        return found and change(layer, found)

    wrap_function_wrapper(Attention, _spec_method(), changed)


async def call_engines(engine_client: Any, method: str, *args: Any) -> dict[int, Any]:
    """Each data-parallel engine's answer, by its rank. The public call keeps only the first."""
    client = engine_client.engine_core
    calls = (client._call_utility_async(method, *args, engine=own) for own in client.core_engines)
    return dict(zip(client.engine_ranks_managed, await asyncio.gather(*calls), strict=False))


def shut_down(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()
