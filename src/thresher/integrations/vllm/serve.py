"""The command line and environment of a vLLM server that uses our backend."""

import os
import re
from collections.abc import Sequence

from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import SWITCH, VARIABLE, Options
from thresher.models import graphs
from thresher.models.config import ModelConfig

MIDDLEWARE = "thresher.integrations.vllm.metrics.Middleware"
DSA_MODELS = "deepseek_v32", "glm_moe_dsa"
BACKEND_FLAGS = "--attention-backend", "--attention-config.backend", "-ac.backend"
GRAPH_FLAGS = re.compile(
    r"--(.*cudagraph.*|compilation-config|config|enforce-eager|enable-lora|optimization-level"
    r"|performance-mode|spec.*)([.=].*)?|-(cc|O|sc).*",
    re.DOTALL,
)
"""Those that choose vLLM's graphs or change their sizes, or may."""


def stock_server(model: str, flags: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    compat.require()
    environment = {
        name: text for name, text in os.environ.items() if name not in (SWITCH, VARIABLE)
    }
    return [*compat.SERVE_COMMAND, model, *flags], environment


def backend_flag(flags: Sequence[str]) -> str | None:
    """The flag with which the user chose an attention backend."""
    names = (flag.partition("=")[0].replace("_", "-") for flag in flags)
    return next((name for name in names if name in BACKEND_FLAGS), None)


def with_graphs(config: ModelConfig, flags: Sequence[str]) -> list[str]:
    """Adds graphs for a narrow model's prefill chunks, unless `flags` have a say in graphs."""
    chosen = any(GRAPH_FLAGS.fullmatch(flag.replace("_", "-")) for flag in flags)
    if chosen or not 0 < config.size("hidden_size", "n_embd", default=0) <= graphs.MAX_HIDDEN:
        return list(flags)
    sizes = graphs.sizes(graphs.LARGEST_CHUNK, chunks=True)  # vLLM drops those past its chunk
    return [*flags, "--cudagraph-capture-sizes", *map(str, sizes)]


def thresher_server(
    model: str, flags: Sequence[str], options: Options
) -> tuple[list[str], dict[str, str]]:
    command, environment = stock_server(model, [*flags, "--middleware", MIDDLEWARE])
    return command, environment | options.environment()
