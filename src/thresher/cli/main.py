"""Gathers the commands, and turns bad input into one line and a non-zero exit."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from thresher import __version__
from thresher.errors import ThresherError

UsageError: Any = typer.BadParameter.__base__  # typer has no public name for it

COMMANDS = {
    "calibrate": "calibrate",
    "eval": "evaluate",
    "generate": "generate",
    "serve": "serve",
    "bench": "bench",
    "plan": "plan",
    "collect": "collect",
    "report": "report",
}
"""Each command's module."""


def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"thresher-attn {__version__}")
        raise typer.Exit


def _app(arguments: list[str]) -> typer.Typer:
    """With only the command that is asked for, since building all takes longer than `plan` does."""
    app = typer.Typer(
        help="Sparse attention for long-context LLM serving.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut long flags short
        context_settings={
            "help_option_names": ["-h", "--help"],
            "token_normalize_func": lambda token: token.replace("_", "-").lower(),
        },
    )
    app.callback(invoke_without_command=True)(_options)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = import_module(f"thresher.cli.{COMMANDS[name]}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    arguments = ["--help" if word == "-h" else word for word in arguments]  # see VLLM_FLAGS_PASS
    try:
        status = _app(arguments)(
            arguments or ["--help"], prog_name="thresher", standalone_mode=False
        )
        return (status or 0) if arguments else 2
    except ThresherError as error:
        message, status = str(error), 1
    except UsageError as error:
        message, status = error.format_message(), 2
    except typer.Abort:
        return 130
    if message:
        print("thresher:", *message.split(), file=sys.stderr)
    return status
