"""Reading a model: a config as people save it, its quantization and its safetensors."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from planner.examples import (
    DSA,
    GIB,
    LLAMA_8B,
    MIB,
    OF_EACH_ARCHITECTURE,
    STARTS,
    damaged,
    dense,
    places,
    plan_with,
    save,
    write_header,
)
from transformers import AutoConfig

from thresher import ThresherError
from thresher.models.architecture import read_architecture
from thresher.models.config import ModelConfig
from thresher.models.families import FAMILIES
from thresher.models.fields import Fields
from thresher.models.quantization import read_quantization

SMALL = dense(4, 512, 8, 2, 1024, 4096)
CONFIGS = {name: start["config"] for name, start in STARTS.items()}


def figures(result):
    return {k: v for k, v in result.to_json().items() if k not in ("model", "command")}


def shape(config):
    model = read_architecture(ModelConfig("model", config))
    return model.layers, model.tied, model.vocab_size, model.rope.rows, model.tower


def test_every_language_model_has_a_recorded_start():
    assert FAMILIES.keys() <= {config["architectures"][0] for config in CONFIGS.values()}


@pytest.mark.parametrize("name", OF_EACH_ARCHITECTURE)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(tmp_path, name):
    AutoConfig.from_pretrained(save(tmp_path, CONFIGS[name])).save_pretrained(tmp_path)
    assert shape(json.loads((tmp_path / "config.json").read_text())) == shape(CONFIGS[name])


def test_a_file_with_a_bom_crlf_and_nulls_gives_the_same_plan(planned, tmp_path):
    nulls = "head_dim sliding_window rope_scaling quantization_config text_config layer_types"
    config = LLAMA_8B | dict.fromkeys([*nulls.split(), "tie_word_embeddings", "torch_dtype"])
    text = "\n" + json.dumps(config | {"hidden_size": 4096.0}, indent=2) + "\n\n"
    path = tmp_path / "Saved Config.JSON"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert figures(plan_with(path)) == figures(planned(LLAMA_8B))


QUANTIZED = [name for name, config in CONFIGS.items() if "quantization_config" in config]


@pytest.mark.parametrize("name", dict.fromkeys(OF_EACH_ARCHITECTURE + QUANTIZED))
def test_any_damaged_field_is_read_or_refused_in_one_line(name):
    refused = 0
    for config in damaged(CONFIGS[name]):
        try:
            read_architecture(ModelConfig(name, config))
            read_quantization(Fields(config).part("quantization_config").values)
        except ThresherError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 50


@given(st.data())
def test_a_damaged_field_is_refused_or_harmless_and_never_a_traceback(planned, data):
    config = json.loads(json.dumps(CONFIGS[data.draw(st.sampled_from(sorted(CONFIGS)))]))
    part, name = data.draw(st.sampled_from([*places(config)]))
    part[name] = data.draw(st.sampled_from([None, -1, "8", [], {"a": 1}, 1.5, True, 1e30]))
    try:
        assert planned(config).weights_bytes > 0
    except ThresherError as error:
        assert "\n" not in str(error)


def test_a_fault_of_our_own_is_not_blamed_on_the_config(planned, monkeypatch):
    monkeypatch.setattr("thresher.models.architecture.read_rope", lambda fields: fields.typo)
    with pytest.raises(AttributeError, match="typo"):
        planned(SMALL)


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 65536}


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ({"max_position_embeddings": 65536, "rope_scaling": YARN}, 131072),
        ({"max_position_embeddings": 131072, "rope_parameters": YARN}, 131072),
        ({"max_position_embeddings": 163840, "rope_scaling": YARN}, 163840),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4}}, 16384),
        ({"max_position_embeddings": 8192, "rope_scaling": YARN | {"rope_type": "llama3"}}, 8192),
        ({"max_position_embeddings": 8192, "rope_scaling": YARN, "model_type": "gemma3"}, 8192),
        ({"max_position_embeddings": 8192, "model_max_length": 131072}, 131072),
        ({"n_positions": 1024}, 1024),
    ],
)
def test_a_models_longest_length_counts_its_rope_scaling(config, longest):
    assert ModelConfig("model", config).max_len == longest


@pytest.mark.parametrize("scheme", ["FP8", "fp8", {"num_bits": 8, "type": "float"}])
def test_the_caches_scheme_is_a_word_or_an_object(planned, scheme):
    quantized = {"quantization_config": {"quant_algo": "FP8", "kv_cache_scheme": scheme}}
    assert planned(dense(2, 256, 4, 2, 512) | quantized).kv_bytes_per_token == 512


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["JambaForCausalLM"], "mamba_d_state": 16}, "only vLLM can size"),
        ({"architectures": ["BertForMaskedLM"]}, "no causal language model"),
        ({"architectures": None, "num_attention_heads": None}, "heads' is null.*no known family"),
        ({"hidden_size": None}, "'hidden_size' is null"),
        ({"num_hidden_layers": -2}, "num_hidden_layers must be"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"vocab_size": "4096"}, "vocab_size must be a number"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"architectures": ["Qwen3ForCausalLM"], "head_dim": None}, "'head_dim' is null"),
        ({"architectures": ["Qwen2ForCausalLM"], "num_key_value_heads": None}, "heads' is null"),
        ({"layer_types": ["full_attention"]}, "an entry for each of 4 layers"),
        ({"architectures": ["NemotronHForCausalLM"], "hybrid_override_pattern": "----"}, "without"),
        ({"layer_types": ["conv"] * 4}, "holds 'conv'"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, "'sliding_window' is miss"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' can be sized only from"),
        ({"quantization_config": {"quant_method": "awq"}}, "'bits' is missing"),
    ],
)
def test_what_cannot_be_sized_is_refused_by_name(planned, change, message):
    with pytest.raises(ThresherError, match=message):
        planned(SMALL | change)


@pytest.mark.parametrize("name", sorted(SMALL.keys() - {"architectures", "num_key_value_heads"}))
def test_a_missing_size_is_named(planned, name):
    with pytest.raises(ThresherError, match=f"'{name}' is missing"):
        planned({key: value for key, value in SMALL.items() if key != name})


@pytest.mark.parametrize(
    ("layers", "hidden", "heads", "embedding", "parameters"),
    [(12, 768, 12, 768, 125.2e6), (24, 1024, 16, 512, 331.2e6), (40, 5120, 40, 5120, 12.85e9)],
)
def test_opt_has_its_published_size(planned, layers, hidden, heads, embedding, parameters):
    config = {
        "model_type": "opt",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "ffn_dim": 4 * hidden,
        "word_embed_proj_dim": embedding,
        "vocab_size": 50272,
        "max_position_embeddings": 2048,
    }
    result = planned(config)
    assert 0.999 < result.weights_bytes / (2 * parameters) < 1.03  # the allocator's waste
    assert result.kv_bytes_per_token == 2 * 2 * layers * hidden


def test_a_window_that_is_switched_off_is_ignored(planned):
    config = SMALL | {"architectures": ["Qwen2ForCausalLM"], "sliding_window": 128}
    assert planned(config | {"use_sliding_window": False}).blocks_per_request == 131072 // 16
    on = config | {"use_sliding_window": True, "max_window_layers": 0}
    assert planned(on).blocks_per_request == (128 + 2 * 8192) // 16 + 1


@pytest.mark.parametrize(
    ("sharing", "indexers"),
    [({"index_topk_freq": 4}, 16), ({"index_topk_pattern": "FSS" * 20}, 21)],
)
def test_a_layer_that_shares_an_indexer_has_no_cache_for_one(planned, sharing, indexers):
    result = planned(DSA | sharing, kv_cache_memory_bytes=GIB)
    assert result.kv_bytes_per_token == 61 * 1152 + indexers * 132


INT8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
FP4 = {"targets": ["re:.*up_proj"], "weights": {"num_bits": 4, "type": "float", "group_size": 16}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1}
MIXED = {
    "model.language_model.layers.1.mlp": {"quant_algo": "W4A16_NVFP4"},
    "lm_head": {"quant_algo": "FP8"},
}


@pytest.mark.parametrize(
    ("document", "bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp.up", "self_attn"]}, "-88-"),
        ({"quant_method": "FP8", "ignored_layers": ["model.layers.1."]}, "--8-"),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn"]}, "-44-"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, "-4-8"),
        ({"quant_method": "mxfp4"}, "----"),
        (
            GPTQ | {"lm_head": True, "dynamic": {"-:.*attn.*": {}, r"+:.*\.11\.": {"bits": 8}}},
            "-484",
        ),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "4---"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": INT8, "b": FP4}}, "844-"),
    ],
)
def test_each_module_gets_the_scheme_that_its_checkpoint_gives_it(document, bits):
    names = "layers.1.self_attn.q_proj", "layers.1.mlp.up_proj", "layers.11.mlp.up_proj", "lm_head"
    schemes = map(read_quantization(document).scheme, names)
    assert "".join(str(scheme.bits) if scheme else "-" for scheme in schemes) == bits


def test_modelopts_own_file_sets_the_weights_and_the_cache(planned, tmp_path):
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    save(tmp_path, LLAMA_8B)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    result = plan_with(tmp_path)
    matrices, tables = 32 * 218_103_808, 2 * 128256 * 4096 * 2
    assert result.weights_bytes == pytest.approx(matrices * 4.5 / 8 + tables, rel=0.02)
    assert result.kv_bytes_per_token == planned(LLAMA_8B).kv_bytes_per_token // 2


def test_safetensors_decide_the_weights_without_what_vllm_skips(tmp_path):
    config = SMALL | {"tie_word_embeddings": True, "max_position_embeddings": 1024}
    save(tmp_path, config | {"quantization_config": {"quant_method": "bitsandbytes"}})
    loaded = {"model.layers.3.w": ("U8", 2 * GIB), "model.embed_tokens.weight": ("F32", GIB)}
    skipped = dict.fromkeys(["model.layers.4.w", "mtp.fc.weight", "lm_head.weight"], ("U8", GIB))
    write_header(tmp_path / "model.safetensors", loaded | skipped)
    write_header(tmp_path / "consolidated.safetensors", loaded)
    whole, half = (plan_with(tmp_path / "config.json", tensor_parallel_size=n) for n in (1, 2))
    assert whole.weights_source == "safetensors"
    assert whole.weights_bytes == pytest.approx(4 * GIB, abs=MIB)
    assert half.weights_bytes == pytest.approx(2 * GIB, rel=0.01)


def test_a_real_checkpoint_agrees_with_its_config(planned, model_folder):
    result = plan_with(model_folder)
    alone = planned(json.loads((model_folder / "config.json").read_text()))
    assert (result.weights_source, alone.weights_source) == ("safetensors", "config")
    assert result.weights_bytes == pytest.approx(alone.weights_bytes, rel=0.005)


@pytest.mark.parametrize("fault", ["pointer", "cut", "list", "offsets", "shard", "index"])
def test_an_incomplete_download_is_noted_and_the_config_decides(planned, tmp_path, fault):
    path = save(tmp_path, SMALL) / "model.safetensors"
    write_header(path, {"w": ("BF16", GIB)})
    if fault == "pointer":
        path.write_text("version 1\noid sha256:0\n")
    elif fault == "cut":
        path.write_bytes(path.read_bytes()[:20])
    elif fault == "list":
        path.write_bytes((2).to_bytes(8, "little") + b"[]")
    elif fault == "offsets":
        path.write_bytes(path.read_bytes().replace(b"[0, ", b'["",'))
    elif fault == "shard":
        path.rename(tmp_path / "model-00001-of-00002.safetensors")
    else:
        index = {"weight_map": {"w": path.name, "v": "other.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    result = plan_with(tmp_path)
    assert result.weights_bytes == planned(SMALL).weights_bytes
    assert "from the config alone" in result.notes[0]
