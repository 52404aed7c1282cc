"""Sizing mistakes that users have reported, in vLLM and elsewhere. Figures are the reports'."""

import pytest
from planner.examples import DELTANET_27B, DSA, GIB, LLAMA_8B, MLA, MXFP4_120B, dense


def in_bytes(**gib):
    return {part: round(size * GIB) for part, size in gib.items()}


def test_a_negative_budget_says_by_how_much_and_which_utilization_would_do(planned):
    config = dense(28, 3584, 28, 4, 18944, 152064, "Qwen2")
    known = {"gpu_memory": 8 * GIB, "max_model_len": 4096, "vllm_version": "0.7"}
    known["measured"] = in_bytes(weights=5.2, activations=1.42, overhead=0.03)
    result = planned(config, gpu_memory_utilization=0.7, **known)
    assert (result.fits, result.gpu_blocks, result.kv_cache_bytes) == (False, 0, 0)
    assert result.shortfall_bytes == pytest.approx(1.05 * GIB + 4096 * 57344, rel=1e-6)
    assert "lacks 1.27 GiB" in result.problem
    assert "--gpu-memory-utilization 0.86" in result.fixes
    assert [planned(config, gpu_memory_utilization=u, **known).fits for u in (0.85, 0.86)] == [0, 1]


def test_mxfp4_weights_count_as_loaded_and_the_longest_context_is_given(planned):
    result = planned(MXFP4_120B, vllm_version="0.10", gpu_memory_utilization=0.9)
    assert result.weights_bytes / GIB == pytest.approx(65.97, rel=0.005)  # 60.8 in the checkpoint
    assert (result.fits, result.kv_cache_bytes) == (False, 0)

    tight = {"vllm_version": "0.10", "kv_cache_memory_bytes": round(1.71 * GIB)}
    longest = planned(MXFP4_120B, **tight).longest_context
    assert f"--max-model-len {longest}" in planned(MXFP4_120B, **tight).fixes
    assert [planned(MXFP4_120B, max_model_len=longest + n, **tight).fits for n in (0, 1)] == [1, 0]


def test_a_hybrids_two_token_counts_are_both_given(planned):
    known = {"max_model_len": 32768, "kv_cache_memory_bytes": 1487 * 16 * 784 * 4096}
    old, new = (planned(DELTANET_27B, vllm_version=v, **known) for v in ("0.19", "0.26"))
    assert (old.block_size, old.gpu_blocks, old.blocks_per_request) == (784, 1487, 42 + 3)
    assert (old.kv_tokens, round(old.max_concurrency, 2)) == (290_864, 33.04)
    assert (new.block_tokens, new.request_tokens) == (old.kv_tokens, old.request_tokens)
    assert new.kv_tokens == new.request_tokens == 1487 * 32768 // 45


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (LLAMA_8B, {"gpu": "L4", "kv_cache_dtype": "fp8", "enable_chunked_prefill": False}),
        (DSA, {"gpu": "H200", "tensor_parallel_size": 8, "max_num_batched_tokens": 1024}),
    ],
)
def test_a_longer_limit_shrinks_the_budget_and_the_search_knows(planned, config, flags):
    config = config | {"max_position_embeddings": 1 << 21}
    short, long = (planned(config, max_model_len=n, **flags) for n in (10_000, 221_000))
    assert long.kv_cache_bytes < short.kv_cache_bytes - GIB // 2
    longest = short.longest_context
    assert longest < 0.95 * short.kv_tokens
    assert [planned(config, max_model_len=longest + n, **flags).fits for n in (0, 1)] == [1, 0]


def test_the_first_engine_starts_with_20k_and_35k_but_not_with_29k(planned):
    known = {"gpu": "RTX 3090", "vllm_version": "0.6.4"}
    results = [planned(LLAMA_8B, max_model_len=n, **known) for n in (20_000, 29_000, 35_000)]
    assert [result.fits for result in results] == [True, False, True]
    assert [result.max_num_batched_tokens for result in results] == [20_000, 29_000, 2048]
    assert results[1].longest_context > 35_000


def test_two_cards_do_not_pool_their_memory(planned):
    config = dense(48, 5120, 40, 8, 13824, 152064, "Qwen2")
    one, two = (planned(config, gpu="RTX 4090", tensor_parallel_size=n) for n in (1, 2))
    assert (two.gpus, two.gpu_memory_bytes) == (2, one.gpu_memory_bytes)
    assert two.weights_bytes == pytest.approx(one.weights_bytes / 2, rel=0.02)
    assert two.kv_bytes_per_token == one.kv_bytes_per_token // 2
    assert two.weights_bytes + two.kv_cache_bytes < two.gpu_memory_bytes


def test_mla_is_copied_under_tensor_parallelism_and_the_way_out_is_named(planned):
    known = {"kv_cache_memory_bytes": 40 * GIB}
    alone, copied = (planned(MLA, tensor_parallel_size=n, **known) for n in (1, 8))
    assert copied.kv_bytes_per_token == 70_272
    assert (copied.kv_tokens, copied.kv_copies) == (alone.kv_tokens, 8)
    assert any("--decode-context" in note and "--data-parallel" in note for note in copied.notes)
    shared = planned(MLA, tensor_parallel_size=8, decode_context_parallel_size=8, **known)
    assert (shared.kv_tokens, shared.kv_copies, shared.notes) == (8 * alone.kv_tokens, 1, [])


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({}, 78_324),
        ({"kv_cache_dtype": "fp8_ds_mla", "tensor_parallel_size": 8}, 48_068),
        ({"kv_cache_dtype": "fp8", "gpu": "H200"}, 48_068),
        ({"kv_cache_dtype": "fp8", "gpu": "B200"}, 43_188),
        ({"kv_cache_dtype": "nvfp4_ds_mla", "vllm_version": "0.35"}, 61 * (352 + 132)),
    ],
)
def test_the_indexers_cache_is_counted(planned, flags, size):
    assert planned(DSA, kv_cache_memory_bytes=GIB, **flags).kv_bytes_per_token == size


@pytest.mark.parametrize(
    ("config", "version", "times"),
    [
        (LLAMA_8B, "0.19", 0),
        (LLAMA_8B, "0.20", 1),
        (LLAMA_8B, "0.23", 0),
        (LLAMA_8B, "0.26", 0),
        (MXFP4_120B, "0.26", 1),
        (LLAMA_8B, "0.28", 0),
        (LLAMA_8B, "0.29", 1),
        (LLAMA_8B, "0.35", 1),
    ],
)
def test_graphs_are_counted_once_inside_the_budget_or_beside_it(planned, config, version, times):
    known = {"gpu": "H200", "vllm_version": version}
    none, some = (planned(config, measured={"graphs": n * GIB}, **known) for n in (0, 3))
    assert none.kv_cache_bytes - some.kv_cache_bytes == times * 3 * GIB
    assert some.graphs_in_budget == bool(times)
    full = planned(config, measured={"graphs": 3 * GIB}, gpu_memory_utilization=0.99, **known)
    assert any("CUDA graphs" in note for note in full.notes) == (not times)
    assert planned(config, enforce_eager=True, **known).graphs_bytes == 0


def test_another_process_is_an_input_and_is_not_charged_to_the_budget(planned):
    alone, beside = (
        planned(LLAMA_8B, gpu_memory_utilization=0.5, gpu_memory_in_use=n * GIB) for n in (0, 30)
    )
    assert beside.fits and beside.kv_cache_bytes == alone.kv_cache_bytes

    crowded = planned(LLAMA_8B, gpu_memory_in_use=30 * GIB)
    assert not crowded.fits and "free memory" in crowded.problem
    assert "--gpu-memory-utilization 0.57" in crowded.fixes

    alone, beside = (planned(LLAMA_8B, vllm_version="0.35", gpu_memory_in_use=n) for n in (0, GIB))
    assert beside.fits and beside.kv_cache_bytes == alone.kv_cache_bytes - GIB


def test_what_other_gpus_cost_depends_on_the_links_and_the_layout(planned):
    def overhead(gpu, **layout):
        return planned(LLAMA_8B, gpu=gpu, vllm_version="0.19", **layout).overhead_bytes / GIB

    assert overhead("H100", tensor_parallel_size=2) == pytest.approx(2.1, abs=0.1)
    assert overhead("H100", pipeline_parallel_size=2) == pytest.approx(0.07, abs=0.02)
    assert overhead("H100", data_parallel_size=2) == overhead("H100")
    for gpu in "RTX A5000", "H100 PCIe", "H200 NVL":
        assert overhead(gpu, tensor_parallel_size=2) < 0.2
    assert 0.2 < overhead("A100", tensor_parallel_size=2) < 1


def test_too_little_room_for_the_samplers_warm_up_is_noted_with_a_cure(planned):
    config = MXFP4_120B | {"num_hidden_layers": 24, "num_local_experts": 32}
    known = {"vllm_version": "0.19", "max_model_len": 8192}
    result = planned(config, gpu_memory_utilization=0.95, **known)
    (note,) = result.notes
    assert result.fits and "sampler's warm-up" in note
    assert "--gpu-memory-utilization 0.94 or --max-num-seqs 512" in note
    assert not planned(config, gpu_memory_utilization=0.94, **known).notes
    assert not planned(config, gpu_memory_utilization=0.95, max_num_seqs=512, **known).notes
    assert not planned(config, vllm_version="0.35").notes
