"""Puts our indexer and sparse MLA in the place of vLLM's, as each of its modules is imported."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from wrapt import register_post_import_hook


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    """Binds arguments by name, since their list differs between versions."""
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    from thresher.integrations.vllm.dsa import indexer, worker

    names = list(inspect.signature(original).parameters)
    select = eager_break_during_capture(indexer.select)

    def run(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        return select(**named) if worker.Worker.current().serving else original(**named)

    return run


@cache
def _library() -> torch.library.Library:
    """A registration lasts as long as this does."""
    return torch.library.Library("vllm", "IMPL")


def _replace_operator(module: Any) -> None:
    """The operator keeps its name, so torch.compile and CUDA graphs treat it as before."""
    from vllm.platforms import current_platform

    stand_in, key = _stand_in(module.sparse_attn_indexer), current_platform.dispatch_key
    with warnings.catch_warnings(action="ignore"):
        _library().impl("sparse_attn_indexer", stand_in, key, allow_override=True)


def _replace_function(module: Any) -> None:
    """From 0.35 on, the model calls the function without its operator."""
    if hasattr(module, "sparse_attn_indexer"):
        module.sparse_attn_indexer = _stand_in(module.sparse_attn_indexer)


def _replace_metadata(module: Any) -> None:
    from thresher.integrations.vllm.dsa import indexer, worker

    module.DeepseekV32IndexerCache.get_attn_backend = lambda _: (
        indexer.IndexerBackend
        if worker.Worker.current().serving
        else module.DeepseekV32IndexerBackend
    )


def _choose_backend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from thresher.integrations.vllm.dsa import choice

    return choice.choose(original, *args, **kwargs)


def _replace_choice(module: Any) -> None:
    module.get_attn_backend = partial(_choose_backend, module.get_attn_backend)


def _answer_calls(module: Any) -> None:
    from thresher.integrations.vllm.dsa import worker

    module.WorkerBase.thresher = worker.Worker()


@cache
def install() -> None:
    register_post_import_hook(_replace_choice, "vllm.model_executor.layers.attention.mla_attention")
    register_post_import_hook(_replace_operator, "vllm.model_executor.layers.sparse_attn_indexer")
    register_post_import_hook(_replace_function, "vllm.models.deepseek_v32.attention")
    register_post_import_hook(_replace_metadata, "vllm.model_executor.models.deepseek_v2")
    register_post_import_hook(_answer_calls, "vllm.v1.worker.worker_base")
