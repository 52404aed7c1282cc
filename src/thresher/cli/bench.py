"""`thresher bench`"""

import shlex
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from thresher.bench.serving import DECODE_TOKENS, STEADY_S, Kind
from thresher.calibration.selection import select
from thresher.calibration.texts import Split, Tokenizer, builtin_texts
from thresher.cli import bench_dsa, bench_serve, engines, options, ours, output, prompts
from thresher.errors import ThresherError
from thresher.files import check_writable, write_text
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options
from thresher.models.config import ModelConfig, load_config
from thresher.policy.calibration import Calibration
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import SAMPLED, SCREENED, find_rule


def _texts(
    path: Path | None, field: str | None, tokenizer: Tokenizer, length: int, count: int
) -> list[list[int]]:
    """Up to `count` texts of `length` tokens."""
    if (read := prompts.read(path, field, length)) is None:
        return builtin_texts(tokenizer, Split.EVALUATION, length, count)
    pieces = select(read, tokenizer, length, 2 * count).pieces(length, length, count, room=0)
    if not pieces:
        raise ThresherError(f"{path} has no distinct text of {length} tokens; lower --length")
    return [piece.tokens for piece in pieces]


def _planted(
    modelopt: bool, rule: str | None, portable: bool, fp8: bool, drafts: int, /, **shape: int
) -> list[Any]:
    import torch

    from thresher.bench.planted import Variant, bench_planted

    device = torch.device("cuda" if engines.on_gpu() else "cpu")
    if (modelopt or portable) and device.type != "cuda":
        raise ThresherError(f"{'--modelopt' if modelopt else '--portable'} needs a GPU")
    if portable and fp8:
        raise ThresherError("--portable is timed beside FlashAttention 2, which takes no --fp8")
    variant = None
    if rule or portable or fp8 or drafts:
        chosen = find_rule(rule) if rule else SCREENED if portable else SAMPLED
        variant = Variant(chosen, "triton" if portable else None, fp8, drafts)
    return list(bench_planted(device, output.track, modelopt, variant, **shape))


def _real(
    config: ModelConfig, policy: Policy, text: list[int], page_size: int, trust: bool
) -> list[Any]:
    from thresher.bench.real import bench_real
    from thresher.integrations.transformers_engine import TransformersEngine

    return bench_real(TransformersEngine(config, trust_remote_code=trust), policy, text, page_size)


def _contenders(policies: list[Policy], peers: bool, length: int) -> list[Any]:
    from thresher.bench import frontier, sparse_peers

    calibrations = [policy for policy in policies if isinstance(policy, Calibration)]
    if len(calibrations) < len(policies):
        raise ThresherError("--chart needs a calibration with curves, not ModelOpt's")
    return list(
        frontier.contenders(calibrations, sparse_peers.installed() if peers else [], length)
    )


def _frontier(
    config: ModelConfig,
    all_contenders: list[Any],
    texts: list[list[int]],
    page_size: int,
    trust: bool,
    chart: Path,
    as_json: bool,
) -> None:
    from thresher.bench.frontier import bench_frontier
    from thresher.integrations.transformers_engine import TransformersEngine
    from thresher.report.frontier import speed_against_kl

    engine = TransformersEngine(config, trust_remote_code=trust)
    points = bench_frontier(engine, all_contenders, texts, page_size, output.track)
    machine = _machine(as_json)
    title = f"{Path(config.name).name}, {len(texts[0])} tokens, {machine['device']}"
    write_text(chart, speed_against_kl(points, title))
    if as_json:
        output.print_json(
            machine | {"results": [asdict(p) | {"speedup": p.speedup} for p in points]}
        )
        return
    rows = (
        [
            p.rule,
            "" if p.sparsity is None else f"{p.sparsity:.1%}",
            f"{p.kl:.4f}",
            f"{p.speedup:.2f}x",
        ]
        for p in points
    )
    output.print_table(["rule", "skipped", "KL", f"speed-up over {points[0].peer}"], rows)


def _machine(as_json: bool) -> dict[str, Any]:
    """Printed as a heading, unless it goes into JSON."""
    import torch

    device = torch.cuda.get_device_name() if engines.on_gpu() else "CPU"
    versions = {name: metadata.version(name) for name in ("thresher-attn", "torch")}
    versions |= {"vllm": version} if (version := compat.installed_version()) else {}
    if not as_json:
        print(", ".join([device, *(f"{name} {version}" for name, version in versions.items())]))
    return {"device": device, "versions": versions}


def _print_kernels(results: list[Any]) -> None:
    headers = ["case", "skipped", "ms", f"{results[0].peer} ms", "speed-up", "data", "error"]
    rows = [[*output.timing_cells(r), r.data, f"{r.error:.4f}"] for r in results]
    if any(r.modelopt_ms for r in results):
        headers.append("ModelOpt")
        for cells, r in zip(rows, results, strict=True):
            cells.append(f"{r.peer_ms / r.modelopt_ms:.2f}x" if r.modelopt_ms else "")
    output.print_table(headers, rows)


def _print(results: list[Any], served: bool, as_json: bool, policy: Policy | None) -> None:
    machine = _machine(as_json)
    quality = policy.record.quality[-1:] if policy and policy.record else ()
    if as_json:
        timings = [asdict(result) | {"speedup": result.speedup} for result in results]
        output.print_json(
            machine | {"results": timings, "quality": [asdict(row) for row in quality]}
        )
        return
    (bench_serve.print_rows if served else _print_kernels)(results)
    for row in quality:
        print(f"This calibration's KL on held-out text of {row.length} tokens is {row.kl:.4f}.")


def command(
    model: Annotated[
        str | None,
        typer.Argument(help="A model, for its real activations; `dsa`; or none, for planted data."),
    ] = None,
    calibration: options.CalibrationFile = None,
    max_kl: options.MaxKl = None,
    target_sparse_ratio: options.TargetSparseRatio = None,
    decode_screen: options.DecodeScreenFlag = None,
    length: Annotated[
        int | None,
        typer.Option(
            parser=options.token_count, metavar="TOKENS", help="Prompt length for a model."
        ),
    ] = None,
    prompts_file: options.PromptsFile = None,
    prompt_field: options.PromptField = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Time two real servers, ours and stock vLLM.")
    ] = False,
    requests: Annotated[
        int, typer.Option(min=1, max=256, help="Decoding at once, in --serve.")
    ] = 32,
    kinds: Annotated[
        list[Kind] | None,
        typer.Option("--case", case_sensitive=False, help="Only these, in --serve; repeat it."),
    ] = None,
    seconds: Annotated[
        int, typer.Option(min=0, max=3600, help="Repeat each case of --serve for so long.")
    ] = STEADY_S,
    starts: Annotated[
        int, typer.Option(min=1, max=100, help="Repeat all of --serve with so many new servers.")
    ] = 1,
    chart: Annotated[
        Path | None, typer.Option(help="Draw a model's speed-up against KL, by rule, in this SVG.")
    ] = None,
    compare: Annotated[
        Path | None, typer.Option(help="Another calibration of the model, for --chart.")
    ] = None,
    peers: Annotated[
        bool, typer.Option("--peers", help="Add FlashPrefill and FlashInfer to --chart.")
    ] = False,
    modelopt: Annotated[
        bool, typer.Option("--modelopt", help="On planted data, also time ModelOpt's kernel.")
    ] = False,
    vllm_flags: Annotated[str, typer.Option(help="More flags for both servers.")] = "",
    num_q_heads: Annotated[int, typer.Option(min=1, max=256, help="Of planted data.")] = 32,
    num_kv_heads: Annotated[int, typer.Option(min=1, max=256, help="Of planted data.")] = 8,
    head_dim: Annotated[int, typer.Option(min=16, max=256, help="Of planted data.")] = 128,
    rule: Annotated[str | None, typer.Option(help="Time this rule on planted data.")] = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="The same for Triton's kernels and FlashAttention 2.")
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="The same for an FP8 cache.")] = False,
    draft_tokens: Annotated[
        int, typer.Option(min=0, max=15, help="The same for steps with so many drafts.")
    ] = 0,
    block_size: Annotated[int, typer.Option(min=16, max=4096, help="Tokens per page.")] = 16,
    tensor_parallel_size: Annotated[
        int | None,
        typer.Option(min=1, help="With `dsa`, time a whole layer on one of so many ranks."),
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Time our attention beside FlashAttention 3, or without vLLM, beside PyTorch's SDPA."""
    if tensor_parallel_size and (model or "").lower() != "dsa":
        raise ThresherError("--tensor-parallel-size is for `bench dsa`; servers take --vllm-flags")
    variant = rule, portable, fp8, draft_tokens
    if model and any(variant):
        raise ThresherError("--rule, --portable, --fp8 and --draft-tokens take no MODEL")
    if (kinds or starts > 1) and not serve:
        raise ThresherError(f"{'--case' if kinds else '--starts'} needs --serve")
    if (compare or peers) and not chart:
        raise ThresherError("--compare and --peers need --chart")
    if model is None or model.lower() == "dsa":
        own = calibration, max_kl, target_sparse_ratio, decode_screen, length, chart, prompts_file
        if serve or any(flag is not None for flag in (*own, prompt_field)):
            raise ThresherError(
                "--serve, --length, --chart, prompts and a calibration's flags need a MODEL"
            )
        if model:
            return bench_dsa.run(tensor_parallel_size, as_json, _machine)
        shape = {"num_q_heads": num_q_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        _print(_planted(modelopt, *variant, **shape, page_size=block_size), False, as_json, None)
        return
    config = load_config(model)
    settings = Options(
        str(calibration.absolute()) if calibration else None,
        max_kl,
        target_sparse_ratio,
        decode_screen=decode_screen,
    )
    policy, room = settings.policy(config), DECODE_TOKENS * serve
    length = engines.check_length(length or engines.default_length(config, policy) - room, config)
    engines.check_length(length + room, config)
    if serve:
        compat.require()
    if chart:
        if serve:
            raise ThresherError("--chart times kernels, and does not go with --serve")
        check_writable(chart, ours.is_chart)
        others = [Options(str(compare.absolute())).policy(config)] if compare else []
        all_contenders = _contenders([policy, *others], peers, length)
    tokenizer = engines.load_tokenizer(model, trust_remote_code)
    texts = _texts(prompts_file, prompt_field, tokenizer, length, 6 if serve else 3 if chart else 1)
    if chart:
        return _frontier(
            config, all_contenders, texts, block_size, trust_remote_code, chart, as_json
        )
    if serve:
        flags = shlex.split(vllm_flags) + ["--trust-remote-code"] * trust_remote_code
        wanted = bench_serve.Wanted(requests, kinds or list(Kind), seconds, starts)
        results = bench_serve.run(config, settings, texts, flags, wanted)
    else:
        results = _real(config, policy, texts[0], block_size, trust_remote_code)
    _print(results, serve, as_json, policy)
