"""The shapes of a model's operators on one GPU, as cases that still lack their sizes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from thresher.collect.tables import Case, Row
from thresher.errors import ThresherError
from thresher.integers import round_up
from thresher.models import quantization
from thresher.models.architecture import Architecture, read_architecture
from thresher.models.config import ModelConfig
from thresher.models.fields import Fields
from thresher.models.sublayers import Attention, Experts, Latent, Mlp
from thresher.planner import source
from thresher.planner.releases import find_release
from thresher.planner.settings import EngineSettings
from thresher.validation import named

BF16, FP8, FP8_BLOCK, MXFP4 = "bfloat16", "fp8", "fp8_block", "w4a16_mxfp4"
FP8_GROUP = 128
KV_DTYPES = BF16, FP8
DISTRIBUTIONS = "balanced", "power_law_1.01", "power_law_1.2"
SPARSITIES = 0.0, 0.5, 0.75, 0.9
MAX_SPARSE_HEAD_DIM = 256
PHASES = "context", "generation"


def _split(size: int, ranks: int, name: str) -> int:
    if size % ranks:
        raise ThresherError(f"a tensor-parallel size of {ranks} does not divide {size} {name}")
    return size // ranks


def _fits(dtype: str, *sizes: int) -> bool:
    """vLLM refuses a shard that cuts through a group of scales."""
    return dtype != FP8_BLOCK or not any(size % FP8_GROUP for size in sizes)


def gemms(sizes: Sequence[tuple[int, int]], dtypes: Sequence[str]) -> Iterator[Case]:
    for dtype in dtypes:
        for n, k in sizes:
            if _fits(dtype, k):
                yield Case("gemm", {"gemm_dtype": dtype, "n": n, "k": k})


def _heads(layer: Attention, tp: int) -> Row:
    return {
        "num_heads": _split(layer.num_q_heads, tp, "heads"),
        "num_key_value_heads": _split(max(layer.num_kv_heads, tp), tp, "KV heads"),
        "head_dim": layer.head_dim,
    }


def linears(model: Architecture, tp: int, dtypes: Sequence[str]) -> Iterator[Case]:
    """The projections outside experts and MLA modules. The router and the head stay bfloat16."""
    sublayers = model.sublayers()
    routed = [one for one in sublayers if isinstance(one, Experts)]
    parts: list[Attention | Mlp] = [one for one in sublayers if isinstance(one, Attention | Mlp)]
    parts += [one.shared for one in routed if one.shared]
    for part in parts:
        if isinstance(part, Attention):
            _heads(part, tp)
        else:
            _split(part.width, tp, "MLP channels")
    matrices = (linear for part in parts for linear in part.shard(tp).linears(model.hidden))
    yield from gemms([(linear.outputs, linear.inputs) for linear in matrices], dtypes)
    rows = round_up(model.vocab_size, 64) // tp, *(one.count for one in routed)
    yield from gemms([(n, model.hidden) for n in rows], [BF16])


def experts(
    layer: Experts, hidden: int, tp: int, dtypes: Sequence[str], distributions: Sequence[str]
) -> Iterator[Case]:
    """`tp` GPUs each hold a slice of every expert, or some whole experts."""
    shape = {
        "hidden_size": layer.latent or hidden,
        "inter_size": layer.expert.width,
        "topk": layer.topk,
        "num_experts": layer.count,
    }
    for slices, groups in ((tp, 1), (1, tp)):
        if shape["inter_size"] % slices or layer.count % groups:
            continue
        for dtype in dtypes:
            if _fits(dtype, shape["hidden_size"], shape["inter_size"] // slices):
                key = shape | {"moe_dtype": dtype, "moe_tp_size": slices, "moe_ep_size": groups}
                yield from (Case("moe", key | {"distribution": name}) for name in distributions)


def attention(layers: Sequence[Attention], tp: int) -> Iterator[Case]:
    for phase in PHASES:
        for layer in sorted(layers, key=lambda layer: layer.window):
            for dtype in KV_DTYPES:
                key = {"beam_width": 1, "attn_dtype": BF16, "kv_cache_dtype": dtype}
                key |= {"window_size": layer.window}
                yield Case(f"{phase}_attention", _heads(layer, tp) | key)
        for layer, sparsity in product(layers, SPARSITIES):
            if layer.head_dim <= MAX_SPARSE_HEAD_DIM:
                yield Case(
                    f"thresher_{phase}_attention", _heads(layer, tp) | {"sparsity": sparsity}
                )


def modules(config: ModelConfig, tp: int, dtypes: Sequence[str]) -> Iterator[Case]:
    """Whole MLA layers. If the model has an indexer, they are DSA, and ours is timed too."""
    kind = "dsa" if "index_topk" in config.text else "mla"
    needed = ["hidden_size", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    needed += ["q_lora_rank", "index_topk", "index_n_heads", "index_head_dim"] * (kind == "dsa")
    document = {"q_lora_rank": None} | config.text | {size: config.size(size) for size in needed}
    document.pop("quantization_config", None)  # a column says it, and it can run to megabytes
    listed = Fields(config.document | config.text).read("architectures", list[str])
    architecture, *_ = listed or [config.name]
    name = (
        config.folder.resolve().name
        if config.folder and Path(config.name).exists()
        else config.name
    )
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


def _architecture(config: ModelConfig) -> Architecture:
    """vLLM is asked only for a model that the standard fields do not describe."""
    with suppress(ThresherError):
        return read_architecture(config)
    return source.find_architecture(config, EngineSettings(), find_release(None), [])


def _dtypes(config: ModelConfig, revision: str | None) -> tuple[list[str], list[str]]:
    """Of the dense layers and of the experts. The tables have no other quantized types."""
    schemes = set()
    with suppress(quantization.UnknownQuantization):
        schemes = source.read_checkpoint_quantization(config, revision).schemes
    groups = {scheme.group for scheme in schemes if scheme.name == quantization.FP8.name}
    dense = [BF16, *sorted({FP8_BLOCK if g == (FP8_GROUP,) * 2 else FP8 for g in groups})]
    return dense, dense + [MXFP4] * (quantization.MXFP4 in schemes)


def of_model(config: ModelConfig, ranks: Sequence[int], revision: str | None = None) -> list[Case]:
    """Every operator that a table can hold, in bfloat16 and in the checkpoint's FP8 or MXFP4."""
    model, (dense, routed) = _architecture(config), _dtypes(config, revision)
    sublayers, cases = model.sublayers(), list[Case]()
    plain = [one for one in sublayers if isinstance(one, Attention) and not one.narrow_v_dim]
    for tp in ranks:
        cases += linears(model, tp, dense)
        for layer in sublayers:
            if isinstance(layer, Experts) and layer.expert.gated:
                cases += experts(layer, model.hidden, tp, routed, DISTRIBUTIONS)
        cases += attention(plain, tp)
        with named(f"the config.json of {config.name}"):
            cases += modules(config, tp, dense) if model.has(Latent) else ()
    return cases
