"""Whatever the planner advises must hold when it is typed in."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planner.examples import DELTANET_27B, DSA, GIB, LLAMA_8B, LLAMA_70B, MXFP4_120B, dense, save

from thresher.cli.main import main

MODELS = st.sampled_from([LLAMA_8B, LLAMA_70B, MXFP4_120B, DELTANET_27B, DSA])
VERSIONS = st.sampled_from(["0.26", "0.35"])


@pytest.fixture
def typed(capsys):
    def run(*words):
        assert main(["plan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA_8B, "--gpu L4", ["--max-model-len", "--tensor-parallel-size"]),
        (LLAMA_8B, "--gpu L4 --max-model-len 40K", ["--max-model-len", "--kv-cache-dtype"]),
        (LLAMA_8B, "--gpu H100 --gpu-memory-utilization 0.3", ["--gpu-memory-utilization 0.4"]),
        (LLAMA_8B, "--gpu H100 --gpu-memory-utilization 1", ["--gpu-memory-utilization 0.95"]),
        (LLAMA_8B, "--kv-cache-memory-bytes 15G", [f"--kv-cache-memory-bytes {16 * GIB}"]),
        (LLAMA_8B, "--gpu H100 --kv-cache-memory-bytes 70G", ["--kv-cache-memory-bytes"]),
        (LLAMA_70B, "--gpu H100", ["--pipeline-parallel-size 3", "--tensor-parallel-size 4"]),
        (LLAMA_70B, "--gpu H100 -tp 2", ["--max-model-len"]),
        (DELTANET_27B, "--gpu H100", ["--max-num-seqs 256", "--enforce-eager"]),
        (DSA, "--gpu H200 -tp 4 --vllm-version 0.35", ["--tensor-parallel-size"]),
    ],
)
def test_each_fix_makes_it_fit_at_the_cautious_end(typed, tmp_path, config, flags, expected):
    words = [save(tmp_path, config), *flags.split()]
    result = typed(*words)
    assert not result["fits"] and result["shortfall_bytes"] > 0
    for start in expected:
        assert any(fix.startswith(start) for fix in result["fixes"]), result["fixes"]
    for fix in result["fixes"]:
        fixed = typed(*words, *fix.split())
        least = fixed["ranges"].get("max_concurrency", [fixed["max_concurrency"]])[0]
        assert fixed["fits"] and least >= 1, fix
        assert not any("may or may not" in note or "warm-up" in note for note in fixed["notes"]), (
            fix
        )


@pytest.mark.parametrize(
    ("config", "requests", "gpus"),
    [(LLAMA_8B, 1, [1]), (LLAMA_70B, 8, [7, 8]), (DELTANET_27B, 40, [4]), (DSA, 16, [8])],
)
def test_a_layouts_command_holds_the_requests(typed, tmp_path, config, requests, gpus):
    folder = save(tmp_path / "it's a $(model)", config)
    gpu = "--gpu", "H100" if config is LLAMA_70B else "H200"
    result = typed(folder / "config.json", *gpu, "--want-concurrency", requests)
    assert sorted({layout["gpus"] for layout in result["layouts"]}) == gpus
    for layout in result["layouts"]:
        program, verb, model, *flags = shlex.split(layout["command"])
        assert (program, verb, model) == ("vllm", "serve", str(folder))
        again = typed(model, *flags, *gpu)
        assert again["fits"] and again["gpus"] == layout["gpus"]
        total = again["max_concurrency"] * layout["data_parallel_size"]
        assert total == layout["max_concurrency"] >= requests


def test_many_short_requests_raise_max_num_seqs(planned):
    result = planned(LLAMA_8B, max_model_len=128, want_concurrency=2000)
    assert [layout.gpus for layout in result.layouts] == [1]
    assert result.layouts[0].command.endswith("--max-model-len 128 --max-num-seqs 2000")


def test_too_many_requests_get_no_layout_and_a_note(planned):
    result = planned(LLAMA_8B, want_concurrency=100_000)
    assert result.layouts == [] and "No layout of up to 128 GPUs" in result.notes[0]


def test_a_slice_that_breaks_quantization_groups_is_noted(planned):
    config = dense(4, 2048, 32, 4, 6144, family="Qwen3Moe", moe_intermediate_size=768)
    config |= {"num_experts": 128, "num_experts_per_tok": 8}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert "128 do not divide 192" in planned(config, tensor_parallel_size=4).notes[0]
    assert planned(config, tensor_parallel_size=4, enable_expert_parallel=True).notes == []


@given(MODELS, VERSIONS, st.integers(1, 3), st.integers(8, 17), st.booleans())
def test_the_figures_of_a_plan_agree_with_each_other(planned, config, version, stages, log, eager):
    result = planned(
        config,
        gpu="B200",
        vllm_version=version,
        tensor_parallel_size=8,
        pipeline_parallel_size=stages,
        max_model_len=1 << log,
        enforce_eager=eager,
    )
    parts = [
        size for name, size in vars(result).items() if name in result.ranges and "bytes" in name
    ]
    used = sum(parts) - result.graphs_bytes * (not result.graphs_in_budget)
    assert result.fits and result.longest_context >= result.max_model_len
    assert 0.9 < used / result.gpu_memory_bytes < 1
    assert result.gpu_blocks == result.kv_cache_bytes // result.block_bytes
    assert result.max_concurrency == result.gpu_blocks / result.blocks_per_request
    for name, (low, high) in result.ranges.items():
        assert low <= getattr(result, name) <= high


@settings(max_examples=8)
@given(MODELS, VERSIONS, st.integers(GIB, 4 * GIB))
def test_the_longest_context_fits_and_one_token_more_does_not(planned, config, version, budget):
    known = {"vllm_version": version, "kv_cache_memory_bytes": budget}
    result = planned(config, max_model_len=-1, **known)
    assert result.fits and result.max_model_len == result.longest_context
    assert "--max-model-len -1" in result.command  # vLLM knows its budget better
    if result.max_model_len < config["max_position_embeddings"]:
        assert not planned(config, max_model_len=result.max_model_len + 1, **known).fits


def test_a_verdict_within_the_estimates_range_is_called_close(planned):
    low, high = planned(LLAMA_8B, gpu="L4").ranges["longest_context"]
    results = [planned(LLAMA_8B, gpu="L4", max_model_len=n) for n in (low, low + 1, high, high + 1)]
    assert [(r.fits, "This is close" in "".join(r.notes)) for r in results] == [
        (True, False),
        (True, True),
        (False, True),
        (False, False),
    ]
