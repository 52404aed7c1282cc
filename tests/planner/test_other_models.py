"""Models of no known family, without vLLM. tests/engine has vLLM build the same ones."""

import json
import sys

import huggingface_hub
import pytest
from planner.examples import (
    CONVOLUTIONS,
    GIB,
    LLAMA_8B,
    damaged,
    dense,
    needs_todays_models,
    plan_with,
    save,
    todays_models,
    write_header,
)
from transformers import AutoConfig

from thresher import ThresherError
from thresher.models.architecture import is_known, read_architecture
from thresher.models.config import ModelConfig
from thresher.planner import built

NEW = LLAMA_8B | {"architectures": ["NewForCausalLM"]}
SMALL = dense(6, 512, 8, 4, 1024, 4096, "New")
WINDOWS = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 3}
COMPRESSED = SMALL | {
    "compress_ratios": [0, 4, 128, 4, 128, 4],
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "sliding_window": 128,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 512,
}
KDA = {"kda_layers": [1, 2, 4, 5], "num_heads": 4, "head_dim": 128, "short_conv_kernel_size": 4}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
INDEXED = {"sparse_attention_freq": [0, 1] * 3, "sparse_index_dim": 128}
INDEXED |= {"sparse_num_index_heads": 4, "sparse_block_size": 128}
PRUNED = [{"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 2}}] * 4
PRUNED += [
    {"attention": {"no_op": True}, "ffn": {"no_op": no_op, "ffn_mult": 1}}
    for no_op in (True, False)
]
KINDS = [
    (WINDOWS | {"global_head_dim": 128}, 3 * 2048, 16),
    (WINDOWS | {"per_layer_config": {"01": {"num_key_value_heads": 2}}}, 512 + 2 * 1024, 32),
    (WINDOWS | {"num_kv_shared_layers": 2}, 2 * 1024, 16),
    ({"hybrid_layer_pattern": [0, 1, 1] * 2, "sliding_window": 64, "v_head_dim": 32}, 2 * 768, 16),
    (LATENT | {"linear_attn_config": KDA}, 2 * 1152, 240),
    ({"sparse_attention_config": INDEXED}, 6 * 1024 + 3 * 256, 128),
    ({"block_configs": PRUNED}, 4 * 512, 16),
    (COMPRESSED, round((3 * (37440 + 8640) + 2 * 1728) / 256), 256),
]


def test_the_standard_fields_give_a_known_familys_figures_with_a_wider_range(planned):
    known, new = planned(LLAMA_8B), planned(NEW)
    assert (new.weights_bytes, new.kv_tokens) == (known.weights_bytes, known.kv_tokens)
    assert new.ranges["kv_tokens"][0] < known.ranges["kv_tokens"][0]
    assert "NewForCausalLM is of no known family" in new.notes[0]


@pytest.mark.parametrize(("fields", "token_bytes", "page_size"), KINDS)
def test_each_kind_of_cache_is_told_by_its_fields(planned, fields, token_bytes, page_size):
    result, halved = (planned(SMALL | fields, tensor_parallel_size=ranks) for ranks in (1, 2))
    assert halved.weights_bytes < result.weights_bytes
    assert result.fits and result.kv_bytes_per_token == token_bytes
    assert result.block_size % page_size == 0


@pytest.mark.parametrize("fields", [kind[0] for kind in KINDS])
def test_any_damaged_field_is_read_or_refused_in_one_line(fields):
    refused = 0
    for config in damaged(SMALL | fields):
        try:
            read_architecture(ModelConfig("model", config))
        except ThresherError as error:
            refused += "\n" not in str(error)
    assert refused > 50


def test_older_names_of_the_fields_are_read(planned):
    sizes = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
    result = planned({"architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": True} | sizes)
    assert result.weights_bytes == pytest.approx(2 * 124.4e6, rel=0.03)
    assert (result.kv_bytes_per_token, result.max_model_len) == (12 * 2 * 768 * 2, 1024)


def test_what_a_model_demands_is_put_into_its_command(planned):
    assert planned(COMPRESSED).command.endswith("--kv-cache-dtype fp8 --block-size 256")
    with pytest.raises(ThresherError, match="takes only --kv-cache-dtype fp8"):
        planned(COMPRESSED, kv_cache_dtype="bfloat16")


def test_the_weights_of_a_model_on_the_hub_come_from_its_headers(monkeypatch, tmp_path):
    def headers(model, revision):
        return huggingface_hub.get_local_safetensors_metadata(tmp_path / "remote")

    local = save(tmp_path / "cache", NEW)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: local / name)
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", headers)
    assert "the Hugging Face Hub gave no safetensors" in plan_with("some/model").notes[1]
    write_header(save(tmp_path / "remote", NEW) / "model.safetensors", {"w": ("BF16", 10 * GIB)})
    result = plan_with("some/model")
    assert result.weights_source == "safetensors"
    assert result.weights_bytes == pytest.approx(20 * GIB, rel=0.005)


def test_a_vllm_that_cannot_build_the_model_leaves_it_to_the_fields(planned, monkeypatch, tmp_path):
    """The stand-in for vLLM copies the config that it is given, and fails."""
    script = f"import shutil, sys; shutil.copy(sys.argv[1] + '/config.json', '{tmp_path}'); exit(3)"
    monkeypatch.setattr(built, "COMMAND", [sys.executable, "-c", script])
    for module in "releases", "source":
        monkeypatch.setattr(f"thresher.planner.{module}.installed_version", lambda: "0.26.0")
    code = {"auto_map": {"AutoConfig": "theirs.Config"}}
    result = planned(NEW | code | {"vision_config": code})
    assert result.fits and "vLLM could not build it here (exit status 3)" in result.notes[0]
    assert json.loads((tmp_path / "config.json").read_text()) == NEW | {"vision_config": {}}
    with pytest.raises(ThresherError, match=r"only vLLM can size.*exit status 3"):
        planned(CONVOLUTIONS)


@needs_todays_models
def test_every_model_that_aiconfigurator_lists_is_planned(planned):
    models = todays_models()
    assert len(models) >= 86
    for name, config in models.items():
        result = planned(config, kv_cache_memory_bytes=500 * GIB)
        assert result.fits and result.weights_bytes > GIB, name


@needs_todays_models
@pytest.mark.parametrize(
    "name",
    ["google--gemma-4-26B-A4B", "deepseek-ai--DeepSeek-V4-Flash"],
)
def test_a_config_means_the_same_once_transformers_has_saved_it(tmp_path, name):
    AutoConfig.from_pretrained(save(tmp_path, todays_models()[name])).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    before, after = (ModelConfig(name, config) for config in (todays_models()[name], saved))
    assert not is_known(after)
    assert read_architecture(after).layers == read_architecture(before).layers
