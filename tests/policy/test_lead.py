"""The search for where our kernels win, against times with a known crossing."""

import json
import random
from dataclasses import asdict, astuple

import numpy as np
import pytest

from thresher.policy.lead import STEP_MS, Lead, Timing
from thresher.policy.pace import MARGIN
from thresher.policy.routing import NEVER, Routing
from thresher.policy.rule import TILE_KEYS, Phase
from thresher.validation import convert

ROUTING, LIMITS = Routing(1, 256, 3072, 3072), (257, 8192, 65536)


def linear(fixed, dense_fixed, kept, asked=None):
    def times(phase, size, length):
        if asked is not None:
            asked.append((phase, size, length))
        work = size * length / (256 if phase is Phase.PREFILL else 1)
        return Timing((fixed + kept * work) / MARGIN), Timing(dense_fixed + work)

    return times


@pytest.mark.parametrize("seed", range(20))
def test_no_step_that_is_taken_is_slower_and_the_crossing_is_found(seed):
    rng, asked = random.Random(seed), []
    fixed, dense_fixed, kept = rng.uniform(1e4, 1e5), rng.uniform(0, 1e4), rng.uniform(0.1, 0.8)
    lead = Lead.find(linear(fixed, dense_fixed, kept, asked), ROUTING, LIMITS, 1 << 30, 28, 1024)
    for table, unit, lost in (
        (lead.prefill, 256, fixed - dense_fixed),
        (lead.prefill_beside, 256, fixed - dense_fixed),
        (lead.decode, 1, fixed - dense_fixed),
        (lead.decode_beside, 1, fixed + TILE_KEYS),
    ):
        for size, length in table:
            crossing = max(lost / (1 - kept) * unit / size, 3072)
            assert length == NEVER if crossing > 65536 else crossing - 1 <= length <= 2 * crossing
    assert len(asked) == len(set(asked)) < 45
    assert convert(json.loads(json.dumps(asdict(lead))), Lead) == lead


def test_kernels_that_never_win_and_a_phase_that_is_not_routed_get_nothing():
    lead = Lead.find(linear(1, 0, 1.1), ROUTING, LIMITS, 1 << 30, 28, 1024)
    assert {length for _, length in lead.prefill + lead.decode} == {NEVER}
    asked = []
    lead = Lead.find(
        linear(0, 0, 0.1, asked), Routing(1, 256, 3072, NEVER), LIMITS, 1 << 30, 28, 1024
    )
    assert {length for _, length in lead.decode} == {NEVER}
    assert lead.prefill == [(256 << n, 3072) for n in range(6)]
    assert {phase for phase, _, _ in asked} == {Phase.PREFILL}


def test_no_race_passes_its_memory():
    asked = []
    lead = Lead.find(linear(1e5, 0, 0.5, asked), ROUTING, LIMITS, 1 << 18, 28, 1024)
    assert max(size * n for phase, size, n in asked if phase is Phase.DECODE) <= 1 << 18
    assert dict(lead.decode)[2] == NEVER
    assert dict(lead.decode)[4] == 50000


def in_ms(phase, size, length):
    """We save 5 microseconds on every 32,768 keys."""
    return Timing(0.015 / MARGIN), Timing(0.015 + 0.005 * size * length / 32768)


@pytest.mark.parametrize("layers", [1, 4, 28, 100])
def test_decode_is_taken_where_all_layers_together_gain_what_a_step_s_plan_costs(layers):
    lead = Lead.find(in_ms, ROUTING, LIMITS, 1 << 17, layers, 1024)
    for requests, length in lead.decode:  # with few layers, no race is large enough to win
        crossing = max(STEP_MS / layers / 0.005 * 32768 / requests, 3072)
        assert length == (NEVER if crossing > 65536 else pytest.approx(crossing, rel=0.01))
    assert {length for _, length in lead.prefill} == {3072}


def launching(phase, size, length):
    """We save half of 0.01 ms for each million scores, but take 0.3 ms to launch, or 0.1 again."""
    dense = 1e-8 * size * length
    return Timing(dense / 2, 0.3, 0.1), Timing(dense, 0.05)


@pytest.mark.parametrize(
    ("width", "chunks", "lost"),
    [
        (1024, [(768, 32000)], [True]),
        (1024, [(2048, 40000)], [False]),
        (1024, [(768, 32000), (2048, 40000)], [False, False]),
        (1024, [(768, 32000), (768, 32000)], [True, True]),
        (8192, [(768, 32000)], [False]),
    ],
)
def test_a_chunk_must_outlast_its_launches_unless_other_work_does(width, chunks, lost):
    lead = Lead.find(launching, ROUTING, LIMITS, 1 << 30, 28, width)
    ours = np.ones(len(chunks), bool)
    assert lead.loses(*np.array(chunks).T, ours, ~ours, False).tolist() == lost


@pytest.mark.parametrize(
    ("graphed", "rows", "length", "wins"),
    [
        (8192, 800, 42000, True),
        (8192, 800, 24000, False),  # repeated launches take their time too
        (8192, 513, 60000, True),
        (8192, 512, 60000, False),
        (1024, 1024, 32000, True),
        (1024, 1025, 32000, False),
        (512, 800, 42000, False),
        (0, 800, 42000, False),
        (0, 2048, 40000, True),
        (1 << 20, 9000, 9000, True),
    ],
)
def test_a_step_s_only_chunk_repeats_its_launches_if_a_graph_pads_it(graphed, rows, length, wins):
    lead = Lead.find(launching, ROUTING, LIMITS, 1 << 30, 28, 1024, graphed)
    assert lead.wins_alone(rows, length) == wins
    assert convert(json.loads(json.dumps(asdict(lead))), Lead) == lead


def test_a_race_keeps_the_dense_kernel_s_best_rates_and_the_host_s_time():
    def times(phase, size, length):
        if phase is Phase.DECODE:
            return Timing(0), Timing(0.001 + 4e-7 * size * length)
        rows = min(size, length)
        dense = 0.001 + 1e-8 * rows * (length - rows / 2)
        return Timing(dense / 2, 0.3 if size < LIMITS[1] else 0.1, 0.1), Timing(dense)

    costs = Lead.find(times, ROUTING, LIMITS, 1 << 30, 28, 1024).costs
    assert astuple(costs) == pytest.approx((1e-8, 4e-7, 0.3, 0.1), rel=0.05)


def test_without_graphs_a_chunk_alone_is_judged_like_any_other():
    lead, rng = Lead.find(launching, ROUTING, LIMITS, 1 << 30, 28, 1024), np.random.default_rng(0)
    ours, seen = np.ones(1, bool), set()
    for rows, length in rng.integers((256, 9000), (9000, 65536), (300, 2)):
        seen.add(wins := lead.wins_alone(rows, length))
        assert wins != lead.loses(rows[None], length[None], ours, ~ours, False)[0]
    assert seen == {True, False}
