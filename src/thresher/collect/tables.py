"""The tables, their columns, and the case that one row measures."""

from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]

SPREAD, WORK = ("latency_p10", "latency_p90", "samples"), ("bf16_flops", "fp8_flops", "bytes")
WORDS = (
    *("gemm_dtype", "moe_dtype", "attn_dtype", "kv_cache_dtype", "mla_dtype", "gemm_type"),
    *("distribution", "architecture", "model"),
)
"""The columns that name a case by a word. The others hold numbers."""


@dataclass(frozen=True)
class Table:
    name: str
    family: str  # its folder
    operator: str  # in the registry
    columns: tuple[str, ...]  # those that name a case
    axes: tuple[str, ...]  # of these, the sizes that a grid sweeps; charts follow the last

    @property
    def shape(self) -> tuple[str, ...]:
        """What rows of two collections must share to be compared."""
        return tuple(column for column in self.columns if column != "model")

    def key(self, row: Row) -> Row:
        return {column: row[column] for column in self.columns}


_MOE = (
    *("moe_dtype", "num_tokens", "hidden_size", "inter_size", "topk", "num_experts"),
    *("moe_tp_size", "moe_ep_size", "distribution"),
)
_ATTENTION = (
    *("batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim", "beam_width"),
    *("attn_dtype", "kv_cache_dtype", "step", "window_size"),
)
_MODULE = (
    *("model", "architecture", "mla_dtype", "kv_cache_dtype", "gemm_type", "num_heads"),
    *("batch_size", "isl", "tp_size", "step"),
)
_SKIP = ("batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim", "step", "sparsity")
_DSA = ("kv_cache_dtype", "num_heads", "index_n_heads", "index_topk", "batch_size", "isl", "step")
CONTEXT, GENERATION = ("batch_size", "isl"), ("batch_size", "step")

TABLES = {
    table.name: table
    for table in (
        Table("gemm", "gemm", "gemm", ("gemm_dtype", "m", "n", "k"), ("m",)),
        Table("moe", "moe", "moe", _MOE, ("num_tokens",)),
        Table("context_attention", "attention", "attention", _ATTENTION, CONTEXT),
        Table("generation_attention", "attention", "attention", _ATTENTION, GENERATION),
        Table("mla_context_module", "mla", "mla", _MODULE, CONTEXT),
        Table("mla_generation_module", "mla", "mla", _MODULE, GENERATION),
        Table("dsa_context_module", "sparse_attention", "dsa", _MODULE, CONTEXT),
        Table("dsa_generation_module", "sparse_attention", "dsa", _MODULE, GENERATION),
        Table("thresher_context_attention", "thresher", "thresher_attention", _SKIP, CONTEXT),
        Table("thresher_generation_attention", "thresher", "thresher_attention", _SKIP, GENERATION),
        Table("thresher_context_dsa", "thresher", "thresher_dsa", _DSA, CONTEXT),
        Table("thresher_generation_dsa", "thresher", "thresher_dsa", _DSA, GENERATION),
    )
}


def describe(key: Row) -> str:
    return " ".join(f"{column}={value}" for column, value in key.items())


@dataclass(frozen=True)
class Case:
    """A request of an attention case has `isl` new tokens after `step` cached ones."""

    table: str
    key: Row
    config: dict[str, Any] = field(default_factory=dict)  # for sizes that no column holds

    def __str__(self) -> str:
        """Identifies the case in a journal."""
        return f"{self.table} {describe(TABLES[self.table].key(self.key))}"
