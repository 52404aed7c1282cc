"""Turns a server's flags into arguments for the calibrating engine, with vLLM's own parser."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from thresher.errors import ThresherError, first_line
from thresher.integrations.vllm.flags import Flags
from thresher.planner.flags import is_flag, is_harmless

FOR_SERVERS = re.compile(
    r"model|served_model_name|max_model_len|gpu_memory_utilization|data_parallel_.*|spec.*"
    r"|enforce_eager|(max_)?cudagraph_.*|kv_(transfer|events|offloading)_.*|otlp_.*"
    r"|collect_detailed_traces|disable_log_stats"
)
"""Left out: calibration sets these itself, or they connect a server to others."""


def prepare_import() -> None:
    """vLLM reads these when it is imported. Its log must stay out of a command's JSON."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA may be in use here


def engine_arguments(flags: Flags) -> dict[str, Any]:
    """Those that differ from vLLM's defaults.

    The server's whole parser would load the plugins, before ours has been told to calibrate.
    """
    prepare_import()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def parse_known_args(self, *given: Any) -> tuple[Namespace, Sequence[str]]:
            known, rest = super().parse_known_args(*given)
            for name in (word for word in rest if is_flag(word) and not is_harmless(word)):
                raise ThresherError(f"neither Thresher nor vLLM's engine has a flag {name}")
            return known, ()

        def error(self, message: str) -> NoReturn:
            raise ThresherError(message)

    parser = EngineArgs.add_cli_args(Parser())
    try:
        given, defaults = (vars(parser.parse_args([flags.model, *w])) for w in (flags.words, ()))
    except (IndexError, TypeError, ValueError) as error:
        raise ThresherError(first_line(error)) from None
    names = (field.name for field in fields(EngineArgs) if not FOR_SERVERS.fullmatch(field.name))
    return {name: given[name] for name in names if given.get(name) != defaults.get(name)}
