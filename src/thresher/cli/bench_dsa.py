"""`thresher bench dsa`"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from thresher.cli import engines, output
from thresher.errors import ThresherError


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:.0f}"


def _print_operations(results: list[Any], means: dict[str, dict[str, float]]) -> None:
    for operation, mean in means.items():
        own = [result for result in results if result.operation == operation]
        headers = [operation, "own ms", f"{own[0].peer} ms", "own", "dispatched", "to", "MiB"]
        lines = [
            [
                r.case,
                f"{r.own_ms:.4f}",
                f"{r.peer_ms:.4f}",
                f"{r.own_speedup:.2f}x",
                f"{r.speedup:.2f}x",
                r.served_by,
                _mebibytes(r.scratch_bytes),
            ]
            for r in own
        ]
        lines.append(
            ["geometric mean", "", "", *(f"{ratio:.2f}x" for ratio in mean.values()), "", ""]
        )
        output.print_table(headers, lines)


def _print_ranks(results: list[Any], world: int) -> None:
    headers = [f"one of {world} ranks", "as vLLM", "ms", "vLLM ms", "speed-up", "attention by"]
    lines = (
        [
            r.case,
            r.releases,
            f"{r.ms:.4f}",
            f"{r.stock_ms:.4f}",
            f"{r.speedup:.2f}x",
            r.attention_by,
            *map(_mebibytes, (r.exchange_bytes, r.stock_exchange_bytes)),
        ]
        for r in results
    )
    output.print_table([*headers, "exchange MiB", "vLLM's"], lines)
    print("The exchange is not timed. Each release's work runs on the installed vLLM's kernels.")


def run(world: int | None, as_json: bool, machine: Callable[[bool], dict[str, Any]]) -> None:
    """Each operation by itself, or with `world` a whole layer on one of so many ranks."""
    from thresher.bench.dsa_cases import MLA_HEADS

    if world and MLA_HEADS % world:
        raise ThresherError(f"--tensor-parallel-size must divide {MLA_HEADS} heads; got {world}")
    if not engines.on_gpu():
        raise ThresherError("bench dsa needs a GPU")
    import torch

    from thresher.bench.dsa import Report, bench_dsa, geometric_means
    from thresher.bench.dsa_ranks import bench_ranks
    from thresher.dsa import dispatch

    device = torch.device("cuda", torch.cuda.current_device())
    report: Report[Any] = (
        bench_ranks(device, world, output.track) if world else bench_dsa(device, output.track)
    )
    document, results = machine(as_json), report.results
    if as_json:
        ratios = ("speedup",) if world else ("own_speedup", "speedup")
        document["results"] = [asdict(r) | {n: getattr(r, n) for n in ratios} for r in results]
        if world:
            document["tensor_parallel_size"] = world
        else:
            document["geometric_means"] = geometric_means(results)
        tables = [v._asdict() | {"slowdowns": table} for v, table in dispatch.slowdowns.items()]
        output.print_json(document | {"dispatch": tables, "failures": report.failures})
    elif world:
        _print_ranks(results, world)
    else:
        _print_operations(results, geometric_means(results))
    for name, reason in report.failures.items():
        output.note(f"{name}: {reason}")
    if report.failures:
        raise ThresherError(f"{len(report.failures)} of the rows failed")
