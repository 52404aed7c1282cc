"""The command line and environment of a vLLM server that uses our backend."""

import os
from collections.abc import Sequence

from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options

MIDDLEWARE = "thresher.integrations.vllm.metrics.Middleware"
BACKEND_FLAGS = "--attention-backend", "--attention-config.backend", "-ac.backend"


def stock_server(model: str, flags: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    compat.require()
    return [*compat.SERVE_COMMAND, model, *flags], dict(os.environ)


def backend_flag(flags: Sequence[str]) -> str | None:
    """The flag with which the user chose an attention backend."""
    names = (flag.partition("=")[0].replace("_", "-") for flag in flags)
    return next((name for name in names if name in BACKEND_FLAGS), None)


def thresher_server(
    model: str, flags: Sequence[str], options: Options
) -> tuple[list[str], dict[str, str]]:
    if name := backend_flag(flags):
        raise ThresherError(f"leave out {name}: Thresher is the backend")
    ours = "--attention-backend", "FLASHMLA_SPARSE" if options.dsa else "CUSTOM"
    command, environment = stock_server(model, [*flags, *ours, "--middleware", MIDDLEWARE])
    return command, environment | options.environment()
