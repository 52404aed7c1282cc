"""The shapes of a model's operators on one GPU, as cases that still lack their sizes."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from thresher.collect.tables import Case, Row
from thresher.errors import ThresherError
from thresher.integers import round_up
from thresher.models.config import ModelConfig
from thresher.models.fields import Fields
from thresher.validation import named

BF16, FP8, FP8_BLOCK, MXFP4 = "bfloat16", "fp8", "fp8_block", "w4a16_mxfp4"
FP8_GROUP = 128
KV_DTYPES = BF16, FP8
DISTRIBUTIONS = "balanced", "power_law_1.01", "power_law_1.2"
SPARSITIES = 0.0, 0.5, 0.75, 0.9
PHASES = "context", "generation"


def _split(size: int, ranks: int, name: str) -> int:
    if size % ranks:
        raise ThresherError(f"a tensor-parallel size of {ranks} does not divide {size} {name}")
    return size // ranks


def _fits(dtype: str, *sizes: int) -> bool:
    """vLLM refuses a shard that cuts through a group of scales."""
    return dtype != FP8_BLOCK or not any(size % FP8_GROUP for size in sizes)


def _heads(config: ModelConfig, tp: int) -> Row:
    shape = config.attention
    return {
        "num_heads": _split(shape.num_q_heads, tp, "heads"),
        "num_key_value_heads": _split(max(shape.num_kv_heads, tp), tp, "KV heads"),
        "head_dim": shape.head_dim,
    }


def _expert_count(config: ModelConfig) -> int:
    names = "n_routed_experts", "num_local_experts", "num_experts"
    return config.size(*(name for name in names if config.text.get(name)), default=0)


def gemms(sizes: Sequence[tuple[int, int]], dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype in dtypes:
        for n, k in sizes:
            if _fits(dtype, k):
                yield Case("gemm", {"gemm_dtype": dtype, "n": n, "k": k})


def linears(config: ModelConfig, tp: int, dtypes: Sequence[str]) -> Iterator[Case]:
    """The projections outside experts and MLA modules. The router and the head stay bfloat16."""
    hidden, sizes = config.size("hidden_size"), []
    if not config.uses_mla:
        q, kv, head_dim = _heads(config, tp).values()
        gates = q if config.text.get("attn_output_gate") else 0
        sizes += [((q + gates + 2 * kv) * head_dim, hidden), (hidden, q * head_dim)]
    text, count = Fields(config.text), _expert_count(config)
    has_dense = not count or text.optional("first_k_dense_replace")
    widths = [
        text.optional("intermediate_size") if has_dense else 0,
        text.optional("shared_expert_intermediate_size"),
        text.optional("n_shared_experts") * text.optional("moe_intermediate_size"),
    ]
    for width in filter(None, widths):
        width = _split(width, tp, "MLP channels")
        sizes += [(2 * width, hidden), (hidden, width)]
    yield from gemms(sizes, dtypes)
    head = round_up(config.size("vocab_size"), 64) // tp
    yield from gemms([(n, hidden) for n in (head, count) if n], [BF16])


def experts(
    config: ModelConfig, tp: int, dtypes: Sequence[str], distributions: Sequence[str]
) -> Iterator[Case]:
    """`tp` GPUs each hold a slice of every expert, or some whole experts."""
    if not (count := _expert_count(config)):
        return
    shape = {
        "hidden_size": config.size("hidden_size"),
        "inter_size": config.size("moe_intermediate_size", "intermediate_size"),
        "topk": config.size("num_experts_per_tok", "experts_per_token", "top_k_experts"),
        "num_experts": count,
    }
    if shape["topk"] > count:
        raise ThresherError(f"a token cannot choose {shape['topk']} of {count} experts")
    for slices, groups in ((tp, 1), (1, tp)):
        if shape["inter_size"] % slices or count % groups:
            continue
        for dtype in dtypes:
            if _fits(dtype, shape["hidden_size"], shape["inter_size"] // slices):
                key = shape | {"moe_dtype": dtype, "moe_tp_size": slices, "moe_ep_size": groups}
                yield from (Case("moe", key | {"distribution": name}) for name in distributions)


def attention(config: ModelConfig, tp: int) -> Iterator[Case]:
    heads, text = _heads(config, tp), config.text
    sliding = text.get("sliding_window") and text.get("use_sliding_window", True)
    for phase in PHASES:
        for window in (0, config.size("sliding_window")) if sliding else (0,):
            for dtype in KV_DTYPES:
                key = {"beam_width": 1, "attn_dtype": BF16, "kv_cache_dtype": dtype}
                yield Case(f"{phase}_attention", heads | key | {"window_size": window})
        for sparsity in SPARSITIES:
            yield Case(f"thresher_{phase}_attention", heads | {"sparsity": sparsity})


def modules(config: ModelConfig, tp: int, dtypes: Sequence[str]) -> Iterator[Case]:
    """Whole MLA layers. If the model has an indexer, they are DSA, and ours is timed too."""
    kind = "dsa" if "index_topk" in config.text else "mla"
    needed = ["hidden_size", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    needed += ["q_lora_rank", "index_topk", "index_n_heads", "index_head_dim"] * (kind == "dsa")
    document = {"q_lora_rank": None} | config.text | {size: config.size(size) for size in needed}
    document.pop("quantization_config", None)  # a column says it, and it can run to megabytes
    listed = Fields(config.document | config.text).read("architectures", list[str])
    architecture, *_ = listed or [config.name]
    name = Path(config.name).resolve().name if Path(config.name).is_dir() else config.name
    shape = {"model": name, "architecture": architecture, "mla_dtype": BF16}
    heads = _split(config.size("num_attention_heads"), tp, "heads")
    for phase, kv_dtype in product(PHASES, KV_DTYPES):
        key: Row = {"num_heads": heads, "kv_cache_dtype": kv_dtype}
        for dtype in dtypes:
            columns = shape | key | {"gemm_type": dtype, "tp_size": 1}
            yield Case(f"{kind}_{phase}_module", columns, document)
        if kind == "dsa":
            indexer = {size: document[size] for size in ("index_n_heads", "index_topk")}
            yield Case(f"thresher_{phase}_dsa", key | indexer)


def of_model(config: ModelConfig, tp: int) -> list[Case]:
    """Every operator, in bfloat16 and in the checkpoint's own FP8 or MXFP4."""
    with named(f"the config.json of {config.name}"):
        stored = Fields(config.document).part("quantization_config")
        method, dense = stored.word("quant_method"), [BF16]
        if method == "fp8":
            dense.append(FP8_BLOCK if stored.get("weight_block_size") else FP8)
        return [
            *linears(config, tp, dense),
            *experts(config, tp, dense + [MXFP4] * (method == "mxfp4"), DISTRIBUTIONS),
            *(modules(config, tp, dense) if config.uses_mla else attention(config, tp)),
        ]
