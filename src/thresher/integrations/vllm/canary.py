"""Dense attention on request: for one request, or for all that an engine admits."""

from typing import Any

from thresher.errors import ThresherError

KEY = "thresher"
MODES = DENSE, SPARSE = "dense", "sparse"


def _extras(request: Any) -> tuple[Any, str]:
    """The parameters of any of vLLM's forms of a request, and their field for extensions."""
    if request.sampling_params is not None:
        return request.sampling_params, "extra_args"
    return request.pooling_params, "extra_kwargs"


def is_dense(mode: object, name: str) -> bool:
    if mode not in MODES:
        raise ThresherError(f'{name} must be "{DENSE}" or "{SPARSE}"; got {mode!r}')
    return mode == DENSE


def mode_of(request: Any) -> Any:
    """None unless it names one."""
    return (getattr(*_extras(request), None) or {}).get(KEY)


def asks_dense(request: Any) -> bool:
    """For the front end, which can refuse a request."""
    return (mode := mode_of(request)) is not None and is_dense(mode, f"vllm_xargs.{KEY}")


def switch(engine: Any, all_dense: bool | None = None) -> bool:
    """Whether an engine admits every request as dense, after setting that if it is given."""
    if all_dense is not None:
        engine.thresher_all_dense = all_dense
    return getattr(engine, "thresher_all_dense", False)


def admit(request: Any, *, all_dense: bool) -> None:
    """Fixes a request's mode for its life, and keeps the cached pages of the two modes apart."""
    salt = request.cache_salt or ""
    if all_dense or mode_of(request) == DENSE:
        parameters, field = _extras(request)
        setattr(parameters, field, (getattr(parameters, field) or {}) | {KEY: DENSE})
        request.cache_salt = f"{KEY}-{DENSE}-{salt}"
    elif salt.startswith(f"{KEY}-"):  # or a client's own salt could reach the dense pages
        request.cache_salt = f"{KEY}-{SPARSE}-{salt}"
