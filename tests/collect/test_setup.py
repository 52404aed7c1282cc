"""What the worker feeds to an operator, and what it accepts back."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from thresher.attention.stats import TileStats
from thresher.bench import timing
from thresher.collect import registry
from thresher.collect.operators import measure, thresher_attention, values
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.tables import TABLES, Case
from thresher.dsa import caches
from thresher.policy.rule import default_rule

WEIGHTS = {
    "weight": ((96, 64), torch.bfloat16),
    "fp8_weight": ((3, 96, 64), caches.FP8),
    "packed_weight": ((96, 32), torch.uint8),
    "w13_weight_scale": ((96, 2), torch.uint8),
    "weight_scale_inv": ((4, 4), torch.float32),
    "w2_input_scale": ((8,), torch.float32),
    "gain": ((64,), torch.bfloat16),
    "bias": ((64,), torch.bfloat16),
}


def filled():
    layer = nn.Module()
    for name, (shape, dtype) in (WEIGHTS | {"k_scale": ((), torch.float32)}).items():
        junk = torch.full(shape, torch.nan, device=DEVICE).to(dtype)
        layer.register_parameter(name, nn.Parameter(junk, requires_grad=False))
    layer.register_buffer("_v_scale", torch.tensor(torch.nan))
    layer.register_buffer("cos_sin_cache", torch.arange(3.0))
    values.fill_weights(layer)
    return layer


def test_weights_are_finite_varied_repeatable_and_leave_the_generator_alone():
    state = torch.get_rng_state()
    first, second = filled(), filled()
    assert torch.get_rng_state().equal(state)
    for name in WEIGHTS:
        weight = getattr(first, name).float()
        assert weight.isfinite().all() and weight.std() > 0, name
        assert weight.equal(getattr(second, name).float())
        assert "scale" not in name or weight.min() > 0
    assert (first.k_scale, first._v_scale, first.cos_sin_cache.tolist()) == (1, 1, [0, 1, 2])


def test_a_strided_cache_longer_than_the_pool_is_filled_everywhere():
    pages = torch.full((80, 64, 2, 128), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    values.fill_cache(pages.transpose(1, 2))
    assert pages.numel() > values.PERIOD and pages.isfinite().all()
    assert len(pages.flatten(0, 2).unique(dim=0)) == 80 * 64 * 2


@pytest.mark.parametrize("width", [132, 656, 576])
def test_fp8_caches_read_back_as_unit_gaussians(width):
    pages = torch.full((3, 64, width), 255, dtype=torch.uint8, device=DEVICE)
    values.fill_cache(pages)
    slots = torch.arange(3 * 64, device=DEVICE)
    if width == 132:
        keys, scales = caches.read_index_keys(pages, slots)
        rows = keys.float() * scales[:, None]
    else:
        rows = caches.read_latents(pages, slots) if width == 656 else pages.view(caches.FP8).float()
    assert rows.std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("output", [[1, torch.nan], [1, torch.inf], [0.0, 0.0]])
def test_an_operator_whose_output_is_broken_is_not_timed(monkeypatch, output):
    workload = Workload([lambda: torch.tensor(output)], "broken")
    operator = SimpleNamespace(prepare=lambda _: nullcontext(workload))
    monkeypatch.setattr(measure, "_operator", lambda _: operator)
    with pytest.raises(ArithmeticError, match="not timed"):
        measure.measure("broken", Case("gemm", {}))


@pytest.mark.parametrize("table", [name for name in TABLES if name.startswith("thresher")])
def test_our_own_operators_are_measured(table):
    new, step = (64, 0) if "context" in table else (1, 63)
    key = {"batch_size": 2, "isl": new, "step": step, "num_heads": 16, "sparsity": 0.5}
    key |= {"num_key_value_heads": 2, "head_dim": 64}
    key |= {"kv_cache_dtype": "fp8", "index_n_heads": 32, "index_topk": 32}
    module = registry.route(TABLES[table].operator, "0.26.0").module
    samples, kernel_source = measure.measure(module, Case(table, key))
    assert len(samples) >= 5 and min(samples) > 0 and kernel_source.startswith("thresher")


@pytest.mark.parametrize(("new", "sparsity"), [(1, 0), (1, 0.75), (512, 0.75)])
def test_our_attention_is_timed_under_the_default_rule_and_skips_what_its_row_says(new, sparsity):
    key = {"batch_size": 1, "isl": new, "step": 8192 - new, "sparsity": sparsity}
    key |= {"num_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    with thresher_attention.prepare(Case("thresher_context_attention", key)) as ((run,), source):
        run(stats := TileStats())
    assert source == f"thresher.{default_rule(None, None).name}"
    assert 0.7 * sparsity <= stats.sparsity <= sparsity + 0.02


def test_samples_are_per_call(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    calls = [lambda s=s: setattr(clock, "seconds", clock.seconds + s) for s in (0.001, 0.005)]
    assert timing.steady_ms(calls, torch.device("cpu"), 63) == pytest.approx([3] * 10)
