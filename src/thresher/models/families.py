"""The architectures whose layers are known exactly, and are checked against real starts."""

from dataclasses import dataclass, field
from typing import Any

from thresher.models import layers, vision


@dataclass(frozen=True)
class Family:
    """`defaults` are those of transformers, for fields that a config may leave out."""

    model_type: str
    read_layers: layers.Reader
    defaults: dict[str, Any] = field(default_factory=dict)
    mha_by_default: bool = False  # else the config must count its KV heads


def _window(size: int, pattern: int, **defaults: Any) -> dict[str, Any]:
    return {"sliding_window": size, "sliding_window_pattern": pattern, **defaults}


_TIED = {"tie_word_embeddings": True}
_GEMMA = {"head_dim": 256, **_TIED}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3 = {"head_dim": 128, **_QWEN}
_QWEN_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "attn_output_gate": True}
_GLM = {"partial_rotary_factor": 0.5}
_DSA = {"index_skip_topk_offset": 2}

FAMILIES = {
    "Cohere2ForCausalLM": Family("cohere2", layers.dense, _window(4096, 4, **_TIED), True),
    "CohereForCausalLM": Family("cohere", layers.dense, _TIED, True),
    "DeepseekV2ForCausalLM": Family("deepseek_v2", layers.deepseek, {}, True),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", layers.deepseek, {}, True),
    "DeepseekV32ForCausalLM": Family("deepseek_v32", layers.deepseek_sparse, _DSA, True),
    "Gemma2ForCausalLM": Family("gemma2", layers.dense, _window(4096, 2, **_GEMMA)),
    "Gemma3ForCausalLM": Family("gemma3_text", layers.dense, _window(4096, 6, **_GEMMA)),
    "GemmaForCausalLM": Family("gemma", layers.dense, _GEMMA),
    "Glm4ForCausalLM": Family("glm4", layers.dense, {"head_dim": 128, **_GLM}),
    "Glm4MoeForCausalLM": Family("glm4_moe", layers.glm_moe, _GLM),
    "Glm4MoeLiteForCausalLM": Family(
        "glm4_moe_lite", layers.deepseek, {"first_k_dense_replace": 1}, True
    ),
    "GlmMoeDsaForCausalLM": Family("glm_moe_dsa", layers.deepseek_sparse, _DSA, True),
    "GPTNeoXForCausalLM": Family("gpt_neox", layers.ungated, {"rotary_pct": 0.25}, True),
    "GptOssForCausalLM": Family("gpt_oss", layers.gpt_oss, _window(128, 2, head_dim=64)),
    "GraniteForCausalLM": Family("granite", layers.dense, {}, True),
    "GraniteMoeForCausalLM": Family("granitemoe", layers.mixtral, {}, True),
    "GraniteMoeHybridForCausalLM": Family("granitemoehybrid", layers.granite_hybrid, {}, True),
    "Llama4ForCausalLM": Family(
        "llama4_text",
        layers.llama4,
        {"head_dim": 128, "attention_chunk_size": 8192, "interleave_moe_layer_step": 1},
    ),
    "LlamaForCausalLM": Family("llama", layers.dense, {}, True),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", layers.mixtral, {"head_dim": 128}),
    "Ministral3ForCausalLM": Family("ministral3", layers.dense, {"head_dim": 128}),
    "MistralForCausalLM": Family("mistral", layers.dense, {"sliding_window": 4096}),
    "MixtralForCausalLM": Family("mixtral", layers.mixtral),
    "NemotronHForCausalLM": Family(
        "nemotron_h", layers.nemotron_h, {"head_dim": 128, "mamba_ssm_cache_dtype": "float32"}
    ),
    "Olmo3ForCausalLM": Family("olmo3", layers.dense, _window(4096, 4), True),
    "OlmoeForCausalLM": Family("olmoe", layers.mixtral, {}, True),
    "OPTForCausalLM": Family("opt", layers.ungated, _TIED, True),
    "Phi3ForCausalLM": Family("phi3", layers.dense, {}, True),
    "Qwen2ForCausalLM": Family("qwen2", layers.dense, _QWEN),
    "Qwen2MoeForCausalLM": Family("qwen2_moe", layers.qwen_moe, _QWEN),
    "Qwen3ForCausalLM": Family("qwen3", layers.dense, _QWEN3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", layers.qwen_moe, {"use_sliding_window": False}),
    "Qwen3NextForCausalLM": Family("qwen3_next", layers.qwen_hybrid, _QWEN_HYBRID),
    "SeedOssForCausalLM": Family("seed_oss", layers.dense, {"head_dim": 128}),
}


@dataclass(frozen=True)
class Multimodal:
    """A vision tower before a language model, whose config is nested or lies beside the tower's."""

    model_type: str
    language_model: Family
    read_tower: vision.Reader


# Gemma 3's published configs leave out every size that equals the default.
_GEMMA3_SIZES = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
}
_GEMMA3 = Family("gemma3_text", layers.dense, _window(4096, 6, **_GEMMA, **_GEMMA3_SIZES))

MULTIMODAL = {
    "Gemma3ForConditionalGeneration": Multimodal("gemma3", _GEMMA3, vision.siglip),
    "Llama4ForConditionalGeneration": Multimodal(
        "llama4", FAMILIES["Llama4ForCausalLM"], vision.llama4
    ),
    "Mistral3ForConditionalGeneration": Multimodal(
        "mistral3", FAMILIES["MistralForCausalLM"], vision.pixtral
    ),
    "Qwen2_5_VLForConditionalGeneration": Multimodal(
        "qwen2_5_vl", FAMILIES["Qwen2ForCausalLM"], vision.qwen2
    ),
    "Qwen3_5ForConditionalGeneration": Multimodal(
        "qwen3_5", FAMILIES["Qwen3NextForCausalLM"], vision.qwen3
    ),
    "Qwen3_5MoeForConditionalGeneration": Multimodal(
        "qwen3_5_moe", FAMILIES["Qwen3NextForCausalLM"], vision.qwen3
    ),
    "Qwen3VLForConditionalGeneration": Multimodal(
        "qwen3_vl", FAMILIES["Qwen3ForCausalLM"], vision.qwen3
    ),
    "Qwen3VLMoeForConditionalGeneration": Multimodal(
        "qwen3_vl_moe", FAMILIES["Qwen3MoeForCausalLM"], vision.qwen3
    ),
}
