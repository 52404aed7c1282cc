"""Flags that several commands share. Those that vLLM has too carry its names."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from thresher.errors import ThresherError
from thresher.policy.rule import DecodeScreen


def token_count(text: str) -> int:
    """32768, 32K, 32k or 25.6k. As in vLLM, K is 1024 and k is 1000."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,3}(?=[km]))?)([kKmM]?)", str(text).strip())
    if not match or not float(match[1]):
        raise ThresherError(f"{text!r} is not a number of tokens, such as 32768 or 32K")
    return round(float(match[1]) * {"": 1, "k": 1000, "K": 1024, "m": 10**6, "M": 2**20}[match[2]])


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    HALF = "half"
    FLOAT32 = "float32"
    FLOAT = "float"


Model = Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")]
ModelAsInVllm = Annotated[
    str | None,
    typer.Argument(help="A name on the Hugging Face Hub, or a folder. --model names it too."),
]
CalibrationFile = Annotated[
    Path | None,
    typer.Option("--calibration", help="A calibration file. Default: the one in config.json."),
]
MaxKl = Annotated[
    float | None, typer.Option("--max-kl", help="Budget of KL from dense, in nats per token.")
]
TargetSparseRatio = Annotated[
    float | None,
    typer.Option("--target-sparse-ratio", help="Share of tiles to skip, in place of --max-kl."),
]
DecodeScreenFlag = Annotated[
    DecodeScreen | None,
    typer.Option(
        "--decode-screen",
        help="int2 and int4 screen decode from a small copy of the keys, for 7% or 14% more cache. "
        "Default: the calibration's or the rule's.",
    ),
]
PromptsFile = Annotated[
    Path | None,
    typer.Option(
        "--prompts-file",
        help="JSON Lines, JSON, CSV, Parquet, a prompt per line, or a folder of those and of "
        "documents. Default: built-in texts.",
    ),
]
PromptField = Annotated[
    str | None,
    typer.Option("--prompt-field", help="The field or column of --prompts-file to read."),
]
MaxModelLen = Annotated[
    int | None,
    typer.Option("--max-model-len", parser=token_count, metavar="TOKENS", help="Longest length."),
]
DecodeTokens = Annotated[
    int,
    typer.Option("--decode-tokens", min=0, max=1024, help="Decode steps per text and length."),
]
Texts = Annotated[
    int | None,
    typer.Option(
        "--texts", min=1, max=256, help="Texts per set. Default: 2 on a CPU, else 6 or more."
    ),
]
DtypeFlag = Annotated[Dtype, typer.Option("--dtype", help="Type of weights and activations.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that a model ships.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

VLLM_FLAGS_PASS: dict[str, object] = {
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}
"""A command's context. `-h` is no option in it, as it would match in `-cc.cudagraph_mode`."""


def vllm_words(context: typer.Context, model: str | None) -> list[str]:
    """What the command itself did not take. Its first word lands in `model`, whatever it is."""
    return context.args if model is None else [model, *context.args]
