"""The data that kernels race on, and graphs that leave work out."""

import time

import pytest
import torch
from attention_cases import DEVICE

from thresher.attention import backends
from thresher.attention.call import Spec, Step
from thresher.attention.race import RUNS, Race
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.gpu import nodes
from thresher.gpu.switches import Switch, switched_graphs
from thresher.policy.routing import Routing
from thresher.policy.rule import SAMPLED, SCREENED, Phase
from thresher.policy.workspace import Capacity


def race_of(rule, fp8=False, rival=None):
    kv_dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    device = torch.empty(0, device=DEVICE).device
    spec = Spec(Capacity(4, 2, 64, 4, 1024, 8192), rule, device, torch.bfloat16, kv_dtype)
    return Race(spec, Routing(2), lambda phase, length: 0.8, rival)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("rule", [SAMPLED, SCREENED], ids=lambda rule: rule.name)
@pytest.mark.parametrize(("phase", "size"), [(Phase.PREFILL, 1024), (Phase.DECODE, 3)])
def test_a_race_skips_the_share_that_was_calibrated(rule, fp8, phase, size):
    """Less the keys that are always kept."""
    race, stats = race_of(rule, fp8), TileStats()
    q, kv, batch = race.problem(phase, size, 8001)
    race.ours.plan_step(Step(batch, (phase,), 8001))
    race.ours.attend(0, q, kv, out := torch.empty_like(q), Softmax(0.125), stats)
    assert 0.63 < stats.sparsity_of(phase) < 0.85
    assert out.isfinite().all()


def test_each_side_of_a_race_gets_its_own_time():
    def times(rival):
        return race_of(SAMPLED, rival=lambda *_: rival).times(Phase.PREFILL, 128, 128)

    ours, idle = times(lambda: None)
    assert idle.gpu < ours.gpu
    assert idle.host < ours.host
    assert times(lambda: time.sleep(0.05))[1].host >= 50


@pytest.mark.parametrize(("size", "layers"), [(128, 1 + 2 * RUNS), (1024, 1)])
def test_all_but_a_full_chunk_are_also_timed_without_launches_to_repeat(size, layers):
    race, seen = race_of(SAMPLED, rival=lambda *_: int), set()
    race.ours.attend = lambda layer, *_: seen.add(layer)
    race.times(Phase.PREFILL, size, 1024)
    assert len(seen) == layers


def test_the_layers_share_what_a_step_s_first_costs_the_host(monkeypatch):
    race, costs, clock = race_of(SAMPLED, rival=lambda *_: int), [], [0.0]

    def attend(layer, *_):
        clock[0] += costs.pop() if costs else 0.002 if layer else 0.001

    race.layers, race.ours.attend, race.ours.plan_step = 4, attend, lambda _: costs.append(0.009)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert race.times(Phase.PREFILL, 128, 128)[0][1:] == pytest.approx(((9 + 3 * 2) / 4, 1))
    assert race.times(Phase.PREFILL, 1024, 1024)[0][1:] == pytest.approx((1, 1))


@pytest.mark.parametrize("fp8", [False, True])
def test_widening_an_fp8_query_counts_as_ours(monkeypatch, fp8):
    race, clock = race_of(SAMPLED, fp8, lambda *_: int), [0.0]

    def widen(query, scales, dtype):
        assert query.dtype == torch.float8_e4m3fn
        clock[0] += 0.002

    race.ours.attend = lambda *_: None
    monkeypatch.setattr(backends, "widener", lambda _: widen)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert race.times(Phase.PREFILL, 128, 128)[0][1:] == pytest.approx((2 * fp8, 2 * fp8))


def test_work_that_is_switched_off_is_not_run():
    switch, done = Switch(), []
    for switch.on in True, False, True:
        switch.run(done.append, switch.on)
    assert done == [True, True]


def test_a_node_that_cannot_be_disabled_stays_on_and_other_faults_are_raised(monkeypatch):
    codes, asked = nodes.driver.CUresult, []

    def answer(instance, node, on):
        asked.append(node)
        return (node,)

    monkeypatch.setattr(nodes.driver, "cuGraphNodeSetEnabled", answer)
    nodes.enable(0, given := [codes.CUDA_ERROR_INVALID_VALUE, codes.CUDA_SUCCESS], False)
    assert asked == given
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        nodes.enable(0, [codes.CUDA_ERROR_ILLEGAL_ADDRESS], False)


@pytest.mark.gpu
@pytest.mark.parametrize(("switched", "prunes"), [(True, True), (True, False), (False, True)])
def test_a_replay_leaves_out_what_is_off_and_other_graphs_run_all(switched, prunes):
    x, (double, add) = torch.zeros(1, device="cuda"), (Switch("double"), Switch("add"))
    add.on, double.prunes, add.prunes = False, prunes, prunes
    with switched_graphs():
        ours = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph := ours if switched else torch.cuda.CUDAGraph()):
        x.fill_(1)
        for _ in range(2):
            double.run(x.mul_, 2)
            add.run(lambda: x.add_(10).add_(100))
            x.add_(1)
    results = []
    for double.on, add.on in (True, False), (False, True), (False, False), (True, True):
        graph.replay()
        results.append(x.clone())
    assert torch.cat(results).tolist() == ([7, 223, 3, 337] if switched else [337] * 4)
    assert len(ours._pruned) == 2 * (switched and prunes)
