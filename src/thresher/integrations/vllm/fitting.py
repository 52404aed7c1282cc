"""Has the workers give up their memory while the longest request does not fit in the cache."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from wrapt import transient_function_wrapper

Method = Callable[..., Any]

WARM_UP_BYTES = 2 << 30
"""0.35 sizes its cache again after warm-up, too late to drop the key copy. This allows for that."""


class _NoRoomError(ValueError):
    pass


def _size_cache(ask: Method, method: Method, _: object, args: Any, kwargs: Any) -> Any:
    """Wraps the function that divides each worker's free bytes into pages."""
    config, layers, free, *more = args
    model, asked = config.model_config, config.model_config.original_max_model_len
    try:
        if any(ask("keeps_copy")):
            model.original_max_model_len = None  # -1 would shorten requests for the copy's sake
            if getattr(config.cache_config, "enable_extensible_kv_cache", False):
                method(config, layers, [own - min(WARM_UP_BYTES, own // 4) for own in free], *more)
        return method(*args, **kwargs)
    except ValueError as error:
        raise _NoRoomError(*error.args) from None
    finally:
        model.original_max_model_len = asked


def make_cache(method: Method, engine: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the engine's making of its cache, and repeats it with memory measured only once."""
    executor = engine.model_executor

    def ask(name: str) -> list[Any]:
        return executor.collective_rpc("thresher", args=(name,))

    measure = executor.determine_available_memory = cache(executor.determine_available_memory)
    sizing = "vllm.v1.engine.core", "get_kv_cache_configs"
    make: Method = transient_function_wrapper(*sizing)(partial(_size_cache, ask))(method)
    try:
        while True:
            try:
                made = make(*args, **kwargs)
                break
            except _NoRoomError as error:
                if any(ask("keeps_copy")):
                    ask("give_up_copy")
                elif any(freed := ask("give_up")):
                    free = measure()
                    free[:] = map(sum, zip(free, freed, strict=True))
                else:
                    raise ValueError(*error.args) from None
    finally:
        del executor.determine_available_memory
    ask("announce")
    return made
