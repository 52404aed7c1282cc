"""Puts an outcome into the figures, commands and notes that a user reads."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from thresher.models.architecture import Origin
from thresher.models.sublayers import Attention
from thresher.planner import advice, flags
from thresher.planner.budget import Outcome, budgets_graphs
from thresher.planner.compilation import MODELLED
from thresher.planner.estimate import Estimate, gib
from thresher.planner.offloading import cpu_pages
from thresher.planner.parameters import uneven_split
from thresher.planner.releases import READ, Change, Release
from thresher.planner.result import Layout, MemoryPlan
from thresher.planner.scenario import Scenario
from thresher.planner.settings import LONGEST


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


class Command(NamedTuple):
    """What a printed command has around the settings that were planned for."""

    start: Sequence[str]
    passed_on: Sequence[str] = ()
    fits_length: bool = False  # vLLM is to find the longest length itself


def _command(scenario: Scenario, serve: Command) -> str:
    allowance = "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 " * (scenario.max_len > scenario.model_limit)
    return allowance + shlex.join([*serve.start, *scenario.settings.flags(), *serve.passed_on])


def _layout(outcome: Outcome, serve: Command) -> Layout:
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
    attention = [cache for cache in scenario.model.caches() if isinstance(cache, Attention)]
    heads = attention[0].num_kv_heads if attention else 1
    settings = scenario.settings
    return max(settings.tensor_parallel_size // (heads * settings.decode_context_parallel_size), 1)


def _notes(outcome: Outcome, longest: Estimate, layouts: list[Outcome] | None) -> Iterator[str]:
    scenario = outcome.scenario
    if longest.low < scenario.max_len <= longest.high:
        sure = f" Up to --max-model-len {longest.low} it does." if longest.low else ""
        yield f"This is close: within the estimate's range, vLLM may or may not start.{sure}"
    if not READ[0] <= scenario.release.number <= READ[1]:
        first, last = map(Release, READ)
        yield f"The rules follow vLLM {first} to {last}, and only approximate {scenario.release}."
    if scenario.draft and not scenario.draft.modelled:
        yield f"The weights and cache of a draft by {scenario.draft.method} are not counted."
    keys = (key for key in scenario.settings.compilation_config or () if key not in MODELLED)
    yield from flags.notes(f"--compilation-config.{key}" for key in keys)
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
    elif outcome.fits and outcome.warm_up_lacks:
        cures = " or ".join(map(" ".join, advice.warm_up_fixes(outcome)))
        yield (
            "vLLM may run out of memory in the sampler's warm-up, which comes after it has sized "
            f"the cache and may lack {gib(outcome.warm_up_lacks)}. "
            + (f"{cures} leaves enough." if cures else "Lower --max-num-seqs or the cache's size.")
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
    logged = int(pages / pool.logged_request_pages(scenario.max_len) * scenario.max_len)
    smallest = pool.page_size if scenario.model.packed else min(g[0].page_size for g in pool.groups)
    page_span = smallest * scenario.settings.decode_context_parallel_size
    page_tokens = pages // len(pool.groups) * page_span
    return {
        "kv_cache_bytes": max(budget, 0),
        "gpu_blocks": pages,
        "kv_tokens": logged if scenario.release.has(Change.LOGS_REQUEST_TOKENS) else page_tokens,
        "request_tokens": request_tokens,
        "block_tokens": page_tokens,
        "max_concurrency": concurrency,
    }


def summarize(
    model: str,
    outcome: Outcome,
    longest: Estimate,
    layouts: list[Outcome] | None,
    serve: Command,
    notes: list[str],
) -> MemoryPlan:
    scenario, settings, stage = outcome.scenario, outcome.scenario.settings, outcome.stage
    by_budget = [_capacity(outcome, budget) for budget in stage.budget]
    figures: dict[str, Any] = {name: [one[name] for one in by_budget] for name in by_budget[0]}
    figures |= {f"{name}_bytes": size for name, size in stage.parts.items()}
    figures["longest_context"] = longest
    origin = "vllm" if scenario.model.origin is Origin.VLLM else "config"
    origin = "safetensors" if scenario.stored_ratio else origin
    as_run = scenario.changed(max_model_len=LONGEST) if serve.fits_length else scenario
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
        gpu_memory_utilization=None if settings.sizes_cache else scenario.utilization,
        fits=outcome.fits,
        problem=outcome.shortfall[1],
        shortfall_bytes=outcome.shortfall[0],
        fixes=[] if outcome.fits else list(map(" ".join, advice.fixes(outcome, longest))),
        gpu_memory_bytes=scenario.gpu.memory_bytes if scenario.gpu else None,
        draft_tokens=scenario.draft_tokens,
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
        command=_command(as_run, serve),
        notes=[*notes, *_notes(outcome, longest, layouts)],
        **{name: value for name, (value, _, _) in figures.items()},
    )
