"""`thresher eval`"""

from dataclasses import asdict
from typing import Annotated

import typer

from thresher.calibration.corpus import encode_prompts, lengths_up_to
from thresher.calibration.texts import Split, builtin_texts, cut, read_prompts
from thresher.cli import engines, options, output
from thresher.cli.options import Dtype
from thresher.errors import ThresherError
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.record import Goal
from thresher.report.table import recall_cell


def command(
    model: options.Model,
    calibration: options.CalibrationFile = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    decode_screen: options.DecodeScreenFlag = None,
    lengths: Annotated[
        str | None, typer.Option(help="Such as 8K,32K. Default: those calibrated.")
    ] = None,
    max_model_len: options.MaxModelLen = None,
    prompts_file: options.PromptsFile = None,
    decode_tokens: options.DecodeTokens = 128,
    texts: options.Texts = None,
    questions: Annotated[
        int | None,
        typer.Option(min=0, max=10_000, help="Per length. Default: 96 on a GPU, else 24."),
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
    """Compare sparse with dense by length: KL, perplexity, agreement and decoded retrieval."""
    goal = Goal.if_any(max_kl, target_sparse_ratio)
    prompts = read_prompts(prompts_file) if prompts_file else None
    config = load_config(model)
    policy = checkpoint.for_model(
        model, config.document, config.attention, calibration, goal, decode_screen
    )
    arguments = engines.vllm_arguments(
        engine_kwargs,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_dtype=kv_cache_dtype,
        attention_backend=attention_backend,
    )
    choice = engines.EngineChoice(
        config, engine, dtype, trust_remote_code, arguments, policy.rule.decode_screen
    )
    if lengths:
        wanted = sorted({options.token_count(part) for part in lengths.split(",")})
    else:
        wanted = lengths_up_to(max_model_len or engines.default_length(config, policy))
    for length in wanted:
        engines.check_length(length, config)

    gpu, tokenizer = engines.on_gpu(), engines.load_tokenizer(model, trust_remote_code)
    count = texts or engines.default_texts()
    if prompts is None:
        by_length = {n: builtin_texts(tokenizer, Split.EVALUATION, n, count) for n in wanted}
    else:
        encoded = encode_prompts(prompts, tokenizer, needed=1)
        longest = max(map(len, encoded))
        if lengths and longest < wanted[-1]:
            raise ThresherError(f"the longest prompt has {longest} tokens, not {wanted[-1]}")
        wanted = wanted if longest >= wanted[-1] else lengths_up_to(longest)
        by_length = {n: cut(encoded, n, n)[:count] for n in wanted}

    from thresher.calibration.evaluate import evaluate

    with choice.start(wanted[-1]) as running:
        results = [
            evaluate(
                running,
                policy,
                tokenizer,
                by_length[length],
                length,
                decode_tokens=decode_tokens,
                questions=(96 if gpu else 24) if questions is None else questions,
                track=output.track,
            )
            for length in wanted
        ]
    if as_json:
        rows = [asdict(result.quality) | {"tasks": result.tasks} for result in results]
        output.print_json({"model": model, "quality": rows})
        return
    print(f"{model}, {policy}:")
    output.print_quality(result.quality for result in results)
    if results[0].tasks:
        output.print_table(
            ["tokens", *(task.replace("_", " ") for task in results[0].tasks)],
            (
                [str(result.quality.length)]
                + [
                    recall_cell(t["recall"], t["dense_recall"], t["questions"])
                    for t in result.tasks.values()
                ]
                for result in results
            ),
        )
