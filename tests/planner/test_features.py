"""What each of vLLM's features adds to a plan. tests/engine compares the same with vLLM's own."""

import json

import pytest
from planner.examples import DELTANET_27B, GIB, LLAMA_8B, MIB, MLA, dense, plan_with, save

from thresher.planner import EngineSettings

LAYER = 218_103_808
"""The parameters of one layer of LLAMA_8B."""

VISION = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "text_config": dense(4, 2048, 16, 8, 6144),
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "patch_size": 16,
    },
}


def grown(after, before, key="weights_bytes"):
    return getattr(after, key) - getattr(before, key)


def speculating(method, tokens=3, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": tokens, **more}}


def test_quantizing_on_loading_halves_the_layers_and_leaves_a_quantized_model_alone(planned):
    saved = -grown(planned(LLAMA_8B, quantization="FP8"), planned(LLAMA_8B))
    assert saved == pytest.approx(32 * LAYER, rel=0.01)
    assert planned(MLA, quantization="fp8").weights_bytes == planned(MLA).weights_bytes


def test_offloading_moves_at_most_the_layers_to_the_host(planned):
    assert grown(planned(LLAMA_8B, cpu_offload_gb=4), planned(LLAMA_8B)) == -4 * GIB
    moved = -grown(planned(LLAMA_8B, cpu_offload_gb=99), planned(LLAMA_8B))
    assert moved == pytest.approx(2 * 32 * LAYER, rel=0.001)


def test_each_adapter_has_a_slot_in_every_matrix(planned):
    layer = (3 * 4096 + 6144) + 2 * 4096 + (2 * 4096 + 28672) + (14336 + 4096)
    for version, ends in ("0.26", 2 * (128256 + 4096)), ("0.35", 0):
        plain = planned(LLAMA_8B, vllm_version=version)
        lora = planned(LLAMA_8B, vllm_version=version, enable_lora=True, max_loras=4)
        assert grown(lora, plain) == (32 * layer + ends) * 16 * 4 * 2
        assert lora.graphs_bytes > plain.graphs_bytes


def test_mtp_adds_a_layer_to_the_last_stage_and_states_to_a_hybrid(planned):
    known = {"gpu": "H200", "max_model_len": 32768, "max_num_seqs": 64}
    plain, mtp = (
        planned(DELTANET_27B, **known),
        planned(DELTANET_27B, **known, **speculating("mtp")),
    )
    layer = 5120 * (2 * 6144 + 2048 + 6144 + 3 * 17408 + 2 * 5120)
    assert grown(mtp, plain) == pytest.approx(2 * layer, rel=0.001)
    assert (plain.block_size, plain.blocks_per_request) == (784, 42 + 3)
    assert (mtp.block_size, mtp.blocks_per_request) == (800, 41 + 3 * 4)

    config = MLA | {"num_nextn_predict_layers": 1}
    staged = planned(config, pipeline_parallel_size=2, gpu="B300", **speculating("mtp", 1))
    assert (staged.pipeline_stage, staged.kv_bytes_per_token) == (1, 31 * 1152)


@pytest.mark.parametrize("listed", ["mtp*", "model.layers.61*"])
def test_draft_layers_that_a_checkpoint_leaves_unquantized_are_counted_so(planned, listed):
    def draft_bytes(ignored):
        quantized = {"quantization_config": {"quant_algo": "FP8", "ignore": ignored}}
        config = MLA | {"num_nextn_predict_layers": 1} | quantized
        return grown(planned(config, **speculating("mtp")), planned(config))

    assert draft_bytes([listed]) / draft_bytes([]) == pytest.approx(2, rel=0.02)


def test_a_draft_model_brings_all_its_weights_and_a_head_only_its_own(planned, tmp_path):
    plain, path = planned(LLAMA_8B), str(save(tmp_path, LLAMA_8B | {"num_hidden_layers": 1}))
    drafts = {m: planned(LLAMA_8B, **speculating(m, model=path)) for m in ("draft_model", "eagle")}
    rope = 131072 * 128 * 2  # the target's table serves the draft too
    assert grown(drafts["draft_model"], plain) == plan_with(path).weights_bytes - rope
    assert grown(drafts["eagle"], plain) == pytest.approx(2 * (LAYER + 2 * 4096**2), rel=0.001)
    assert {draft.kv_bytes_per_token for draft in drafts.values()} == {33 * 4096}


def test_speculation_without_weights_still_costs_the_first_runners_sampler(planned):
    plain, ngram = planned(LLAMA_8B), planned(LLAMA_8B, **speculating("ngram"))
    assert not grown(ngram, plain) and ngram.graphs_in_budget and not plain.graphs_in_budget
    assert ngram.activations_bytes == pytest.approx(1024 * 128256 * 30, rel=0.05)
    assert "medusa are not counted" in planned(LLAMA_8B, **speculating("medusa")).notes[0]


def test_overrides_replace_a_field_and_update_a_nested_config(planned):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 131072}
    assert planned(LLAMA_8B, hf_overrides={"rope_scaling": yarn}).max_model_len == 524288
    nested = {"text_config": {"num_hidden_layers": 2}}
    assert planned(VISION, hf_overrides=nested).kv_bytes_per_token == 2 * 4096
    assert hash(EngineSettings(hf_overrides=nested)) == hash(EngineSettings(hf_overrides=nested))


def test_a_revision_is_asked_of_the_hub(monkeypatch, tmp_path):
    def download(model, name, revision):
        layers = {"short": 2, None: 32}[revision]
        return save(tmp_path / str(revision), LLAMA_8B | {"num_hidden_layers": layers}) / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    sizes = [plan_with("some/model", revision=r).kv_bytes_per_token for r in ("short", None)]
    assert sizes == [2 * 4096, 32 * 4096]


def test_multimodal_limits_shrink_the_profiled_image_or_drop_the_tower(planned):
    def sizes(**flags):
        result = planned(VISION, vllm_version="0.35", **flags)
        return result.weights_bytes, result.activations_bytes

    whole, text = sizes(), sizes(language_model_only=True)
    assert whole[0] - text[0] > 500 * MIB and whole[1] > 2 * text[1]
    assert sizes(limit_mm_per_prompt={"image": 0, "video": 0}) == text
    assert sizes(limit_mm_per_prompt={"image": 0}) == whole
    assert sizes(skip_mm_profiling=True) == (whole[0], text[1])
    small = {"image": {"count": 1, "width": 512, "height": 512}, "video": 0}
    assert sizes(limit_mm_per_prompt=small) == sizes(mm_processor_kwargs={"max_pixels": 512**2})
    assert text[1] < sizes(limit_mm_per_prompt=small)[1] < whole[1]
    halves = sizes(tensor_parallel_size=2, mm_encoder_tp_mode="data"), sizes(tensor_parallel_size=2)
    assert halves[0][0] - halves[1][0] == (whole[0] - text[0]) // 2


def test_the_type_of_a_state_sets_a_hybrids_page(planned):
    assert planned(DELTANET_27B, mamba_ssm_cache_dtype="bfloat16").block_size == 400


def test_fewer_graphs_take_less(planned):
    def graphs(**config):
        return planned(LLAMA_8B, compilation_config=config).graphs_bytes

    assert graphs() > graphs(max_cudagraph_capture_size=64) > graphs(cudagraph_capture_sizes=[64])
    assert graphs(cudagraph_mode="NONE") == graphs(mode=0, cudagraph_mode="PIECEWISE") == 0


def test_a_given_number_of_pages_is_exact_and_must_fit(planned):
    result = planned(LLAMA_8B, num_gpu_blocks_override=10_000)
    assert (result.fits, result.kv_tokens, "kv_tokens" in result.ranges) == (True, 160_000, False)
    assert "free memory" in planned(LLAMA_8B, num_gpu_blocks_override=40_000).problem


@pytest.mark.parametrize("fault", ["another model's", "damaged"])
def test_a_calibration_in_the_config_that_cannot_be_used_gets_a_note(planned, request, fault):
    calibration = json.loads((request.path.parents[1] / "policy/version-1.json").read_text())
    stored = calibration if fault == "another model's" else calibration | {"version": "one"}
    result = planned(LLAMA_8B | {"thresher_config": stored})
    (note,) = result.notes
    assert "calibration in config.json cannot be used" in note
    assert result.command.startswith("vllm serve") and not result.workspace_bytes
