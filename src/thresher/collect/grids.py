"""The cases of a collection: shapes, swept over sizes, the coarse ones first."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import product

from thresher.collect import shapes
from thresher.collect.shapes import BF16, FP8, FP8_BLOCK, MXFP4
from thresher.collect.tables import CONTEXT, TABLES, Case
from thresher.models.architecture import read_architecture
from thresher.models.config import ModelConfig
from thresher.models.sublayers import Attention, Experts, Mlp

MIN_LEN, MAX_LEN = 128, 1 << 20
LATTICE = 128, 512, 2048, 8192, 32768
MAX_CACHED_TOKENS = 1 << 22
MAX_MODULE_ROWS = 1 << 22
"""New tokens times heads. An MLA module holds several kilobytes for each."""


class Grid(StrEnum):
    SMALL = "small"
    FULL = "full"


LONGEST = {Grid.SMALL: 1 << 14, Grid.FULL: 1 << 17}


_DENSE = ModelConfig(
    "Qwen/Qwen3-8B",
    {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
    | {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8},
)
_QWEN_8B, _QWEN_32B = Attention(32, 8, 128), Attention(64, 8, 128)
_GPT_OSS = Attention(64, 8, 64), Attention(64, 8, 64, window=128)
# Each with its model's hidden size.
_QWEN_EXPERTS = Experts(128, 8, Mlp(768)), 2048
_GPT_OSS_EXPERTS = Experts(128, 4, Mlp(2880)), 2880
_DEEPSEEK_EXPERTS = Experts(256, 8, Mlp(2048)), 7168
_MLA = ModelConfig(
    "deepseek-ai/DeepSeek-V3",
    {"architectures": ["DeepseekV3ForCausalLM"], "hidden_size": 7168, "num_attention_heads": 128}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8}
    | {"rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}},
)
_DSA = ModelConfig(
    "deepseek-ai/DeepSeek-V3.2",
    _MLA.document
    | {"architectures": ["DeepseekV32ForCausalLM"]}
    | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
)


def built_in(grid: Grid, tp: int) -> Iterator[Case]:
    """The shapes of well-known models; in the full grid also GEMMs to interpolate between."""
    dtypes = BF16, FP8, FP8_BLOCK
    distributions = shapes.DISTRIBUTIONS[:: 1 if grid is Grid.FULL else 2]
    yield from shapes.linears(read_architecture(_DENSE), tp, dtypes)
    yield from shapes.experts(*_QWEN_EXPERTS, tp, dtypes, distributions)
    yield from shapes.experts(*_GPT_OSS_EXPERTS, tp, [MXFP4], distributions)
    yield from shapes.attention([_QWEN_8B], tp)
    for model in (_MLA, _DSA):
        yield from shapes.modules(model, tp, [BF16, FP8_BLOCK] if grid is Grid.FULL else [BF16])
    if grid is Grid.FULL:
        yield from shapes.gemms(list(product(LATTICE, LATTICE)), dtypes)
        yield from shapes.experts(*_DEEPSEEK_EXPERTS, tp, [FP8_BLOCK], distributions)
        yield from shapes.attention([_QWEN_32B], tp)
        yield from shapes.attention(_GPT_OSS, tp)


def _ladder(first: int, last: int, factor: int) -> list[int]:
    return [first, *_ladder(first * factor, last, factor)] if first < last else [last]


def _levels(values: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(value, level). The ends have level 0, and each further level halves the gaps."""
    depth = max(len(values) - 2, 0).bit_length()
    for index, value in enumerate(values):
        end = index in (0, len(values) - 1)
        yield value, 0 if end else depth + 1 - (index & -index).bit_length()


def _sweep(shape: Case, grid: Grid, max_len: int) -> Iterator[tuple[Case, int]]:
    axes, full = TABLES[shape.table].axes, grid is Grid.FULL
    if len(axes) == 1:
        for tokens, level in _levels(_ladder(1, 16384, 2) if full else (1, 16, 128, 1024, 8192)):
            yield replace(shape, key=shape.key | {axes[0]: tokens}), level
        return
    module = TABLES[shape.table].operator in ("mla", "dsa", "thresher_dsa")
    if axes == CONTEXT:
        batches = [1, 2, 4, 16] if full else [1, 4]
        max_tokens = min(max_len, MAX_MODULE_ROWS // shape.key["num_heads"]) if module else max_len
    else:
        batches = _ladder(1, 256, 2) if full else [1, 16, 64]
        max_tokens = MAX_CACHED_TOKENS
    for batch, batch_level in _levels(batches):
        longest = min(max_len, max_tokens // batch)
        for length, level in _levels(
            _ladder(MIN_LEN, longest, 2) if full else _ladder(1024, longest, 4)
        ):
            # aiconfigurator's own rows have a round `step` in modules, else a round total.
            sizes = (length, 0) if axes == CONTEXT else (1, length - (not module))
            key = {"batch_size": batch, "isl": sizes[0], "step": sizes[1]}
            yield replace(shape, key=shape.key | key), max(level, batch_level)


def sweep(all_shapes: Iterable[Case], grid: Grid, max_len: int) -> list[Case]:
    """Each case once. Any prefix covers all tables alike, and the ends of every range first."""
    found = {
        str(case): (case, level) for s in all_shapes for case, level in _sweep(s, grid, max_len)
    }
    totals = Counter((case.table, level) for case, level in found.values())
    places: dict[tuple[str, int], int] = defaultdict(int)
    ranked = []
    for case, level in found.values():
        group = case.table, level
        ranked.append((level + places[group] / totals[group], case))
        places[group] += 1
    return [case for _, case in sorted(ranked, key=lambda pair: pair[0])]
