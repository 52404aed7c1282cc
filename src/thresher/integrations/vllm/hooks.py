"""Where Thresher enters vLLM's processes. A wrapper is put in place as its module loads."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from thresher import __version__
from thresher.errors import ThresherError
from thresher.integrations.vllm import canary, fitting
from thresher.integrations.vllm.options import SWITCH, VARIABLE, Options
from thresher.integrations.vllm.serve import MIDDLEWARE

Method = Callable[..., Any]


def _add_middleware(method: Method, _: object, args: Any, kwargs: Any) -> Any:
    """A server makes its engine's arguments from its flags before it makes its app."""
    flags = args[0] if args else kwargs["args"]
    if hasattr(flags, "middleware") and MIDDLEWARE not in flags.middleware:
        flags.middleware = [*flags.middleware, MIDDLEWARE]
    return method(*args, **kwargs)


def _check_calibration(method: Method, _: object, args: Any, kwargs: Any) -> Any:
    """Bad input fails here in one line, not minutes later in a worker."""
    from thresher.integrations.vllm.serving import obstacles

    vllm_config = method(*args, **kwargs)
    try:
        obstacles.policy_or_obstacle(vllm_config, Options.current())
    except ThresherError as error:
        raise SystemExit(f"{VARIABLE if VARIABLE in os.environ else SWITCH}: {error}") from None
    return vllm_config


def _check_request(method: Method, _: object, args: Any, kwargs: Any) -> Any:
    from vllm.exceptions import VLLMValidationError

    request = method(*args, **kwargs)
    try:
        canary.asks_dense(request)
    except ThresherError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
    return request


def _admit(method: Method, engine: Any, args: Any, kwargs: Any) -> Any:
    canary.admit(args[0], all_dense=canary.switch(engine))
    return method(*args, **kwargs)


def _select(*call: Any) -> Any:
    from thresher.integrations.vllm import selection

    return selection.select(*call)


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
        "EngineArgs.from_cli_args": _add_middleware,
        "AsyncEngineArgs.create_engine_config": _check_calibration,
    },
    "vllm.v1.engine.input_processor": {"InputProcessor.process_inputs": _check_request},
    "vllm.v1.engine.core": {
        "EngineCore.preprocess_add_request": _admit,
        "EngineCore._initialize_kv_caches": fitting.make_cache,
    },
    "vllm.v1.worker.worker_base": {"WorkerWrapperBase.init_device": _follow},
    "vllm.v1.attention.selector": {"_cached_get_attn_backend": _select},
}


def _wrap(wrappers: dict[str, Method], module: Any) -> None:
    for name, wrapper in wrappers.items():
        wrap_function_wrapper(module, name, wrapper)


def _offer_switch(module: Any) -> None:
    module.EngineCore.thresher_switch = canary.switch


@cache
def install() -> None:
    for module, wrappers in WRAPPERS.items():
        register_post_import_hook(partial(_wrap, wrappers), module)
    register_post_import_hook(_offer_switch, "vllm.v1.engine.core")
