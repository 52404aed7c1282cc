"""`thresher calibrate`"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from thresher.calibration.corpus import CHAT_TOKENS, Corpus, build_corpus
from thresher.calibration.forecast import Timed, forecasts
from thresher.calibration.resume import Resuming, progress_file
from thresher.calibration.selection import Selection, select
from thresher.cli import engines, options, ours, output, prompts
from thresher.cli.options import Dtype
from thresher.errors import ThresherError, first_line
from thresher.files import check_writable, write_json, write_text
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy
from thresher.policy.provenance import Provenance
from thresher.policy.record import DEFAULT_MAX_KL, Goal, Record
from thresher.policy.rule import RULES, default_rule, find_rule
from thresher.policy.speed import Speed
from thresher.report import table, verdict

CONTEXT = engines.CONTEXT

CPU_CHAT_TOKENS = 192
"""Fewer questions than on a GPU, since each token of an answer is a decode step to replay."""

CPU_TIGHTENED = 0.8
"""Each verification takes a CPU over a minute, so a length that fails one is given more room."""


def _show_texts(selection: Selection | None, corpus: Corpus | None, as_json: bool) -> None:
    """Without a `corpus`, the prompts were refused."""
    sides = {"tuning": corpus.tuning, "held_out": corpus.held_out} if corpus else {}
    sizes = {name: [len(s.tokens) for s in side if s.positions] for name, side in sides.items()}
    tokens = selection.prompt_tokens if selection else sizes["tuning"] + sizes["held_out"]
    result: dict[str, Any] = {
        "records": selection.prompts.records if selection else 0,
        "prompt_tokens": tokens,
        "distinct": len(selection.distinct if selection else tokens),
        "lengths": corpus.lengths if corpus else [],
        **{name: sizes.get(name, []) for name in ("tuning", "held_out")},
    }
    if as_json:
        return output.print_json(result)
    if selection:
        first = selection.prompts.entries[0]
        print(f"Records read: {result['records']}. At {first.where}: {first.prompt!a:.200}")
    print(
        f"{'Prompts' if selection else 'Built-in texts'} tokenized: {len(tokens)}, of "
        f"{min(tokens)} to {max(tokens)} tokens. Long enough and distinct: {result['distinct']}."
    )
    for key, label in ("lengths", "Lengths"), ("tuning", "To tune on"), ("held_out", "Held out"):
        if result[key]:
            print(f"{label}: {', '.join(map(str, result[key]))} tokens")


def _expected_speed(engine: object, policy: Policy, corpus: Corpus) -> Speed | None:
    """As much of it as could be measured."""
    if not isinstance(engine, Timed):
        output.note("The speed-up is predicted only with --engine vllm.")
        return None
    output.note("Timing the model with and without skipping.")
    texts, speed = [sample.tokens for sample in corpus.held_out if sample.positions], None
    try:
        for better in forecasts(engine, policy, texts, corpus.lengths):
            speed = better
    except Exception as error:  # whatever the engine raises, the calibration stands
        output.note(f"Timing stopped early: {first_line(error)}")
    return speed


def _print(model: str, policy: Policy, record: Record) -> None:
    print(f"{model}, {record.goal}, {policy.rule}, on held-out text:")
    output.print_quality(record.quality)
    for line in record.notes:
        print(line)
    if speed := record.speed:
        print(f"Expected speed-up over stock vLLM on {speed.device}:")
        output.print_table(*table.speed_table(speed))
        print(verdict.gain(speed))


def command(
    context: typer.Context,
    model: options.ModelAsInVllm = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    prompts_file: options.PromptsFile = None,
    prompt_field: options.PromptField = None,
    max_model_len: options.MaxModelLen = None,
    decode_tokens: options.DecodeTokens = 128,
    texts: options.Texts = None,
    out: Annotated[Path, typer.Option(help="The file to write; its report goes beside it.")] = Path(
        "thresher-calibration.json"
    ),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how the prompts are read and split, and stop.")
    ] = False,
    update_checkpoint_config: Annotated[
        bool, typer.Option("--update-checkpoint-config", help="Also store it in config.json.")
    ] = False,
    rule_name: Annotated[
        str | None,
        typer.Option(
            "--rule",
            metavar="|".join(RULES),
            help="Default: sampled. blasst is ModelOpt's rule and format.",
        ),
    ] = None,
    fit_logspace: Annotated[
        bool, typer.Option("--fit-logspace", help="Fit blasst's a and b to logarithms.")
    ] = False,
    decode_screen: options.DecodeScreenFlag = None,
    query_stride: Annotated[
        int | None,
        typer.Option(help="Queries to a voter: 32 or 16; if screened, the faster of 8 and 16."),
    ] = None,
    sweep: Annotated[
        bool | None,
        typer.Option(help="Also measure a tighter and two looser budgets. Default: on a GPU."),
    ] = None,
    predict: Annotated[
        bool | None, typer.Option(help="Time what a server will gain. Default: on a GPU.")
    ] = None,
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
    """Find thresholds for a model, and verify them on held-out text.

    The default goal is --max-kl 0.01, up to 32768 tokens on a GPU and 4096 on a CPU.

    It also takes vLLM's flags, such as --model, --config, --revision, --hf-overrides, --tokenizer,
    --chat-template and --quantization.
    """
    goal = Goal.if_any(max_kl, target_sparse_ratio) or Goal(DEFAULT_MAX_KL)
    rule = default_rule(query_stride, decode_screen) if rule_name is None else find_rule(rule_name)
    rule = rule.with_settings(query_stride, decode_screen)
    check_writable(out, ours.is_calibration)
    page, progress = out.with_suffix(".html"), progress_file(out)
    if out.name == "config.json" or out == page:
        raise ThresherError(f"--out {out} would replace a config or the report")
    check_writable(page, ours.is_page)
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
    record = Record(model, config.attention, goal)
    config_path = checkpoint.writable_config(model, rule) if update_checkpoint_config else None
    engines.check_length(max_model_len or config.max_len, config)

    gpu, max_len = engines.on_gpu(), max_model_len or engines.default_length(config)
    read = prompts.read(prompts_file, prompt_field, max_len)
    tokenizer = choice.tokenizer()
    shifts = 4 if gpu and goal.max_kl is None else 0
    by_time = gpu and goal.max_kl and not query_stride and not rule.clusters
    count = texts or engines.default_texts(goal)
    selection, corpus = select(read, tokenizer, max_len, 3 * count) if read else None, None
    try:
        sizes = max_len, decode_tokens, count, shifts, CHAT_TOKENS if gpu else CPU_CHAT_TOKENS
        corpus = build_corpus(tokenizer, selection, *sizes)
    finally:
        if dry_run and (selection or corpus):
            _show_texts(selection, corpus, as_json)
    if dry_run:
        return
    del read, selection  # a sample of a large log takes memory
    if corpus.lengths[-1] < max_len:
        output.note(f"The prompts reach {corpus.lengths[-1]} tokens, so calibration stops there.")

    from thresher.calibration.calibrate import SWEEP, TIGHTENED, calibrate
    from thresher.report.page import calibration_page

    def store(policy: Policy) -> None:
        write_json(out, policy.to_json())
        progress.unlink(missing_ok=True)
        if config_path:
            checkpoint.store(config_path, policy)

    with choice.start(corpus.lengths[-1], rule.decode_screen) as started:
        setup = choice.setup()
        source = prompts_file.resolve().name if prompts_file else "built-in"
        job = (
            setup,
            config,
            repr(choice.settings),
            rule.decode_screen,
            type(started).__name__,
            gpu,
            corpus,
        )
        with Resuming(started, progress, job) as running:
            if running.resumed:
                output.note(f"Resuming from {progress}.")
            policy = calibrate(
                running,
                corpus.answered(running, output.track),
                replace(record, provenance=Provenance(setup, source, corpus.hashes)),
                rule=rule,
                fit_logspace=fit_logspace,
                strides=rule.strides if by_time else (),
                rounds=3 if gpu else 2,
                tightened=TIGHTENED if gpu else CPU_TIGHTENED,
                sweep=SWEEP if (gpu if sweep is None else sweep) else (),
                track=output.track,
            )
        store(policy)
        result = policy.record or record
        if gpu if predict is None else predict:
            result = replace(result, speed=_expected_speed(started, policy, corpus))
            store(policy := replace(policy, record=result))
        write_text(page, calibration_page(policy))

    own = "--calibration", str(out), "--max-model-len", str(corpus.lengths[-1])
    serve = shlex.join(["thresher", "serve", model, *choice.serve_flags, *own])
    if as_json:
        fields = {key: result.to_json()[key] for key in ("model", "goal", "notes")}
        quality = [row.to_json() for row in result.quality]
        output.print_json(
            {
                "calibration": str(out),
                "report": str(page),
                "rule": rule.name,
                **fields,
                "quality": quality,
                "expected_speed": result.speed and result.speed.to_json(),
                "serve": serve,
            }
        )
        return
    _print(model, policy, result)
    print(f"Wrote {out} and {page}" + (f", and updated {config_path}" if config_path else ""))
    print(f"Serve it with: {serve}")
