"""Configs and records that the planner's tests share."""

import json
import os
from pathlib import Path

import pytest

from thresher.planner import EngineSettings, plan

MIB, GIB = 1 << 20, 1 << 30
_CASES = os.environ.get("THRESHER_TEST_CASES")
CASES = Path(_CASES or os.devnull)
needs_cases = pytest.mark.skipif(
    not _CASES, reason="set THRESHER_TEST_CASES to a folder of public configs and logs"
)
_AICONFIGURATOR = os.environ.get("THRESHER_TEST_AICONFIGURATOR")
needs_todays_models = pytest.mark.skipif(
    not _AICONFIGURATOR, reason="set THRESHER_TEST_AICONFIGURATOR; see .ci/install-aiconfigurator"
)
RECORDS = Path(os.environ.get("THRESHER_TEST_STARTS", Path(__file__).with_name("starts.json")))
STARTS = {start["name"]: start for start in json.loads(RECORDS.read_text())["starts"]}
WITH_ADDITIONS = [
    start
    for start in STARTS.values()
    if {"enable_lora", "speculative_config", "quantization"} & start["options"].keys()
    or "sparse_attention_config" in start["config"]
]
OF_EACH_ARCHITECTURE = list(
    {start["config"]["architectures"][0]: name for name, start in reversed(STARTS.items())}.values()
)
PUBLIC_CONFIGS = sorted(CASES.glob("configs/*.json")) if _CASES else []


def public_records(name):
    return json.loads((CASES / name).read_text()) if _CASES else []


def dense(layers, hidden, heads, kv_heads, width, vocab=32000, family="Llama", **more):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
    } | more


def deepseek(family="DeepseekV3", **more):
    """With 671B parameters in FP8."""
    sizes = {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    return dense(61, 7168, 128, 128, 18432, 129280, family, **sizes | more)


LLAMA_8B = dense(32, 4096, 32, 8, 14336, 128256)
LLAMA_70B = dense(80, 8192, 64, 8, 28672, 128256)
MLA = deepseek()
DSA = deepseek("DeepseekV32", index_n_heads=64, index_head_dim=128, index_topk=2048)
MXFP4_120B = dense(36, 2880, 64, 8, 2880, 201088, "GptOss") | {
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
DELTANET_27B = dense(64, 5120, 24, 4, 17408, 248320, "Qwen3Next") | {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}


CONVOLUTIONS = dense(8, 256, 4, 2, 512, 1024, "Lfm2") | {
    "model_type": "lfm2",
    "layer_types": ["conv", "conv", "conv", "full_attention"] * 2,
    "conv_L_cache": 3,
    "conv_dim": 256,
    "block_dim": 256,
    "block_auto_adjust_ff_dim": False,
}


def save(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plan_with(model, **arguments):
    """Takes vLLM's flags and the planner's own together."""
    flags = {k: arguments.pop(k) for k in [*arguments] if k in EngineSettings.__dataclass_fields__}
    if "gpu_memory" not in arguments and "kv_cache_memory_bytes" not in flags:
        arguments.setdefault("gpu", "H100")
    return plan(model, EngineSettings(**flags), **{"vllm_version": "0.26"} | arguments)


def todays_models():
    """The configs that aiconfigurator ships, by name, each with ModelOpt's file folded in."""
    found = {}
    pattern = "lib/*/site-packages/aiconfigurator_core/model_configs/*_config.json"
    for path in sorted(Path(_AICONFIGURATOR).glob(pattern)) if _AICONFIGURATOR else ():
        name = path.name.removesuffix("_config.json")
        if not name.endswith("hf_quant"):
            found[name] = json.loads(path.read_text())
            if (modelopt := path.with_name(f"{name}_hf_quant_config.json")).exists():
                found[name].setdefault("quantization_config", json.loads(modelopt.read_text()))
    return found


def places(part):
    """Each (container, key) of a document, nested ones too. Of a list, only its first entry."""
    for key in sorted(part) if isinstance(part, dict) else range(len(part[:1])):
        yield part, key
        if isinstance(part[key], dict | list):
            yield from places(part[key])


def damaged(config):
    config = json.loads(json.dumps(config))
    for part, key in [*places(config)]:
        sound = part[key]
        for part[key] in None, -1, 0, "8", [], [[]], {"a": 1}, 1.5, True, 1e30:
            yield config
        part[key] = sound


def write_header(path, tensors):
    """`tensors` maps names to a type and a number of elements. The data is left out."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, elements) in tensors.items():
        start, end = end, end + elements * {"F32": 4, "BF16": 2, "U8": 1}[dtype]
        header[name] = {"dtype": dtype, "shape": [elements], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
