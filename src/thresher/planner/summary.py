"""Puts an outcome into the figures, commands and notes that a user reads."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from thresher.models.sublayers import Attention, Latent
from thresher.planner import advice
from thresher.planner.budget import Outcome, budgets_graphs
from thresher.planner.estimate import Estimate, gib
from thresher.planner.offloading import cpu_pages
from thresher.planner.parameters import uneven_split
from thresher.planner.releases import CHECKED
from thresher.planner.result import Layout, MemoryPlan
from thresher.planner.scenario import Scenario


def serve_words(model: str, with_thresher: bool, calibration: Path | None) -> list[str]:
    """How a command starts. A config.json stands for the folder that it is in."""
    path = Path(model)
    if path.name == "config.json" and path.is_file():
        model = str(path.parent)
    words = [
        "thresher" if with_thresher else "vllm",
        "serve",
        f"./{model}" if model.startswith("-") else model,
    ]
    return [*words, "--calibration", str(calibration)] if calibration else words


def _command(scenario: Scenario, serve: Sequence[str]) -> str:
    allowance = "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 " * (scenario.max_len > scenario.model_limit)
    return allowance + shlex.join([*serve, *scenario.settings.flags()])


def _layout(outcome: Outcome, serve: Sequence[str]) -> Layout:
    settings = outcome.scenario.settings
    return Layout(
        gpus=settings.gpus,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        data_parallel_size=settings.data_parallel_size,
        decode_context_parallel_size=settings.decode_context_parallel_size,
        max_concurrency=outcome.total_concurrency,
        command=_command(outcome.scenario, serve),
    )


def _kv_copies(scenario: Scenario) -> int:
    """On how many tensor-parallel ranks the same keys are cached."""
    first = next(s for s in scenario.model.sublayers() if isinstance(s, Attention | Latent))
    heads = first.num_kv_heads if isinstance(first, Attention) else 1
    settings = scenario.settings
    return max(settings.tensor_parallel_size // (heads * settings.decode_context_parallel_size), 1)


def _notes(outcome: Outcome, longest: Estimate, layouts: list[Outcome] | None) -> Iterator[str]:
    scenario = outcome.scenario
    if longest.low < scenario.max_len <= longest.high:
        yield "This is close: within the estimate's range, vLLM may or may not start."
    if scenario.release.number not in CHECKED:
        yield f"The rules follow vLLM 0.26 and 0.35; those for {scenario.release} are approximate."
    if scenario.max_len > scenario.model_limit:
        yield (
            f"The model's own limit is {scenario.model_limit:,} tokens. Past it vLLM needs RoPE "
            "scaling, or VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 at a risk to the output."
        )
    if (copies := _kv_copies(scenario)) > 1:
        yield (
            f"{copies} GPUs cache the same keys. More --decode-context-parallel-size, or "
            "--data-parallel-size in place of tensor parallelism, avoids that."
        )
    if reason := uneven_split(scenario):
        yield f"vLLM may refuse to slice the weights this way: {reason}."
    if outcome.fits and outcome.graphs_lack:
        yield (
            "vLLM does not budget for its CUDA graphs here, and they may need "
            f"{gib(outcome.graphs_lack)} more than it leaves free. Lower "
            "--gpu-memory-utilization or pass --enforce-eager."
        )
    if layouts == []:
        yield f"No layout of up to {advice.MAX_GPUS} GPUs holds that many requests."
    if any(one.scenario.settings.gpus > advice.NODE_GPUS for one in [outcome, *(layouts or ())]):
        yield f"More than {advice.NODE_GPUS} GPUs also need vLLM's flags for several nodes."


def _capacity(outcome: Outcome, budget: int) -> dict[str, int | float]:
    """The figures that follow from a budget."""
    scenario, pool, pages = outcome.scenario, outcome.pool, outcome.pages_in(budget)
    concurrency = pages / pool.request_pages(scenario.max_len)
    request_tokens = int(concurrency * scenario.max_len)
    page_span = pool.page_size * scenario.settings.decode_context_parallel_size
    page_tokens = pages // len(pool.groups) * page_span
    return {
        "kv_cache_bytes": max(budget, 0),
        "gpu_blocks": pages,
        "kv_tokens": request_tokens if scenario.release.counts_request_tokens else page_tokens,
        "request_tokens": request_tokens,
        "block_tokens": page_tokens,
        "max_concurrency": concurrency,
    }


def summarize(
    model: str,
    outcome: Outcome,
    longest: Estimate,
    layouts: list[Outcome] | None,
    serve: Sequence[str],
    notes: list[str],
) -> MemoryPlan:
    scenario, settings, stage = outcome.scenario, outcome.scenario.settings, outcome.stage
    by_budget = [_capacity(outcome, budget) for budget in stage.budget]
    figures: dict[str, Any] = {name: [one[name] for one in by_budget] for name in by_budget[0]}
    figures |= {f"{name}_bytes": size for name, size in stage.parts.items()}
    figures["longest_context"] = longest
    origin = "safetensors" if scenario.stored_ratio else "config"
    return MemoryPlan(
        model=model,
        architecture=scenario.model.name,
        vllm_version=str(scenario.release),
        gpu=(scenario.gpu.name or None) if scenario.gpu else None,
        gpus=settings.gpus,
        pipeline_stage=outcome.tightest,
        max_model_len=scenario.max_len,
        max_num_batched_tokens=scenario.batch_tokens,
        max_num_seqs=scenario.batch_requests,
        gpu_memory_utilization=None if settings.kv_cache_memory_bytes else scenario.utilization,
        fits=outcome.fits,
        problem=outcome.shortfall[1],
        shortfall_bytes=outcome.shortfall[0],
        fixes=[] if outcome.fits else list(map(" ".join, advice.fixes(outcome, longest.value))),
        gpu_memory_bytes=scenario.gpu.memory_bytes if scenario.gpu else None,
        weights_source="measured" if "weights" in scenario.measured else origin,
        graphs_in_budget=budgets_graphs(scenario),
        kv_bytes_per_token=outcome.pool.token_bytes[outcome.tightest],
        kv_copies=_kv_copies(scenario),
        block_size=outcome.pool.page_size,
        block_bytes=outcome.page_bytes,
        blocks_per_request=outcome.pool.request_pages(scenario.max_len),
        cpu_blocks=cpu_pages(outcome),
        ranges={name: (low, high) for name, (_, low, high) in figures.items() if low != high},
        layouts=None if layouts is None else [_layout(layout, serve) for layout in layouts],
        command=_command(scenario, serve),
        notes=[*notes, *_notes(outcome, longest, layouts)],
        **{name: value for name, (value, _, _) in figures.items()},
    )
