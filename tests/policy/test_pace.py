"""Steps without graphs, against a simulation of a host that feeds a GPU."""

import random
from dataclasses import replace

import pytest

from thresher.policy.pace import COLD_HOST, Costs, Pace

# Round figures for 36 layers of 2,048 with 16 heads, on an H200 and a quick host.
QUICK = Pace(Costs(1.3e-8, 4.5e-7, 0.15, 0.06), 0.4, 1, 2048, 512, 8192)
SLOW = replace(QUICK, costs=replace(QUICK.costs, host=0.3, again=0.12), between_ms=0.7)


@pytest.mark.parametrize(
    ("batch", "quick_waits", "slow_waits"),
    [
        ([(1024, 65024)], False, True),
        ([(2048, 65024)], False, False),
        ([(1024, 16000)], True, True),
        ([(512, 4000)], False, False),  # it has graphs
        ([(513, 4000)], True, True),
        ([(8192, 8192)], False, False),
        ([(1024, 65024), (1024, 65024)], False, False),
        ([(600, 600)] + 8 * [(1, 65024)], True, True),
        ([(600, 600)] + 64 * [(1, 65024)], False, False),
    ],
)
def test_a_slow_host_needs_a_larger_step(batch, quick_waits, slow_waits):
    lengths = list(zip(*batch, strict=True))
    assert (QUICK.waits(*lengths), SLOW.waits(*lengths)) == (quick_waits, slow_waits)


def test_a_full_step_repeats_its_launches():
    assert SLOW.waits([1024], [65024])
    assert not replace(SLOW, full=1024).waits([1024], [65024])


@pytest.mark.parametrize("more", [{"hidden_size": 8192}, {"layers": 4}], ids=["wide", "hybrid"])
def test_the_gpu_s_other_work_hides_launches(more):
    assert not replace(SLOW, **more).waits([1024], [65024])


def finish_ms(host_ms, gpu_ms, layers=80):
    done = 0
    for layer in range(layers):
        done = max(done, (layer + 1) * host_ms) + gpu_ms
    return done


def test_no_step_that_is_taken_ends_later_than_a_dense_one():
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        host, between = rng.uniform(0.05, 0.5), rng.uniform(0.2, 1.5)
        pace = replace(QUICK, costs=replace(QUICK.costs, host=host), between_ms=between)
        rows, length = rng.randint(513, 4096), rng.randint(4096, 131072)
        rate = pace.costs.score / (4 * 2048)  # for a floating-point operation
        dense, rest = 4 * 2048 * rows * (length - rows / 2) * rate, 2 * 12 * 2048**2 * rows * rate
        ours_ms = finish_ms(between + COLD_HOST * host, dense / 2 + rest)
        outcomes.add(waits := pace.waits([rows], [length]))
        assert waits or ours_ms < finish_ms(between, dense + rest)
    assert outcomes == {True, False}
