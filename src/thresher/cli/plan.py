"""`thresher plan`"""

import re
from dataclasses import fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from thresher.cli import options, output
from thresher.errors import ThresherError
from thresher.planner import EngineSettings, MemoryPlan, flags, plan, serve_line
from thresher.planner.estimate import GIB, gib
from thresher.planner.settings import LONGEST, OBJECTS, flag

CONTEXT = options.VLLM_FLAGS_PASS

BAR_WIDTH = 60
PARTS = {
    "weights_bytes": ("weights", "█", "blue"),
    "activations_bytes": ("activation peak", "▓", "yellow"),
    "overhead_bytes": ("other overhead", "#", "red"),
    "graphs_bytes": ("CUDA graphs", "=", "magenta"),
    "workspace_bytes": ("Thresher's workspace", "+", "cyan"),
    "kv_cache_bytes": ("KV cache", "▒", "green"),
}


def byte_count(text: str, bare: int | None = None) -> int:
    """80GiB, 80 GB or 80G. As in vLLM, a lone G is 2^30 and a lone g is 10^9.

    A number without a unit counts `bare` bytes each. By default a small one means GiB.
    """
    match = re.fullmatch(
        r"(\d{1,16}(?:\.\d{1,16})?(?:e\+?\d\d?)?) ?(?:([kmgt])(i?b|i)?|(b))?",
        str(text).strip(),
        re.I,
    )
    if not match:
        raise ThresherError(f"{text!r} is not a size of zero or more, such as 80GiB or 500MB")
    amount, prefix, rest = Decimal(match[1]), match[2], (match[3] or "").lower()
    if prefix:
        base = 1024 if rest.startswith("i") or (not rest and prefix.isupper()) else 1000
        return int(amount * base ** (1 + "kmgt".index(prefix.lower())))
    if match[4] or bare:
        return int(amount * (1 if match[4] else bare or 1))
    if 4096 < amount < 1 << 24:
        raise ThresherError(f"the size {text} needs a unit, such as MiB")
    return int(amount * (GIB if amount <= 4096 else 1))


def _length(text: str) -> int:
    return LONGEST if text.strip().lower() in ("auto", "-1") else options.token_count(text)


def _measurement(text: str) -> tuple[str, int]:
    part, separator, size = text.partition("=")
    if not separator:
        raise ThresherError(f"--measured takes PART=SIZE, such as weights=5.2GiB; got {text!r}")
    return part.strip().lower(), byte_count(size)


def _vllm(*names: str, help: str, panel: str = "vLLM's flags", **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


def _switch(help: str) -> Any:
    """Apart from the rest, whose names its second one would crowd out."""
    return _vllm(help=help, panel="vLLM's switches")


def _size(help: str) -> Any:
    return typer.Option(parser=byte_count, metavar="SIZE", help=help, show_default=False)


def _tokens(help: str, parser: Any = options.token_count) -> Any:
    return _vllm(help=help, parser=parser, metavar="TOKENS")


def _object(*names: str, help: str) -> Any:
    return _vllm(*names, help=help, metavar="JSON")


def command(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            show_default=False,
            help="A name on the Hugging Face Hub, a folder, a config.json, or a whole "
            "`vllm serve` command.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of flags, as `vllm serve --config` takes.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="Such as H100 or a100-40gb. Default: the local GPU.")
    ] = None,
    gpu_memory: Annotated[
        int | None, _size("A GPU's memory as CUDA reports it, such as 79.2GiB.")
    ] = None,
    gpu_memory_in_use: Annotated[
        int | None, _size("What other processes hold of each GPU.")
    ] = None,
    vllm_version: Annotated[
        str | None, typer.Option(help="Default: the installed one, or else 0.26.")
    ] = None,
    want_concurrency: Annotated[
        int | None,
        typer.Option(help="List the smallest layouts that hold this many full requests."),
    ] = None,
    host_memory_share: Annotated[
        float | None, typer.Option(help="Share of host memory for CPU pages, such as 0.25.")
    ] = None,
    host_memory: Annotated[int | None, _size("Default: this machine's.")] = None,
    measured: Annotated[
        list[str] | None,
        typer.Option(metavar="PART=SIZE", help="A figure from vLLM's log, such as weights=5.2GiB."),
    ] = None,
    calibration: options.CalibrationFile = None,
    decode_screen: options.DecodeScreenFlag = None,
    as_json: options.Json = False,
    tensor_parallel_size: Annotated[
        int, _vllm("--tensor-parallel-size", "-tp", help="GPUs that share each layer.")
    ] = 1,
    pipeline_parallel_size: Annotated[
        int, _vllm("--pipeline-parallel-size", "-pp", help="Stages of layers.")
    ] = 1,
    decode_context_parallel_size: Annotated[
        int,
        _vllm("--decode-context-parallel-size", "-dcp", help="GPUs that share a request's tokens."),
    ] = 1,
    data_parallel_size: Annotated[
        int, _vllm("--data-parallel-size", "-dp", help="Replicas, each with its own cache.")
    ] = 1,
    enable_expert_parallel: Annotated[
        bool, _vllm("--enable-expert-parallel", "-ep", help="Give each GPU whole experts.")
    ] = False,
    dtype: Annotated[str, _vllm(help="Type of weights and activations.")] = "auto",
    kv_cache_dtype: Annotated[str, _vllm(help="Type of the cache, such as fp8.")] = "auto",
    block_size: Annotated[int | None, _vllm(help="Tokens per page.")] = None,
    max_model_len: Annotated[
        int | None, _tokens("Longest length, such as 128K, or auto.", _length)
    ] = None,
    max_num_batched_tokens: Annotated[int | None, _tokens("Tokens per batch.")] = None,
    max_num_seqs: Annotated[int | None, _vllm(help="Requests per batch.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, _vllm(help="Share of each GPU that vLLM may use.")
    ] = None,
    kv_cache_memory_bytes: Annotated[
        int | None,
        _vllm(
            help="The cache's size, taken as given.",
            parser=lambda text: byte_count(text, 1),
            metavar="SIZE",
        ),
    ] = None,
    kv_offloading_size: Annotated[
        float | None,
        _vllm(
            help="Host memory for CPU pages, over all ranks.",
            parser=lambda text: byte_count(text, GIB) / GIB,
            metavar="GIB",
        ),
    ] = None,
    enforce_eager: Annotated[
        bool, _vllm("--enforce-eager", help="No compiling and no CUDA graphs.")
    ] = False,
    enable_prefix_caching: Annotated[bool | None, _switch("Of hybrids.")] = None,
    enable_chunked_prefill: Annotated[bool | None, _switch("Default: on.")] = None,
    language_model_only: Annotated[
        bool, _vllm("--language-model-only", help="Leave out the vision tower.")
    ] = False,
    revision: Annotated[str | None, _vllm(help="A branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[
        bool, _vllm("--trust-remote-code", help="Let vLLM run an unknown model's own code.")
    ] = False,
    hf_overrides: Annotated[str | None, _object(help="Changes to config.json.")] = None,
    quantization: Annotated[
        str | None, _vllm("--quantization", "-q", help="Quantize on loading, such as fp8.")
    ] = None,
    cpu_offload_gb: Annotated[
        float | None, _vllm(help="GiB of each GPU's weights to keep on the host.")
    ] = None,
    speculative_config: Annotated[str | None, _object(help="The draft's method and size.")] = None,
    enable_lora: Annotated[
        bool, _vllm("--enable-lora", help="Reserve slots for adapters.")
    ] = False,
    max_loras: Annotated[int, _vllm(help="Adapters per batch.")] = 1,
    max_lora_rank: Annotated[int, _vllm(help="Largest rank of an adapter.")] = 16,
    fully_sharded_loras: Annotated[
        bool, _vllm("--fully-sharded-loras", help="Divide both halves of each adapter.")
    ] = False,
    mamba_cache_dtype: Annotated[str, _vllm(help="Type of a hybrid's states.")] = "auto",
    mamba_ssm_cache_dtype: Annotated[str, _vllm(help="Type of the SSM's state alone.")] = "auto",
    mamba_cache_mode: Annotated[
        str, _vllm(help="States kept for prefixes: align or all.")
    ] = "none",
    limit_mm_per_prompt: Annotated[
        str | None, _object(help="Images and videos per request.")
    ] = None,
    mm_processor_kwargs: Annotated[str | None, _object(help="Of these, max_pixels counts.")] = None,
    mm_encoder_tp_mode: Annotated[
        str, _vllm(help="With data, each GPU has the tower.")
    ] = "weights",
    skip_mm_profiling: Annotated[
        bool, _vllm("--skip-mm-profiling", help="Reserve nothing for encoding images.")
    ] = False,
    num_gpu_blocks_override: Annotated[int | None, _vllm(help="Pages, taken as given.")] = None,
    disable_hybrid_kv_cache_manager: Annotated[
        bool, _vllm("--disable-hybrid-kv-cache-manager", help="Keep all tokens in every layer.")
    ] = False,
    async_scheduling: Annotated[bool | None, _switch("Default: on.")] = None,
    max_cudagraph_capture_size: Annotated[int | None, _tokens("Largest graph.")] = None,
    compilation_config: Annotated[
        str | None, _object(help="Its mode, cudagraph_mode and capture sizes count.")
    ] = None,
) -> None:
    """Predict whether a model fits in vLLM, and how many tokens its KV cache will hold.

    Needs no GPU and no weights. Defaults are those of `vllm serve`. Its other flags are passed
    over, and a note names those that may change the memory.
    """
    if "-h" in (words or ()):
        print(context.get_help())
        return
    line = serve_line.read(words or (), _takes_value(context), config)
    if line.model is None:
        raise typer.BadParameter("a model or a `vllm serve` command is needed", param_hint="MODEL")
    given = _merged(context, line)
    result = plan(
        line.model,
        EngineSettings(**{field.name: given[field.name] for field in fields(EngineSettings)}),
        gpu=given["gpu"],
        gpu_memory=given["gpu_memory"],
        gpu_memory_in_use=given["gpu_memory_in_use"] or 0,
        vllm_version=given["vllm_version"],
        host_memory_share=given["host_memory_share"],
        host_memory=given["host_memory"],
        calibration=given["calibration"],
        decode_screen=given["decode_screen"],
        measured=dict(map(_measurement, given["measured"] or ())),
        want_concurrency=given["want_concurrency"],
        other_flags=line.passed_on,
    )
    more = *flags.notes(line.in_file), *flags.variable_notes(line.variables)
    result = replace(result, notes=[*result.notes, *more])
    if given["as_json"]:
        output.print_json(result.to_json())
    else:
        _print(result)


def _takes_value(context: typer.Context) -> dict[str, bool]:
    """For each spelling of each of this command's flags."""
    return {
        name: not getattr(option, "is_flag", False)
        for option in context.command.params
        for name in (*option.opts, *option.secondary_opts)
        if name.startswith("-") and name != "--config"
    }


def _merged(context: typer.Context, line: serve_line.ServeLine) -> dict[str, Any]:
    """Each flag's value. One that is given beside a pasted command or a file replaces theirs."""
    given = context.command.make_context("plan", line.known, parent=context.parent).params
    for name, value in context.params.items():
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            given[name] = value
    for name in OBJECTS:
        own = serve_line.read_object(flag(name), given[name]) if given[name] else {}
        given[name] = line.objects.get(name, {}) | own
    return given


def _bar(result: MemoryPlan) -> Text:
    """A part that is there at all gets at least one cell. Past the GPU's end, the bar goes on."""
    sizes = {key: getattr(result, key) for key in PARTS}
    total = result.gpu_memory_bytes or sum(sizes.values())
    cell = max(total, sum(sizes.values())) / BAR_WIDTH
    cells = {key: max(round(size / cell), size > 0) for key, size in sizes.items()}
    cells[max(cells, key=cells.__getitem__)] -= max(sum(cells.values()) - BAR_WIDTH, 0)
    bar = Text.assemble(*((PARTS[key][1] * count, PARTS[key][2]) for key, count in cells.items()))
    bar.append("·" * (BAR_WIDTH - len(bar)), "dim")
    end = round(total / cell)
    return Text.assemble("[", bar[:end], "]", bar[end:])


def _print(result: MemoryPlan) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def row(label: str, key: str, show: Any = "{:,}".format, remark: str = "") -> list[str]:
        ends = result.ranges.get(key)
        certainty = " to ".join(map(show, ends)) if ends else "exact"
        return [label, show(getattr(result, key)), certainty, remark]

    device = result.gpu or "GPU"
    if result.gpu_memory_bytes:
        device += f" with {gib(result.gpu_memory_bytes)}"
    console.print(f"{result.model} on {result.gpus} x {device}, vLLM {result.vllm_version}")
    console.print(
        f"Requests of {result.max_model_len:,} tokens; batches of "
        f"{result.max_num_batched_tokens:,} tokens and {result.max_num_seqs:,} requests\n"
    )
    console.print(_bar(result))
    remarks = {
        "weights_bytes": f"source: {result.weights_source}",
        "graphs_bytes": "" if result.graphs_in_budget else "outside vLLM's budget",
        "kv_cache_bytes": f"at utilization {share:g}"
        if (share := result.gpu_memory_utilization)
        else "as given",
    }
    rows = [
        row(f"{mark} {label}", key, gib, remarks.get(key, ""))
        for key, (label, mark, _) in PARTS.items()
        if getattr(result, key) or key == "kv_cache_bytes"
    ]
    rows += [
        [],
        row("KV bytes per token", "kv_bytes_per_token"),
        row("pages per request", "blocks_per_request"),
        row("GPU pages", "gpu_blocks", remark=f"vLLM's blocks, of {result.block_size} tokens"),
        row("CPU pages", "cpu_blocks"),
        row("KV tokens", "kv_tokens", remark="as vLLM logs them"),
    ]
    if abs(result.request_tokens - result.block_tokens) > result.kv_tokens / 100:
        rows.append(row("  in full requests", "request_tokens"))
        rows.append(row("  in a group's pages", "block_tokens"))
    rows.append(row("concurrent requests", "max_concurrency", "{:,.2f}".format))
    rows.append(row("longest context", "longest_context"))
    output.print_table(["per GPU", "", "range of estimate", ""], rows)

    console.print(f"Fits: {result.command}" if result.fits else f"Does not fit: {result.problem}.")
    if result.fixes:
        console.print("Any one of these makes it fit:", *result.fixes, sep="\n  ")
    for layout in result.layouts or ():
        console.print(f"\n{layout.gpus} x {device}: {layout.max_concurrency:,.2f} requests in all")
        console.print(f"  {layout.command}")
    for note in result.notes:
        console.print(f"\nNote: {note}")
