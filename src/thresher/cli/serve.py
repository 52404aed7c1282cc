"""`thresher serve`"""

import os
from typing import Annotated

import typer

from thresher.cli import options, output
from thresher.integrations.vllm import flags
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serve import (
    DSA_MODELS,
    backend_flag,
    stock_server,
    thresher_server,
    with_graphs,
)

CONTEXT = options.VLLM_FLAGS_PASS | {"allow_extra_args": True}


def command(
    context: typer.Context,
    model: options.ModelAsInVllm = None,
    calibration: options.CalibrationFile = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    decode_screen: options.DecodeScreenFlag = None,
    race: Annotated[
        bool, typer.Option(help="Leave to vLLM's kernel the steps in which it is the faster.")
    ] = True,
) -> None:
    """Run `vllm serve` with skipping on, or with our DSA kernels.

    Flags not listed here go to vLLM, such as --model, --config, -tp, --revision, --hf-overrides,
    --tokenizer, --chat-template and --quantization.

    --max-kl or --target-sparse-ratio picks another point of the calibration's curve.
    """
    given = flags.read(options.vllm_words(context, model))
    model, words, config = given.model, given.words, flags.config_of(given.model, given.settings)
    if config.document.get("model_type") in DSA_MODELS and not backend_flag(words):
        if (calibration, max_kl, target_sparse_ratio) != (None,) * 3:
            output.note(f"Thresher: {model} chooses its own keys (DSA) and uses no calibration.")
        arguments, environment = thresher_server(model, words, Options(dsa=True))
    elif config.selects_keys or config.uses_mla:
        kind = "the model's own sparse attention" if config.selects_keys else "MLA"
        output.note(f"Thresher: all layers of {model} run on vLLM's own kernel ({kind}).")
        arguments, environment = stock_server(model, words)
    else:
        path = str(calibration.absolute()) if calibration else None
        settings = Options(
            path, max_kl, target_sparse_ratio, decode_screen=decode_screen, race=race
        )
        settings.policy(config)  # bad input fails here, not minutes later in a worker
        arguments, environment = thresher_server(model, with_graphs(config, words), settings)
    os.execve(arguments[0], arguments, environment)
