"""The planner's entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from thresher.errors import ThresherError
from thresher.models.config import ModelConfig
from thresher.models.gpus import Gpu, find_gpu, links_of, local_gpu
from thresher.planner import advice, flags, summary
from thresher.planner.budget import PARTS, evaluate
from thresher.planner.estimate import GIB
from thresher.planner.releases import find_release
from thresher.planner.result import MemoryPlan
from thresher.planner.scenario import Scenario
from thresher.planner.settings import LONGEST, MAX_BYTES, EngineSettings
from thresher.planner.source import read_source
from thresher.policy import checkpoint
from thresher.policy.rule import DecodeScreen
from thresher.validation import count, number


def _choose_gpu(name: str | None, memory: int | None, required: bool) -> Gpu | None:
    if memory is not None:
        size = count(memory, "--gpu-memory", high=MAX_BYTES)
        try:
            return replace(find_gpu(name), memory_bytes=size) if name else Gpu("", size)
        except ThresherError:
            return Gpu(str(name), size, links_of(str(name)))
    gpu = local_gpu() if name is None else find_gpu(name)
    if gpu is None and required:
        raise ThresherError("nvidia-smi finds no GPU here; pass --gpu NAME or --gpu-memory SIZE")
    return gpu


def _policy(
    config: ModelConfig, path: Path | None, screen: str | None, notes: list[str]
) -> checkpoint.Policy | None:
    """What `thresher serve` would serve with, if anything. What is given must fit the model."""
    if screen and screen not in list(DecodeScreen):
        raise ThresherError(f"--decode-screen takes {' or '.join(DecodeScreen)}; got {screen!r}")
    chosen = DecodeScreen(screen) if screen else None
    try:
        if not (path or screen or checkpoint.parse(config.document, "it")):
            return None
        return checkpoint.for_model(
            config.name, config.document, config.attention, path, screen=chosen
        )
    except ThresherError as error:
        if path or screen:
            raise
        notes.append(
            f"The calibration in config.json cannot be used: {error}. This plan is without it."
        )
        return None


def _with_host_share(
    settings: EngineSettings, share: float | None, memory: int | None
) -> EngineSettings:
    if share is None:
        if memory is not None:
            raise ThresherError("--host-memory needs --host-memory-share, such as 0.25")
        return settings
    if settings.kv_offloading_size:
        raise ThresherError("give either --kv-offloading-size or --host-memory-share, not both")
    memory = psutil.virtual_memory().total if memory is None else memory
    total = count(memory, "--host-memory", high=MAX_BYTES)
    size = number(share, "--host-memory-share", high=1) * total / settings.data_parallel_size
    return replace(settings, kv_offloading_size=size / GIB)


def plan(
    model: str | Path,
    settings: EngineSettings | None = None,
    *,
    gpu: str | None = None,
    gpu_memory: int | None = None,
    gpu_memory_in_use: int = 0,
    vllm_version: str | None = None,
    host_memory_share: float | None = None,
    host_memory: int | None = None,
    calibration: str | Path | None = None,
    decode_screen: str | None = None,
    measured: Mapping[str, int] | None = None,
    want_concurrency: int | None = None,
    other_flags: Sequence[str] = (),
) -> MemoryPlan:
    """Predicts how vLLM divides each GPU's memory when it serves `model` with `settings`.

    `model` is a name on the Hub, a folder or a config.json. The other arguments are the flags of
    `thresher plan`, with sizes in bytes. Bad input raises ThresherError; a model that does not fit
    is an answer. `other_flags` are the words of further flags of vLLM. The printed commands keep
    them, and a note names those that may change the memory.
    """
    settings = _with_host_share(settings or EngineSettings(), host_memory_share, host_memory)
    if unknown := (measured or {}).keys() - set(PARTS):
        raise ThresherError(f"--measured takes {', '.join(PARTS)}; got {min(unknown)!r}")
    path = Path(calibration) if calibration else None
    release = find_release(vllm_version)
    source = read_source(str(model), settings, release)
    notes = [*source.notes, *flags.notes(other_flags)]
    policy = _policy(source.config, path, decode_screen, notes)
    settings = settings.fitted_to(source.model)
    scenario = Scenario(
        source.model,
        source.quantization,
        release,
        settings,
        _choose_gpu(gpu, gpu_memory, required=not settings.sizes_cache),
        source.stored_ratio,
        count(gpu_memory_in_use, "--gpu-memory-in-use", 0, MAX_BYTES),
        {part: count(size, part, 0, MAX_BYTES) for part, size in (measured or {}).items()},
        policy,
        draft=source.draft,
    )
    outcome, bare = evaluate(scenario), scenario.without_copy
    longest = advice.longest_context(outcome if bare is scenario else evaluate(bare))
    if bare is not scenario and not outcome.fits:
        notes.append("The longest request would not fit beside the key copy, so none is kept.")
        scenario, outcome = bare, evaluate(bare)
    if settings.max_model_len == LONGEST and longest.value:
        scenario = scenario.changed(max_model_len=longest.value)
        outcome = evaluate(scenario)
    layouts = None
    if want_concurrency is not None:
        layouts = advice.smallest_layouts(scenario, count(want_concurrency, "--want-concurrency"))
    serve = summary.serve_words(str(model), scenario.with_thresher, path)
    serve += ["--decode-screen", str(decode_screen)] if decode_screen else []
    command = summary.Command(serve, other_flags, settings.max_model_len == LONGEST)
    return summary.summarize(str(model), outcome, longest, layouts, command, notes)
