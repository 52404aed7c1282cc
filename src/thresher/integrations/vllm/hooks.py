"""Where Thresher enters vLLM's processes. A wrapper is put in place as its module loads."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from thresher import __version__
from thresher.integrations.vllm import canary, fitting, front_end
from thresher.integrations.vllm.options import Options

Method = Callable[..., Any]


def _select(*call: Any) -> Any:
    from thresher.integrations.vllm import selection

    return selection.select(*call)


def _admit(method: Method, engine: Any, args: Any, kwargs: Any) -> Any:
    canary.admit(args[0], all_dense=canary.switch(engine))
    return method(*args, **kwargs)


def _follow(method: Method, wrapper: Any, args: Any, kwargs: Any) -> None:
    from thresher.integrations.vllm import selection

    config = wrapper.vllm_config
    if isinstance(config.additional_config, dict):
        # It is part of the key of vLLM's compiled graphs. Stock's may fuse what ours must not.
        config.additional_config = config.additional_config | {"thresher": __version__}
    method(*args, **kwargs)
    selection.install()
    selection.current_worker(config).follow(wrapper.worker)


WRAPPERS: dict[str, dict[str, Method]] = {
    "vllm.engine.arg_utils": {
        "EngineArgs.from_cli_args": front_end.complete_flags,
        "AsyncEngineArgs.create_engine_config": front_end.check_model,
    },
    "vllm.v1.engine.input_processor": {"InputProcessor.process_inputs": front_end.check_request},
    "vllm.v1.engine.core": {
        "EngineCore.preprocess_add_request": _admit,
        "EngineCore._initialize_kv_caches": fitting.make_cache,
    },
    "vllm.v1.worker.worker_base": {"WorkerWrapperBase.init_device": _follow},
    "vllm.v1.attention.selector": {"_cached_get_attn_backend": _select},
}


def _unless_dsa(wrapper: Method, method: Method, instance: Any, args: Any, kwargs: Any) -> Any:
    """A front end learns of DSA only from the model, and may then fork its engine."""
    if Options.current().dsa:
        return method(*args, **kwargs)
    return wrapper(method, instance, args, kwargs)


def _wrap(wrappers: dict[str, Method], module: Any) -> None:
    for name, wrapper in wrappers.items():
        wrap_function_wrapper(module, name, partial(_unless_dsa, wrapper))


def _offer_switch(module: Any) -> None:
    module.EngineCore.thresher_switch = canary.switch


@cache
def install() -> None:
    for module, wrappers in WRAPPERS.items():
        register_post_import_hook(partial(_wrap, wrappers), module)
    register_post_import_hook(_offer_switch, "vllm.v1.engine.core")
