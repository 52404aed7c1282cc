"""Gathers the commands, and turns bad input into one line and a non-zero exit."""

import sys
from typing import Annotated, Any

import typer

from thresher import __version__
from thresher.cli import bench, calibrate, evaluate, generate, report, serve
from thresher.errors import ThresherError

UsageError: Any = typer.BadParameter.__base__  # typer has no public name for it

app = typer.Typer(
    help="Sparse attention for long-context LLM serving.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-").lower(),
    },
)
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command("calibrate")(calibrate.command)
app.command("eval")(evaluate.command)
app.command("generate")(generate.command)
app.command("serve", context_settings=PASS_ON)(serve.command)
app.command("bench")(bench.command)
app.command("report")(report.command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"thresher-attn {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    try:
        return app(arguments, prog_name="thresher", standalone_mode=False) or 0
    except ThresherError as error:
        message, status = str(error), 1
    except UsageError as error:
        message, status = error.format_message(), 2
    except typer.Abort:
        return 130
    if message:
        print("thresher:", *message.split(), file=sys.stderr)
    return status
