"""Lets vLLM choose each layer's dense backend, and derives ours from the one that it chose."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from thresher.integrations.vllm import compat, plugin
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serving import backend as serving
from thresher.integrations.vllm.serving import beneath, padding
from thresher.integrations.vllm.serving.worker import Worker, call


def _parts() -> tuple[type[serving.Impl], type[serving.Builder]]:
    if Options.current().calibrating:
        from thresher.integrations.vllm.calibrating import backend as calibrating

        return calibrating.CalibratingImpl, calibrating.CalibratingBuilder
    return serving.Impl, serving.Builder


def current_worker(vllm_config: Any) -> Worker:
    return _parts()[0].worker_type.of(vllm_config)


@cache
def install() -> None:
    """vLLM has one slot for a worker extension, which the user may need."""
    from vllm.v1.worker.worker_base import WorkerBase

    WorkerBase.thresher = call
    compat.change_page_specs(padding.padded)


def _derived(ours: type, theirs: type, **attributes: object) -> type:
    """Named after both, since vLLM groups layers by their backend's name."""
    name = f"{ours.__name__}Over{theirs.__name__}"
    derived = globals()[name] = type(name, (ours, theirs), {"__module__": __name__, **attributes})
    return derived


@cache
def builder_over(ours: Any, dense: Any) -> type:
    return _derived(ours, dense, dense_type=dense)


@cache
def _over(dense: Any, impl: type, builder: type) -> type:
    rest = beneath.BACKENDS[dense.get_name()]
    impl = _derived(impl, dense.get_impl_cls(), rest_type=rest)
    builder = builder_over(builder, dense.get_builder_cls())
    return _derived(serving.Backend, dense, is_thresher=True, impl=impl, builder=builder)


def over(dense: Any) -> type:
    """It keeps the name of `dense` and all its claims, so vLLM treats the two alike."""
    install()
    impl, builder = cast(tuple[type, type], _parts())
    return _over(dense, impl, builder)


def select(choose: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Wraps vLLM's choice for one layer, and leaves it as it is where we cannot help."""
    options, custom = Options.current(), AttentionBackendEnum.CUSTOM
    if kwargs["backend"] is custom and custom.get_path() == plugin.CUSTOM:
        named = options.dense_backend
        kwargs = kwargs | {"backend": named and AttentionBackendEnum[named]}
    dense = choose(*args, **kwargs)
    idle = current_worker(get_current_vllm_config()).obstacle and not options.calibrating
    return dense if idle or dense.get_name() not in beneath.BACKENDS else over(dense)
