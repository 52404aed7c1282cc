"""Searches over settings: the longest context, the smallest layouts, and changes that fit.

What is advised must hold at the cautious end of every estimate, since a start that fails costs
more than memory that is left over.
"""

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


def _surely_starts(scenario: Scenario) -> bool:
    with suppress(ThresherError):  # a combination that vLLM refuses
        return evaluate(scenario).surely_fits
    return False


def _longest(scenario: Scenario, cautious: bool = False) -> int:
    """Each length is planned anew, since batches and workspaces grow with it.

    The first engine changes how it batches at one length, so either side of it is searched apart.
    """

    def fails(length: int) -> bool:
        changed = scenario.changed(max_model_len=length)
        with suppress(ThresherError):
            outcome = evaluate(changed)
            return bool(outcome.cautious_shortfall) if cautious else not outcome.fits
        return True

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
    hopeful = replace(scenario, budget_error=budget.high - budget.value)
    likely = _longest(scenario)
    if budget.low == budget.high:
        return Estimate.exactly(likely)
    return Estimate(likely, _longest(scenario, cautious=True), _longest(hopeful))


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
        if outcome.surely_fits and outcome.least_concurrency >= requests:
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
    """The nearest come first: larger if the cache lacks memory, and smaller if the GPU does."""
    scenario, lacking = outcome.scenario, outcome.cautious_shortfall
    if scenario.settings.num_gpu_blocks_override:
        return
    if given := scenario.settings.kv_cache_memory_bytes:
        sizes = given + lacking, given - max(lacking, outcome.warm_up_lacks)
        yield from ({"kv_cache_memory_bytes": size} for size in sizes if size > 0)
    elif scenario.gpu:
        percent = 100 / scenario.gpu.memory_bytes
        more = math.ceil((requested_bytes(scenario) + lacking) * percent)
        most = min(math.floor(free_bytes(scenario) * percent), round(100 * scenario.utilization))
        shares = *range(more, min(more + 2, 101)), *range(most, max(most - 15, 0), -1)
        yield from ({"gpu_memory_utilization": share / 100} for share in shares)


def _halved(name: str, size: int, least: int) -> list[dict[str, Any]]:
    return [{name: size >> n} for n in range(1, size.bit_length()) if size >> n >= least]


def _first_sure(scenario: Scenario, attempts: list[list[dict[str, Any]]]) -> list[list[str]]:
    """Of each list of changes, the flags of the first that surely fits."""
    changes = [
        next((c for c in group if _surely_starts(scenario.changed(**c))), None)
        for group in attempts
    ]
    return [EngineSettings(**change).flags() for change in changes if change]


def warm_up_fixes(outcome: Outcome) -> list[list[str]]:
    requests = _halved("max_num_seqs", outcome.scenario.batch_requests, 1)
    return _first_sure(outcome.scenario, [list(_other_budgets(outcome)), requests])


def fixes(outcome: Outcome, longest: Estimate) -> list[list[str]]:
    """Flags, of which any one set is enough."""
    scenario = outcome.scenario
    attempts: list[list[dict[str, Any]]] = [
        list(_other_budgets(outcome)),
        [{"max_model_len": longest.low}] if longest.low else [],
        [{"kv_cache_dtype": "fp8"}],
        _halved("max_num_seqs", scenario.batch_requests, 1),
        _halved("max_num_batched_tokens", scenario.batch_tokens, 512),
        [{"enforce_eager": True}],
        [{"language_model_only": True}],
    ]
    found = _first_sure(scenario, attempts)
    layouts = [layout.scenario.settings for layout in smallest_layouts(scenario, 1)]
    best = {settings.gpus: settings for settings in reversed(layouts)}
    found += (best[gpus].flags(scenario.settings) for gpus in sorted(best))
    return list(filter(None, found))
