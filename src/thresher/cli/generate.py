"""`thresher generate`"""

from typing import Annotated

import typer

from thresher.calibration.prompts.reading import Entry
from thresher.cli import engines, options, output, prompts
from thresher.cli.options import Dtype
from thresher.errors import ThresherError
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.record import Goal
from thresher.policy.rule import Phase
from thresher.validation import named


def command(
    model: options.Model,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    prompts_file: options.PromptsFile = None,
    prompt_field: options.PromptField = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each text as a user's chat message.")
    ] = False,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", "--max-new-tokens", min=1, help="Tokens to add.")
    ] = 64,
    calibration: options.CalibrationFile = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    dtype: options.DtypeFlag = Dtype.AUTO,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Continue prompts greedily in transformers, with skipping on."""
    goal = Goal.if_any(max_kl, target_sparse_ratio)
    if bool(prompt) == bool(prompts_file):
        raise ThresherError("give either --prompt or --prompts-file")
    read = prompts.read(prompts_file, prompt_field, None)
    entries = read.entries if read else [Entry(prompt or "", "--prompt")]
    config = load_config(model)
    policy = checkpoint.for_model(model, config.document, config.attention, calibration, goal)
    tokenizer = engines.load_tokenizer(model, trust_remote_code)
    encoded = []
    for given, where, _ in entries:
        with named(where):
            own = [{"role": "user", "content": given}] if chat and isinstance(given, str) else given
            encoded.append(tokenizer.encode_prompt(own))
    if (longest := max(map(len, encoded))) + max_tokens > config.max_len:
        raise ThresherError(
            f"a prompt of {longest} tokens and {max_tokens} more do not fit the {config.max_len} "
            f"that {model} takes"
        )

    import torch

    from thresher.integrations.transformers import attach
    from thresher.integrations.transformers_engine import load_model

    loaded, results = load_model(config, dtype, trust_remote_code), []
    for tokens in encoded:
        stats, ids = attach(loaded, policy).stats, torch.tensor([tokens], device=loaded.device)
        whole = loaded.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        text = tokenizer.decode(whole[0, len(tokens) :].tolist())
        skipped = {f"{phase}_sparsity": stats.sparsity_of(phase) for phase in Phase}
        results.append({"text": text, "prompt_tokens": len(tokens), **skipped})
        if not as_json:
            print(text, flush=True)
            shares = " and ".join(f"{stats.sparsity_of(phase):.0%} of {phase}" for phase in Phase)
            output.note(f"{len(tokens)} prompt tokens; skipped {shares} tiles.")
    if as_json:
        output.print_json({"model": model, "completions": results})
