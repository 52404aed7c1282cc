"""`thresher plan`"""

import re
from dataclasses import fields
from decimal import Decimal
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from thresher.cli import options, output
from thresher.errors import ThresherError
from thresher.planner import EngineSettings, MemoryPlan, plan
from thresher.planner.estimate import GIB, gib
from thresher.planner.settings import LONGEST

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


def command(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face Hub, a folder or a config.json.")
    ],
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
) -> None:
    """Predict whether a model fits in vLLM, and how many tokens its KV cache will hold.

    Needs no GPU and no weights. Defaults are those of `vllm serve`.
    """
    flags = locals()
    result = plan(
        model,
        EngineSettings(**{field.name: flags[field.name] for field in fields(EngineSettings)}),
        gpu=gpu,
        gpu_memory=gpu_memory,
        gpu_memory_in_use=gpu_memory_in_use or 0,
        vllm_version=vllm_version,
        host_memory_share=host_memory_share,
        host_memory=host_memory,
        calibration=calibration,
        decode_screen=decode_screen,
        measured=dict(map(_measurement, measured or ())),
        want_concurrency=want_concurrency,
    )
    if as_json:
        output.print_json(result.to_json())
    else:
        _print(result)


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
