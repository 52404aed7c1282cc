"""Reads the layers of each kind of model from its config."""

from collections.abc import Callable
from dataclasses import replace

from thresher.errors import ThresherError
from thresher.models.fields import Fields
from thresher.models.sublayers import (
    Attention,
    Experts,
    Indexer,
    Latent,
    Layer,
    Mlp,
    Recurrent,
    Sublayer,
)

Reader = Callable[[Fields], list[Layer]]

_FULL = {"full_attention": "full", "attention": "full"}
_RECURRENT = {"linear_attention": "recurrent", "mamba": "recurrent"}


def _attention(fields: Fields) -> Attention:
    heads = fields.size("num_attention_heads")
    kv_heads = fields.optional("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ThresherError(f"{heads} attention heads cannot share {kv_heads} KV heads")
    head_dim = fields.optional("head_dim", max(fields.size("hidden_size") // heads, 1))
    return Attention(heads, kv_heads, head_dim)


def _every(fields: Fields, name: str, kinds: dict[str, str], interval: int) -> list[bool]:
    """Whether each layer has full attention: by `layer_types`, or else every `interval`th."""
    if listed := fields.per_layer("layer_types", _FULL | kinds):
        return [kind == "full" for kind in listed]
    interval = fields.optional(name, interval)
    return [not interval or (i + 1) % interval == 0 for i in range(fields.num_layers)]


def _windowed(fields: Fields) -> list[Attention]:
    """As in vLLM, a window applies to every layer unless the layers are of two kinds."""
    attention, window = _attention(fields), fields.optional("sliding_window")
    if "use_sliding_window" in fields.values and not fields.flag("use_sliding_window"):
        window = 0
    full = _every(fields, "sliding_window_pattern", {"sliding_attention": "sliding"}, 0)
    mixed = len(set(full)) > 1
    if window and 0 < fields.optional("max_window_layers") < fields.num_layers:
        raise ThresherError("vLLM has no sliding window for only some layers of this model")
    if mixed and not window:
        fields.size("sliding_window")
    return [
        attention if mixed and is_full else replace(attention, window=window) for is_full in full
    ]


def _mlp(fields: Fields) -> Mlp:
    return Mlp(fields.size("intermediate_size"))


def _experts(fields: Fields, width: int, shared_width: int = 0, name: str = "mlp") -> Experts:
    count = fields.size("num_experts", "num_local_experts", "n_routed_experts")
    topk = fields.size("num_experts_per_tok", high=count)
    plural = "s" * bool(fields.get("n_routed_experts"))
    shared = Mlp(shared_width, name=f"{name}.shared_expert{plural}") if shared_width else None
    return Experts(count, topk, Mlp(width, name=f"{name}.experts.0"), shared)


def _qwen_mlps(fields: Fields) -> list[Sublayer]:
    step, dense = (
        fields.optional("decoder_sparse_step", 1),
        fields.read("mlp_only_layers", list[int]) or (),
    )
    widths = (
        fields.size("moe_intermediate_size"),
        fields.optional("shared_expert_intermediate_size"),
    )
    return [
        _mlp(fields) if i in dense or (i + 1) % step else _experts(fields, *widths)
        for i in range(fields.num_layers)
    ]


def _deepseek_mlps(fields: Fields) -> list[Sublayer]:
    first = fields.size("first_k_dense_replace", low=0)
    step = fields.optional("moe_layer_freq", 1)

    def experts() -> Experts:
        width = fields.size("moe_intermediate_size")
        return _experts(fields, width, width * fields.optional("n_shared_experts"))

    return [_mlp(fields) if i < first or i % step else experts() for i in range(fields.num_layers)]


def dense(fields: Fields) -> list[Layer]:
    return [(attention, _mlp(fields)) for attention in _windowed(fields)]


def ungated(fields: Fields) -> list[Layer]:
    mlp = Mlp(fields.size("ffn_dim", "intermediate_size"), gated=False)
    return [(_attention(fields), mlp)] * fields.num_layers


def mixtral(fields: Fields) -> list[Layer]:
    experts = _experts(fields, fields.size("intermediate_size"), name="block_sparse_moe")
    return [(attention, experts) for attention in _windowed(fields)]


def gpt_oss(fields: Fields) -> list[Layer]:
    experts = replace(_experts(fields, fields.size("intermediate_size")), bias=True)
    return [(attention, experts) for attention in _windowed(fields)]


def qwen_moe(fields: Fields) -> list[Layer]:
    return list(zip(_windowed(fields), _qwen_mlps(fields), strict=True))


def glm_moe(fields: Fields) -> list[Layer]:
    return [(_attention(fields), mlp) for mlp in _deepseek_mlps(fields)]


def llama4(fields: Fields) -> list[Layer]:
    attention, width = _attention(fields), fields.size("intermediate_size")
    chunked = replace(attention, chunk=fields.optional("attention_chunk_size"))
    step = fields.size("interleave_moe_layer_step")
    full = _every(fields, "no_rope_layer_interval", {"chunked_attention": "chunked"}, 4)
    if listed := fields.per_layer("no_rope_layers", {0: "full", 1: "chunked"}):
        full = [kind == "full" for kind in listed]
    mlp = Mlp(fields.size("intermediate_size_mlp"), name="feed_forward")
    experts = _experts(fields, width, width, name="feed_forward")
    return [
        (attention if is_full else chunked, mlp if (i + 1) % step else experts)
        for i, is_full in enumerate(full)
    ]


def latent(fields: Fields) -> Latent:
    sizes = map(fields.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    if "q_lora_rank" not in fields.values:  # null has a meaning
        fields.size("q_lora_rank")
    heads, q_rank = fields.size("num_attention_heads"), fields.optional("q_lora_rank")
    return Latent(heads, q_rank, next(sizes), next(sizes), next(sizes), next(sizes))


def indexer(fields: Fields) -> Indexer:
    return Indexer(*map(fields.size, ("index_n_heads", "index_head_dim", "index_topk")))


def sparse_latents(fields: Fields) -> list[Latent]:
    """Each layer's, with an indexer unless it reuses the choice of the layer before."""
    sharing = replace(latent(fields), sparse=True)
    choosing = replace(sharing, indexer=indexer(fields))
    pattern = fields.read("index_topk_pattern", list[str] | str)
    every, offset = fields.optional("index_topk_freq", 1), 2
    if fields.get("index_skip_topk_offset") is not None:
        offset = fields.size("index_skip_topk_offset", low=0)

    def shares(i: int) -> bool:
        return "S" in pattern[i : i + 1] if pattern else max(i - offset + 1, 0) % every > 0

    return [sharing if shares(i) else choosing for i in range(fields.num_layers)]


def deepseek(fields: Fields) -> list[Layer]:
    attention = latent(fields)
    return [(attention, mlp) for mlp in _deepseek_mlps(fields)]


def deepseek_sparse(fields: Fields) -> list[Layer]:
    return list(zip(sparse_latents(fields), _deepseek_mlps(fields), strict=True))


def delta_net(fields: Fields) -> Recurrent:
    names = "num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim", "conv_kernel_dim"
    heads, head_dim, groups, state, kernel = (fields.size(f"linear_{name}") for name in names)
    float32 = fields.get("mamba_ssm_dtype") == "float32"
    return Recurrent(heads, head_dim, groups, state, kernel, float32, "linear_attn", delta=True)


def qwen_hybrid(fields: Fields) -> list[Layer]:
    delta = delta_net(fields)
    attention = replace(_attention(fields), gated=fields.flag("attn_output_gate"))
    full = _every(fields, "full_attention_interval", _RECURRENT, 4)
    mlps = _qwen_mlps(fields) if "num_experts" in fields.values else [_mlp(fields)] * len(full)
    return [(attention if is_full else delta, mlp) for is_full, mlp in zip(full, mlps, strict=True)]


def granite_hybrid(fields: Fields) -> list[Layer]:
    fields.require("layer_types", list[str])
    kinds = fields.per_layer("layer_types", _FULL | _RECURRENT) or ()
    mlps: list[Sublayer] = []
    if fields.size("num_local_experts", low=0):
        mlps.append(_experts(fields, fields.size("intermediate_size"), name="block_sparse_moe"))
    if width := fields.size("shared_intermediate_size", low=0):
        mlps.append(Mlp(width, name="shared_mlp"))
    mamba, attention = granite_mamba(fields), _attention(fields)
    return [(attention if kind == "full" else mamba, *mlps) for kind in kinds]


def granite_mamba(fields: Fields) -> Recurrent:
    heads, groups, state, kernel = (
        fields.size(f"mamba_{name}") for name in ("n_heads", "n_groups", "d_state", "d_conv")
    )
    head_dim = fields.size("mamba_expand") * fields.size("hidden_size") // heads
    return Recurrent(heads, head_dim, groups, state, kernel, False, "mamba")


def nemotron_h(fields: Fields) -> list[Layer]:
    """Each layer is one sublayer."""

    def mamba() -> Recurrent:
        names = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
        heads, head_dim, groups, state, kernel = map(fields.size, names)
        float32 = fields.get("mamba_ssm_cache_dtype") == "float32"
        return Recurrent(heads, head_dim, groups, state, kernel, float32, "mixer")

    def experts() -> Experts:
        width = fields.size("moe_shared_expert_intermediate_size")
        width *= fields.optional("n_shared_experts")
        routed = _experts(fields, fields.size("moe_intermediate_size"), width, "mixer")
        shared = routed.shared and replace(routed.shared, gated=False)
        expert, latent = replace(routed.expert, gated=False), fields.optional("moe_latent_size")
        return replace(routed, expert=expert, shared=shared, latent=latent)

    readers: dict[str, Callable[[], Sublayer]] = {
        "M": mamba,
        "E": experts,
        "*": lambda: replace(_attention(fields), name="mixer"),
        "-": lambda: Mlp(fields.size("intermediate_size"), gated=False, name="mixer"),
    }
    meanings = dict(zip(readers, readers, strict=True)) | {"moe": "E", "mlp": "-"}
    meanings |= dict.fromkeys(_FULL, "*") | dict.fromkeys(_RECURRENT, "M")
    name = "layers_block_type" if fields.get("layers_block_type") else "hybrid_override_pattern"
    counted = Fields(
        {"num_hidden_layers": len(fields.require(name, list[str] | str)), **fields.values}
    )
    return [(readers[kind](),) for kind in counted.per_layer(name, meanings) or ()]
