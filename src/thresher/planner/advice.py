"""Searches over settings: the longest context, the smallest layouts, and changes that fit."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from thresher.errors import ThresherError
from thresher.integers import cdiv
from thresher.models.sublayers import Experts
from thresher.planner.budget import Outcome, evaluate, free_bytes, requested_bytes
from thresher.planner.estimate import Estimate
from thresher.planner.parameters import uneven_split
from thresher.planner.scenario import UNCHUNKED_LENGTH, Scenario
from thresher.planner.settings import EngineSettings

NODE_GPUS, MAX_GPUS, MAX_STAGES, MAX_LISTED = 8, 128, 8, 5
_GPU_COUNTS = (*range(1, NODE_GPUS), *range(NODE_GPUS, MAX_GPUS + 1, NODE_GPUS))
_POWERS = (1, 2, 4, 8)
_ONE_GPU = {f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "data", "decode_context")}


def _starts(scenario: Scenario) -> bool:
    with suppress(ThresherError):  # a combination that vLLM refuses
        return evaluate(scenario).fits
    return False


def _longest(scenario: Scenario) -> int:
    """Each length is planned anew, since batches and workspaces grow with it.

    The first engine changes how it batches at one length, so either side of it is searched apart.
    """

    def fails(length: int) -> bool:
        return not _starts(scenario.changed(max_model_len=length))

    limit = max(scenario.model_limit, scenario.max_len)
    edge = min(UNCHUNKED_LENGTH * scenario.release.first_engine, limit)
    for lengths in range(edge + 1, limit + 1), range(1, edge + 1):
        if lengths and not fails(lengths[0]):
            too_long = bisect_left(lengths, True, key=fails) if fails(lengths[-1]) else len(lengths)
            return lengths[too_long - 1]
    return 0


def longest_context(outcome: Outcome) -> Estimate:
    """The largest `--max-model-len` that starts, or 0. Its range follows the budget's."""
    scenario, budget = outcome.scenario, outcome.stage.budget
    errors = (end - budget.value for end in budget)
    return Estimate(*(_longest(replace(scenario, budget_error=error)) for error in errors))


def _serving(layout: Scenario, requests: int) -> Outcome | None:
    """Adds what else the layout needs for `requests` on each replica, if that is possible."""
    if requests > layout.batch_requests:
        layout = layout.changed(max_num_seqs=requests)
    if requests > layout.batch_tokens:
        layout = layout.changed(max_num_batched_tokens=requests)
    if layout.model.has(Experts) and (
        layout.settings.data_parallel_size > 1 or uneven_split(layout)
    ):
        layout = layout.changed(enable_expert_parallel=True)
    for parts in () if uneven_split(layout) else _POWERS:
        outcome = evaluate(layout.changed(decode_context_parallel_size=parts))
        if outcome.fits and outcome.concurrency >= requests and not outcome.graphs_lack:
            return outcome
        if outcome.concurrency * _POWERS[-1] < requests * parts:
            break
    return None


def _layouts_of(scenario: Scenario, gpus: int, requests: int) -> list[Outcome]:
    """The fewest pipeline stages come first, and then the most room."""
    found = []
    for ranks, stages in product(_POWERS, range(1, MAX_STAGES + 1)):
        replicas, spare = divmod(gpus, ranks * stages)
        if not spare:
            layout = scenario.changed(
                tensor_parallel_size=ranks,
                pipeline_parallel_size=stages,
                data_parallel_size=replicas,
            )
            with suppress(ThresherError):
                found.append(_serving(layout, cdiv(requests, replicas)))
    return sorted(filter(None, found), key=lambda o: (len(o.stages), -o.total_concurrency))


def _fewest_gpus(scenario: Scenario, requests: int) -> float:
    """A bound that spares the search: most of one copy of the weights and the requests must fit."""
    if scenario.gpu is None:
        return 0
    alone = evaluate(scenario.changed(**_ONE_GPU))
    pages = requests * alone.pool.request_pages(scenario.max_len)
    size = alone.stage.parts["weights"].value + pages * alone.page_bytes
    return 0.8 * size / scenario.gpu.memory_bytes


def smallest_layouts(scenario: Scenario, requests: int) -> list[Outcome]:
    """Those with the fewest GPUs that hold `requests` of the longest length.

    Within a node, more GPUs are tried until some layout does without a pipeline.
    """
    scenario = replace(scenario, measured={})  # which hold for one layout only
    layouts: list[Outcome] = []
    for gpus in _GPU_COUNTS[bisect_left(_GPU_COUNTS, _fewest_gpus(scenario, requests)) :]:
        found = _layouts_of(scenario, gpus, requests)[:MAX_LISTED]
        flat = [layout for layout in found if len(layout.stages) == 1]
        layouts += flat if layouts else found
        if flat or (layouts and gpus >= NODE_GPUS):
            break
    return layouts


def _other_budgets(outcome: Outcome) -> Iterator[dict[str, Any]]:
    """One that is larger by what the cache lacks, then the largest that is free."""
    scenario, lacking = outcome.scenario, outcome.shortfall[0]
    if given := scenario.settings.kv_cache_memory_bytes:
        yield from (
            {"kv_cache_memory_bytes": size}
            for size in (given + lacking, given - lacking)
            if size > 0
        )
    elif scenario.gpu:
        percent = 100 / scenario.gpu.memory_bytes
        more = math.ceil((requested_bytes(scenario) + lacking) * percent)
        most = math.floor((free_bytes(scenario) - outcome.stage.parts["graphs"].value) * percent)
        yield from (
            {"gpu_memory_utilization": p / 100} for p in (min(more, most), more) if 0 < p <= 100
        )


def _halved(name: str, size: int, least: int) -> list[dict[str, Any]]:
    return [{name: size >> n} for n in range(1, size.bit_length()) if size >> n >= least]


def fixes(outcome: Outcome, longest: int) -> list[list[str]]:
    """Flags, of which any one set is enough."""
    scenario = outcome.scenario
    attempts: list[list[dict[str, Any]]] = [
        list(_other_budgets(outcome)),
        [{"max_model_len": longest}] if longest else [],
        [{"kv_cache_dtype": "fp8"}],
        _halved("max_num_seqs", scenario.batch_requests, 1),
        _halved("max_num_batched_tokens", scenario.batch_tokens, 512),
        [{"enforce_eager": True}],
        [{"language_model_only": True}],
    ]
    changes = [
        next((c for c in group if _starts(scenario.changed(**c))), None) for group in attempts
    ]
    found = [EngineSettings(**change).flags() for change in changes if change]
    layouts = [layout.scenario.settings for layout in smallest_layouts(scenario, 1)]
    best = {settings.gpus: settings for settings in reversed(layouts)}
    found += (best[gpus].flags(scenario.settings) for gpus in sorted(best))
    return list(filter(None, found))
