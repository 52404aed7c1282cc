"""The command line and environment of a vLLM server that uses our backend."""

import os
from collections.abc import Sequence

from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options

MIDDLEWARE = "thresher.integrations.vllm.metrics.Middleware"


def stock_server(model: str, flags: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    compat.require()
    return [*compat.SERVE_COMMAND, model, *flags], dict(os.environ)


def thresher_server(
    model: str, flags: Sequence[str], options: Options
) -> tuple[list[str], dict[str, str]]:
    for flag in flags:
        name = flag.partition("=")[0].replace("_", "-")
        if name in ("--attention-backend", "--attention-config.backend", "-ac.backend"):
            raise ThresherError(f"leave out {name}: Thresher is the backend, over FlashAttention")
    ours = "--attention-backend", "CUSTOM", "--middleware", MIDDLEWARE
    command, environment = stock_server(model, [*flags, *ours])
    return command, environment | options.environment()
