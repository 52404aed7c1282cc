"""Wrappers that make plain `vllm serve` do what `thresher serve` does before an engine starts."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from thresher.errors import ThresherError
from thresher.integrations.vllm import canary, serve
from thresher.integrations.vllm.options import SWITCH, VARIABLE, Options

Method = Callable[..., Any]


def _add_graphs(given: Any) -> None:
    from thresher.integrations.vllm.flags import config_of

    with suppress(ThresherError):  # vLLM may know the model, and `check_model` has the last word
        Options.current().policy(config := config_of(given.model, vars(given)))
        if sizes := serve.with_graphs(config, sys.argv)[len(sys.argv) + 1 :]:
            given.cudagraph_capture_sizes = list(map(int, sizes))


def complete_flags(method: Method, _: object, args: Any, kwargs: Any) -> Any:
    """A server makes its engine's arguments from its flags before it makes its app."""
    given = args[0] if args else kwargs["args"]
    if hasattr(given, "middleware") and serve.MIDDLEWARE not in given.middleware:
        given.middleware = [*given.middleware, serve.MIDDLEWARE]
        _add_graphs(given)
    return method(*args, **kwargs)


def check_model(method: Method, arguments: Any, args: Any, kwargs: Any) -> Any:
    """Bad input fails here in one line, not minutes later in a worker."""
    from thresher.integrations.vllm.dsa import hooks
    from thresher.integrations.vllm.serving import obstacles

    chosen = arguments.attention_backend or arguments.attention_config.backend
    vllm_config = method(*args, **kwargs)
    if vllm_config.model_config.hf_config.model_type in serve.DSA_MODELS and not chosen:
        os.environ.update(Options(dsa=True).environment())
        hooks.install()
        return vllm_config
    try:
        obstacles.policy_or_obstacle(vllm_config, Options.current())
    except ThresherError as error:
        raise SystemExit(f"{VARIABLE if VARIABLE in os.environ else SWITCH}: {error}") from None
    return vllm_config


def check_request(method: Method, _: object, args: Any, kwargs: Any) -> Any:
    from vllm.exceptions import VLLMValidationError

    request = method(*args, **kwargs)
    try:
        canary.asks_dense(request)
    except ThresherError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
    return request
