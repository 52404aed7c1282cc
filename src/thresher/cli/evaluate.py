"""`thresher eval`"""

from collections.abc import Sequence
from typing import Annotated

import typer

from thresher.calibration import evaluate, tasks
from thresher.calibration.corpus import lengths_up_to
from thresher.calibration.coverage import not_verified
from thresher.calibration.selection import Selection, select
from thresher.calibration.texts import Split, Text, Tokenizer, builtin
from thresher.cli import engines, evaluate_server, options, output, prompts
from thresher.cli.options import Dtype
from thresher.errors import ThresherError
from thresher.integrations.vllm import flags
from thresher.integrations.vllm.client import Client
from thresher.policy import checkpoint
from thresher.policy.record import Goal
from thresher.report import table

CONTEXT = engines.CONTEXT

MAX_KINDS = 32
"""Without --texts, up to so many of a folder's files and subfolders get a text each."""

WITH_URL = (
    *("model", "url", "api_key", "calibration", "max_kl", "check", "as_json"),
    *("prompts_file", "prompt_field", "lengths", "max_model_len", "texts", "decode_tokens"),
)
"""The other flags concern an engine that the command starts itself."""


def _served_model(context: typer.Context, model: str | None) -> str | None:
    """Raises for a flag that `--url` has no use for."""
    words = list(options.vllm_words(context, model))
    model = flags.take_model(words)
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE" and parameter.name not in WITH_URL:
            words.append(parameter.opts[0])
    if words:
        raise ThresherError(f"leave out {words[0]}: --url measures the server as it runs")
    return model


def _own_texts(
    selection: Selection,
    wanted: list[int],
    insist: bool,
    count: int,
    tokenizer: Tokenizer,
    decode_tokens: int,
) -> dict[int, list[Text]]:
    """By length. Those that the prompts lack are left out, unless the user `insist`s on them."""
    selection.check_long(1)
    if insist and (longest := max(selection.prompt_tokens)) < wanted[-1]:
        raise ThresherError(f"the longest prompt has {longest} tokens, not {wanted[-1]}")
    if not insist and selection.distinct:
        longest = len(selection.distinct[0].tokens)
        wanted = wanted if longest >= wanted[-1] else lengths_up_to(longest)
    texts = {n: evaluate.own_texts(selection, n, count, tokenizer, decode_tokens) for n in wanted}
    lacking = [length for length, own in texts.items() if not own]
    if lacking == wanted or (lacking and insist):
        raise ThresherError(
            f"no distinct text of {lacking[0]} tokens is left: the prompts repeat each other or "
            "those that were calibrated on; pass others"
        )
    return {length: own for length, own in texts.items() if own}


def _print(results: Sequence[evaluate.Evaluation], budget: float | None) -> None:
    tables = (
        ((*table.HEADERS, ""), [table.length_rows(result, budget) for result in results]),
        (table.KIND_HEADERS, [table.kind_rows(result, budget) for result in results]),
        (table.TASK_HEADERS, [table.task_rows(result) for result in results]),
        (table.GENERATION_HEADERS, [table.generation_rows(result, budget) for result in results]),
    )
    for headers, by_length in tables:
        if rows := [row for own in by_length for row in own]:
            output.print_table(headers, rows)
    floor = " The floor is dense against dense, which differ by rounding." * bool(results[0].floor)
    print(f"± is one standard error.{floor}")


def command(
    context: typer.Context,
    model: options.ModelAsInVllm = None,
    url: Annotated[
        str | None, typer.Option(help="Measure this running server, and load no model.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", help="For --url.")] = None,
    calibration: options.CalibrationFile = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    decode_screen: options.DecodeScreenFlag = None,
    lengths: Annotated[
        str | None, typer.Option(help="Such as 8K,32K. Default: those calibrated.")
    ] = None,
    max_model_len: options.MaxModelLen = None,
    prompts_file: options.PromptsFile = None,
    prompt_field: options.PromptField = None,
    decode_tokens: options.DecodeTokens = 128,
    texts: options.Texts = None,
    questions: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Per length. Default: 96 on a GPU, else 24."),
    ] = None,
    task_names: Annotated[
        str | None,
        typer.Option(
            "--tasks",
            help=f"Of {', '.join(tasks.TASKS)}, which are the default, and "
            f"{tasks.LONG_GENERATION}; or all.",
        ),
    ] = None,
    floor: Annotated[bool, typer.Option(help="Also compare dense with dense.")] = True,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if a row is over the budget of KL.")
    ] = False,
    dtype: options.DtypeFlag = Dtype.AUTO,
    trust_remote_code: options.TrustRemoteCode = False,
    engine: engines.EngineFlag = engines.EngineName.AUTO,
    tensor_parallel_size: engines.TensorParallelSize = None,
    pipeline_parallel_size: engines.PipelineParallelSize = None,
    gpu_memory_utilization: engines.GpuMemoryUtilization = None,
    kv_cache_dtype: engines.KvCacheDtype = None,
    attention_backend: engines.AttentionBackend = None,
    engine_kwargs: engines.EngineKwargs = None,
    as_json: options.Json = False,
) -> None:
    """Compare sparse with dense by length: KL on text and on answers, and scores on tasks.

    It also takes vLLM's flags, such as --model, --config, --revision, --hf-overrides, --tokenizer,
    --chat-template and --quantization.
    """
    wanted = sorted({options.token_count(part) for part in lengths.split(",")}) if lengths else []
    if url is not None:
        client = Client(url, _served_model(context, model), api_key)
        asked = evaluate_server.Wanted(
            prompts_file, prompt_field, wanted, max_model_len, texts, decode_tokens
        )
        return evaluate_server.run(client, asked, calibration, max_kl, check=check, as_json=as_json)
    goal = Goal.if_any(max_kl, target_sparse_ratio)
    chosen = tasks.parse_tasks("default" if task_names is None else task_names)
    choice = engines.EngineChoice.of(
        context,
        model,
        engine,
        engine_kwargs,
        max_model_len,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_dtype=kv_cache_dtype,
        attention_backend=attention_backend,
    )
    config, model, max_model_len = choice.config, choice.config.name, choice.max_model_len
    policy = checkpoint.for_model(
        model, config.document, config.attention, calibration, goal, decode_screen
    )
    budget = policy.record.goal.max_kl if policy.record else None
    if check and budget is None:
        raise ThresherError("--check needs a budget of KL, and this calibration has none")
    wanted = wanted or lengths_up_to(max_model_len or engines.default_length(config, policy))
    for length in wanted:
        engines.check_length(length, config)

    read = prompts.read(prompts_file, prompt_field, wanted[-1])
    tokenizer, count = choice.tokenizer(), engines.default_texts()
    if read is None:
        by_length = {n: builtin(tokenizer, Split.EVALUATION, n, texts or count) for n in wanted}
    else:
        kinds = sorted({entry.kind for entry in read.entries})
        count = texts or max(count, min(len(kinds), MAX_KINDS))
        provenance = policy.record.provenance if policy.record else None
        seen = provenance.text_hashes if provenance else None
        selection = select(read, tokenizer, wanted[-1], 2 * count, seen)
        by_length = _own_texts(selection, wanted, bool(lengths), count, tokenizer, decode_tokens)
        found = {text.kind for text in by_length[max(by_length)]}
        if len(kinds) <= count and (lacking := [kind for kind in kinds if kind not in found]):
            output.note(f"Too short for {max(by_length)} tokens, or seen: {', '.join(lacking)}.")
    longest = max(by_length)
    if tasks.LONG_GENERATION in chosen and longest < 2 * evaluate.GENERATED_TOKENS:
        raise ThresherError(
            f"{tasks.LONG_GENERATION} needs a length of {2 * evaluate.GENERATED_TOKENS} tokens"
        )
    if questions is None:
        one_round = tasks.BATCH * sum(task not in tasks.UNMARKED for task in chosen)
        questions = max(96 if engines.on_gpu() else 24, one_round if task_names else 0)

    with choice.start(longest, policy.rule.decode_screen) as running:
        differences = not_verified(policy, choice.setup(), longest)
        for difference in differences:
            output.note(f"Beyond the calibration: {difference}.")
        results = [
            evaluate.evaluate(
                running,
                policy,
                tokenizer,
                own,
                length,
                decode_tokens=decode_tokens,
                questions=questions,
                tasks=[t for t in chosen if t != tasks.LONG_GENERATION or length == longest],
                floor=floor,
                track=output.track,
            )
            for length, own in by_length.items()
        ]
    if as_json:
        rows = [result.to_json() | {"over_budget": result.over(budget)} for result in results]
        fields = {"max_kl": budget, "not_verified": differences, "quality": rows}
        output.print_json({"model": model, **fields})
    else:
        print(f"{model}, {policy}:")
        _print(results, budget)
    if check and (over := [str(r.quality.length) for r in results if r.over(budget)]):
        raise ThresherError(f"KL is over the budget of {budget:g} at {', '.join(over)} tokens")
