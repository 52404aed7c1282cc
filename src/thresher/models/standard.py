"""Reads the layers of a model that no family covers, from the fields that configs have in common.

A field counts for what it means in vLLM's code for the models that use it. The model's name plays
no part, so a new model that reuses these fields is read without a change here.
"""

import re
from dataclasses import replace
from typing import Any

from thresher.errors import ThresherError
from thresher.integers import round_up
from thresher.models import layers
from thresher.models.fields import Fields
from thresher.models.rope import has_positions
from thresher.models.sublayers import (
    Attention,
    Compressed,
    Experts,
    Layer,
    Linear,
    Matrices,
    Mlp,
    Recurrent,
    Sublayer,
)

_SYNONYMS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    "head_dim": ("kv_channels",),
    "vocab_size": ("padded_vocab_size",),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts", "moe_top_k", "moe_k"),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size", "share_expert_dim"),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
}
_LAYER_TYPES = {
    "full_attention": "full",
    "attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
}
_OTHER_STATE = re.compile(r"mamba|ssm|^conv_|state_size|d_state|^attn_layer_|^attn_type_list")
"""Fields that tell of a recurrent state which these readers cannot size."""

_UNGATED = ("gelu", "gelu_new", "gelu_fast", "relu", "relu2", "xielu")


def in_common_words(values: dict[str, Any]) -> Fields:
    """The config with each size under its usual name."""
    given = {name: value for name, value in values.items() if value is not None}
    usual = {
        name: given[other]
        for name, others in _SYNONYMS.items()
        for other in reversed(others)
        if other in given and name not in given
    }
    if given.get("multi_query") is True and not given.get("new_decoder_architecture"):
        usual["num_key_value_heads"] = 1
    if not has_positions(Fields(values)):
        usual["max_position_embeddings"] = 2048  # as vLLM assumes
    return Fields(values | usual)


def _switches(fields: Fields, name: str, count: int) -> list[bool] | None:
    """A list with a 0 or a 1 for each layer. Entries for draft layers may follow."""
    if not isinstance(fields.get(name), list):
        return None
    entries = fields.read(name, list[int | bool])
    if len(entries) < count:
        raise ThresherError(f"{name} must have an entry for each of {count} layers")
    return [bool(entry) for entry in entries[:count]]


def _kinds(fields: Fields) -> list[str]:
    count = fields.num_layers
    if recurrent := fields.part("linear_attn_config").read("kda_layers", list[int]):
        return ["recurrent" if i + 1 in recurrent else "full" for i in range(count)]
    if listed := fields.read("layer_types", list[str]):
        trimmed = Fields({"num_hidden_layers": count, "layer_types": listed[:count]})
        return trimmed.per_layer("layer_types", _LAYER_TYPES) or []
    if sliding := _switches(fields, "hybrid_layer_pattern", count):
        return ["sliding" if is_sliding else "full" for is_sliding in sliding]
    if interval := fields.optional("full_attention_interval"):
        return ["recurrent" if (i + 1) % interval else "full" for i in range(count)]
    if not fields.get("sliding_window") or fields.get("use_sliding_window") is False:
        return ["full"] * count
    interval = fields.optional("sliding_window_pattern")
    return ["full" if interval and not (i + 1) % interval else "sliding" for i in range(count)]


def _own_sizes(fields: Fields, index: int, kind: str) -> Fields:
    """The config as it holds for one layer, where kinds of layer or single layers differ."""
    own: dict[str, Any] = {}
    for name in "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim":
        apart = f"swa_{name}" if kind == "sliding" else f"global_{name}"
        if kind != "sliding" and name == "num_key_value_heads" and fields.flag("attention_k_eq_v"):
            apart = "num_global_key_value_heads"
        if fields.get(apart) is not None:
            own[name] = fields.get(apart)
    for key, sizes in (fields.read("per_layer_config", dict[Any, dict[str, Any]]) or {}).items():
        if str(key).lstrip("0") == str(index).lstrip("0"):
            own |= sizes
    return Fields({**fields.values, **own}) if own else fields


def _attention(fields: Fields, index: int, kind: str) -> Layer:
    heads, hidden = fields.size("num_attention_heads"), fields.size("hidden_size")
    kv_heads = fields.optional("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ThresherError(f"{heads} attention heads cannot share {kv_heads} KV heads")
    head_dim = fields.optional("head_dim", max(hidden // heads, 1))
    v_dim = fields.optional("v_head_dim", head_dim)
    attention = Attention(
        heads,
        kv_heads,
        head_dim,
        window=fields.size("sliding_window", "sliding_window_size") if kind == "sliding" else 0,
        chunk=fields.size("attention_chunk_size") if kind == "chunked" else 0,
        gated=fields.flag("attn_output_gate"),
        narrow_v_dim=v_dim * (v_dim != head_dim),
        borrows=index >= fields.num_layers - fields.optional("num_kv_shared_layers") > 0,
    )
    sparse = fields.part("sparse_attention_config")
    indexed = _switches(sparse, "sparse_attention_freq", fields.num_layers)
    if not (indexed and indexed[index]):
        return (attention,)
    width = sparse.size("sparse_index_dim")
    queries = Linear(
        "self_attn.index_q_proj", width * sparse.size("sparse_num_index_heads"), hidden
    )
    keys = Linear("self_attn.index_k_proj", width, hidden)
    return replace(attention, index_dim=width), Matrices((keys,), (queries,))


def _recurrent(fields: Fields) -> Layer:
    """Gated DeltaNet, or Kimi's kind of it, which has a decay for each channel."""
    kimi = fields.part("linear_attn_config")
    if not kimi.values:
        return (layers.delta_net(fields),)
    heads, width, kernel = map(kimi.size, ("num_heads", "head_dim", "short_conv_kernel_size"))
    decay = Linear("self_attn.f_b_proj", heads * width, width)
    state = Recurrent(heads, width, heads, width, kernel, True, "self_attn", delta=True)
    return state, Matrices(sliced=(decay,))


def _compressed(fields: Fields) -> list[Layer]:
    ratios = fields.read("compress_ratios", list[int])
    if ratios is None:  # as transformers saves them
        rates = fields.read("compress_rates", dict[str, int]) or {}
        ratios = [rates.get(kind, 0) for kind in fields.require("layer_types", list[str])]
    if len(ratios) < fields.num_layers or not set(ratios) <= {0, 1, 4, 128}:
        raise ThresherError("compress_ratios must give each layer a ratio of 0, 4 or 128")
    names = "num_attention_heads", "head_dim", "qk_rope_head_dim", "q_lora_rank", "o_groups"
    heads, head_dim, rope_dim, q_rank, groups = map(fields.size, names)
    out_width, window = groups * fields.size("o_lora_rank"), fields.size("sliding_window")
    plain = Compressed(heads, head_dim, rope_dim, q_rank, out_width, groups, window, 0, None)
    by_ratio = {4: replace(plain, ratio=4, indexer=layers.indexer(fields))}
    by_ratio[128] = replace(plain, ratio=128)
    return [(by_ratio.get(ratio, plain),) for ratio in ratios[: fields.num_layers]]


def _mixers(fields: Fields) -> list[Layer]:
    """Of each layer, the part that looks at other tokens."""
    if fields.get("compress_ratios") or fields.get("compress_rates"):
        return _compressed(fields)
    if fields.get("kv_lora_rank") and fields.get("index_topk"):
        return [(latent,) for latent in layers.sparse_latents(fields)]
    mixers: list[Layer] = []
    for index, kind in enumerate(_kinds(fields)):
        if kind == "recurrent":
            mixers.append(_recurrent(fields))
        elif fields.get("kv_lora_rank"):
            latent = layers.latent(Fields({"q_lora_rank": None, **fields.values}))
            gates = latent.num_q_heads * latent.v_dim * fields.flag("mla_use_output_gate")
            gate = Linear("self_attn.g_proj", gates, fields.size("hidden_size"))
            mixers.append((latent, Matrices(sliced=(gate,))) if gates else (latent,))
        else:
            mixers.append(_attention(_own_sizes(fields, index, kind), index, kind))
    return mixers


def _mlp(fields: Fields) -> Mlp:
    """Without a width, it is GPT-2's."""
    if not (fields.get("dense_intermediate_size") or fields.get("intermediate_size")):
        return Mlp(4 * fields.size("hidden_size"), gated=False)
    gated = fields.word("hidden_act", "activation_function") not in _UNGATED
    return Mlp(fields.size("dense_intermediate_size", "intermediate_size"), gated)


def _experts(fields: Fields) -> Experts:
    """Their name matters, since a quantization config lists modules by name."""
    count, width = (
        fields.size("num_experts"),
        fields.size("moe_intermediate_size", "intermediate_size"),
    )
    owners = {
        "enable_moe_block": "",
        "o_lora_rank": "ffn.",
        "num_local_experts": "block_sparse_moe.",
    }
    owner = next((name for field, name in owners.items() if fields.get(field)), "mlp.")
    shared = fields.optional("shared_expert_intermediate_size")
    shared = shared or width * fields.optional("n_shared_experts")
    return Experts(
        count,
        fields.size("num_experts_per_tok", high=count),
        Mlp(width, name=f"{owner}experts.0"),
        Mlp(shared, name=f"{owner}shared_experts") if shared else None,
        latent=fields.optional("moe_latent_size"),
    )


def feed_forward(fields: Fields) -> list[Layer]:
    """Of each layer, the part that takes tokens one by one."""
    count = fields.num_layers
    if not fields.get("num_experts"):
        return [(_mlp(fields),)] * count
    experts = _experts(fields)
    if fields.flag("enable_moe_block"):  # beside the MLP, and not in its place
        return [(_mlp(fields), experts)] * count
    routed = _switches(fields, "moe_layer_freq", count)
    if kinds := fields.read("mlp_layer_types", list[str]):
        routed = [kind not in ("dense", "mlp") for kind in kinds[:count]]
    if routed is None or len(routed) != count:
        first, step = fields.optional("first_k_dense_replace"), fields.optional("moe_layer_freq", 1)
        routed = [i >= first and not i % step for i in range(count)]
    return [(experts,) if is_routed else (_mlp(fields),) for is_routed in routed]


def _searched(fields: Fields, layer: Fields) -> Layer:
    """A layer of a pruned model, which lists its own sizes and may lack either half."""
    attention, mlp, hidden = layer.part("attention"), layer.part("ffn"), fields.size("hidden_size")
    sublayers: list[Sublayer] = []
    if not attention.flag("no_op"):
        heads = fields.size("num_attention_heads")
        kv_heads = heads // attention.size("n_heads_in_group", high=heads)
        sublayers.append(Attention(heads, kv_heads, max(hidden // heads, 1)))
    if not mlp.flag("no_op"):
        width = mlp.optional("intermediate_size")
        width = width or round_up(int(2 * mlp.number("ffn_mult") * hidden / 3), 256)
        sublayers.append(Mlp(width))
    return tuple(sublayers) or (Matrices(),)


def _own_embeddings(fields: Fields) -> Layer:
    """Gemma's small models give every layer a table of embeddings."""
    if not (width := fields.optional("hidden_size_per_layer_input")):
        return ()
    rows, hidden = fields.size("vocab_size_per_layer_input"), fields.size("hidden_size")
    gates = Linear("per_layer_input_gate", 3 * width, hidden)
    return (Matrices((gates,), (Linear("embeddings", rows, width, quantizable=False),)),)


def read_layers(fields: Fields) -> list[Layer]:
    if listed := fields.read("block_configs", list[dict[str, Any]]):
        return [_searched(fields, Fields(layer)) for layer in listed[: fields.num_layers]]
    for name, value in fields.values.items():
        if value and _OTHER_STATE.search(name) and name != "mamba_ssm_dtype":
            raise ThresherError(f"{name} tells of a recurrent state that only vLLM can size")
    more = _own_embeddings(fields)
    return [
        (*mixer, *mlp, *more)
        for mixer, mlp in zip(_mixers(fields), feed_forward(fields), strict=True)
    ]
