"""Which cases a collection has, in what order, and what they cost at least."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planner.examples import needs_todays_models, save, todays_models

from thresher.cli.collect import duration
from thresher.collect import grids, routing, shapes
from thresher.collect.grids import Grid
from thresher.collect.tables import TABLES, Case
from thresher.collect.work import Work, least_work, pairs
from thresher.models.config import find_config

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"max_position_embeddings": 3000}
DSA = LLAMA | grids._DSA.document | {"first_k_dense_replace": 3, "n_shared_experts": 1}


@pytest.fixture
def listed(thresher):
    def run(document, flags=""):
        Path("config.json").write_text(json.dumps(document))
        status, result, error = thresher(f"collect --dry-run --model . {flags}")
        return result["cases"] if status == 0 else error

    return run


def values(cases, table, *columns):
    return {tuple(case[c] for c in columns) for case in cases if case["table"] == table}


def test_the_default_grid_reaches_128k_in_every_table_without_torch(tmp_path):
    script = "import sys; from thresher.cli.main import main; main(sys.argv[1:]); "
    script += "assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "collect", "--dry-run", "--json"]
    cases = json.loads(subprocess.check_output(command, cwd=tmp_path))["cases"]
    assert len({json.dumps(case, sort_keys=True) for case in cases}) == len(cases)
    assert {case["table"] for case in cases[: len(TABLES)]} == set(TABLES)
    for table in set(TABLES) - {"gemm", "moe"}:
        assert max(map(sum, values(cases, table, "isl", "step"))) >= 131072, table
    assert values(cases, "moe", "moe_dtype") == {
        ("bfloat16",),
        ("fp8",),
        ("fp8_block",),
        ("w4a16_mxfp4",),
    }
    assert not list(tmp_path.iterdir())


def test_the_ends_of_a_range_come_first_and_then_the_gaps_are_halved():
    cases = grids.sweep(shapes.gemms([(128, 128)], ["bfloat16"]), Grid.FULL, 128)
    assert [case.key["m"] for case in cases[:6]] == [1, 16384, 256, 16, 4096, 4]


def test_a_dense_model_gives_its_own_shapes_up_to_its_own_length(listed):
    cases = listed(LLAMA, "-tp 1,16")
    whole = {(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)}
    share = {(512, 4096), (4096, 256), (1792, 4096), (4096, 896), (8016, 4096)}
    assert values(cases, "gemm", "n", "k") == whole | share
    heads = values(cases, "context_attention", "num_heads", "num_key_value_heads", "window_size")
    assert heads == {(32, 8, 0), (2, 1, 0)}
    assert max(values(cases, "generation_attention", "step")) == (2999,)
    assert not values(cases, "moe")


def test_a_sparse_model_gives_modules_and_experts_in_its_own_quantisation(listed):
    stored = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    cases = listed({"text_config": DSA} | stored, "--tensor_parallel_size 8 --grid SMALL")
    dtypes = "bfloat16", "fp8_block"
    assert values(cases, "dsa_context_module", "num_heads", "gemm_type") == {
        (16, d) for d in dtypes
    }
    splits = values(cases, "moe", "inter_size", "moe_tp_size", "moe_ep_size", "moe_dtype")
    assert splits == {(2048, *split, d) for split in ((8, 1), (1, 8)) for d in dtypes}
    assert {(3584, 7168), (512, 7168), (256, 7168)} < values(cases, "gemm", "n", "k")
    assert not values(cases, "context_attention") and not values(cases, "mla_context_module")


def test_a_config_file_that_leaves_out_its_defaults_is_read_as_the_planner_reads_it(thresher):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    gemma = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    Path("gemma.json").write_text(json.dumps(gemma))
    cases = thresher("collect --dry-run --grid small --model gemma.json")[1]["cases"]
    heads = values(cases, "context_attention", "num_heads", "head_dim", "window_size")
    assert heads == {(8, 256, 0), (8, 256, 4096)}
    assert (262208, 2560) in values(cases, "gemm", "n", "k")


@needs_todays_models
def test_every_model_that_can_be_planned_has_cases(tmp_path):
    for name, config in todays_models().items():
        found = shapes.of_model(find_config(str(save(tmp_path, config))), [1])
        assert len(grids.sweep(found, Grid.SMALL, 1024)) >= 15, name


@pytest.mark.parametrize(
    ("document", "flags", "message"),
    [
        (LLAMA, "-tp 3", "3 does not divide 32 heads"),
        (LLAMA, "-tp 0", "'0' is not a tensor-parallel size"),
        (LLAMA, "--tables moe", "nothing for moe"),
        (LLAMA, "--tables gem", "no table 'gem'"),
        (LLAMA, "--max-model-len 2M", "from 128 to 1048576"),
        (LLAMA, "--time-budget soon", "not a length of time"),
        (LLAMA | {"hidden_size": None}, "", "'hidden_size' is null"),
        (LLAMA | {"num_experts": 2, "num_experts_per_tok": 4}, "", "num_experts_per_tok must be"),
        (DSA | {"index_topk": "many"}, "", "index_topk must be a number"),
    ],
)
def test_bad_input_gets_one_line(listed, document, flags, message):
    (line,) = listed(document, flags).splitlines()
    assert message in line


def test_times_are_read_as_people_write_them():
    texts = "90", "90s", "1.5m", "1.5 Min", "90 seconds", "0.025h"
    assert [duration(text) for text in texts] == [90] * len(texts)


@given(
    tokens=st.integers(1, 200),
    topk=st.integers(1, 8),
    local=st.integers(8, 40),
    ranks=st.sampled_from([1, 2, 8]),
    distribution=st.sampled_from(shapes.DISTRIBUTIONS),
)
def test_tokens_choose_distinct_experts_and_rank_0_is_busiest(
    tokens, topk, local, ranks, distribution
):
    key = {"num_tokens": tokens, "topk": topk, "num_experts": local * ranks}
    key |= {"moe_ep_size": ranks, "distribution": distribution}
    for chosen, again in zip(routing.choices(key), routing.choices(key), strict=True):
        assert chosen.shape == (tokens, topk) and (chosen == again).all()
        assert all(len(set(row)) == topk for row in chosen)
        loads = np.bincount(chosen.ravel(), minlength=local * ranks)
        assert loads.reshape(ranks, local).sum(1).argmax() == 0
        assert distribution != "balanced" or np.ptp(loads) <= 1


def test_a_power_law_loads_a_few_experts_heavily():
    key = {"num_tokens": 1024, "topk": 8, "num_experts": 128, "moe_ep_size": 1}
    for chosen in routing.choices(key | {"distribution": "power_law_1.2"}):
        assert np.sort(np.bincount(chosen.ravel()))[-32:].sum() > 0.7 * chosen.size


@given(new=st.integers(1, 40), step=st.integers(0, 40), window=st.integers(0, 50))
def test_pairs_are_those_of_the_causal_mask(new, step, window):
    distance = np.arange(step, step + new)[:, None] - np.arange(step + new)
    mask = (distance >= 0) & (distance < (window or 99))
    assert pairs({"batch_size": 2, "isl": new, "step": step}, window) == 2 * mask.sum()


def test_least_work_of_known_cases():
    gemm = Case("gemm", {"gemm_dtype": "fp8", "m": 2, "n": 3, "k": 5})
    assert least_work(gemm) == Work(0, 60, 15 + 2 * 16)
    key = {"moe_dtype": "w4a16_mxfp4", "hidden_size": 10, "inter_size": 20, "num_tokens": 2}
    key |= {"topk": 2, "num_experts": 8, "moe_tp_size": 1, "moe_ep_size": 2}
    assert least_work(Case("moe", key | {"distribution": "balanced"})) == Work(2400, 0, 600)
    # DeepSeek-V3's attention has 187.1 million weights.
    shape = next(shapes.modules(grids._MLA, 1, ["bfloat16"]))
    sizes = {"batch_size": 1, "isl": 1, "step": 999}
    work = least_work(Case(shape.table, shape.key | sizes, shape.config))
    assert work.bytes == 2 * 187_105_280 + 1000 * 1152
    assert work.bf16_flops == 2 * 187_105_280 + 1000 * 128 * 2 * (576 + 512)
