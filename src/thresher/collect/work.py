"""The least arithmetic and memory traffic that a case needs, for the roofline."""

from dataclasses import dataclass

import numpy as np

from thresher.collect import routing
from thresher.collect.tables import TABLES, Case, Row

BYTES = {"bfloat16": 2, "fp8": 1, "fp8_block": 1, "w4a16_mxfp4": 0.5}


@dataclass
class Work:
    bf16_flops: float = 0.0
    fp8_flops: float = 0.0
    bytes: float = 0.0

    def add(self, dtype: str, multiplications: float, values_read: float) -> None:
        if dtype.startswith("fp8"):
            self.fp8_flops += 2 * multiplications
        else:
            self.bf16_flops += 2 * multiplications
        self.bytes += BYTES[dtype] * values_read


def pairs(key: Row, window: int = 0) -> int:
    """Causal (query, key) pairs of all requests, if a query sees at most `window` keys."""
    visible = np.arange(1, key["isl"] + 1) + key["step"]
    return key["batch_size"] * int(visible.clip(max=window or None).sum())


def _keys(key: Row, window: int = 0) -> int:
    """The distinct keys that all requests must read."""
    return key["batch_size"] * (key["isl"] + min(key["step"], (window or 1 << 62) - 1))


def _gemm(work: Work, case: Case) -> None:
    m, n, k = (case.key[name] for name in "mnk")
    work.add(case.key["gemm_dtype"], m * n * k, n * k)
    work.add("bfloat16", 0, m * (n + k))


def _moe(work: Work, case: Case) -> None:
    key = case.key
    expert = 3 * key["hidden_size"] * key["inter_size"] / key["moe_tp_size"]
    draws = routing.choices(key)
    for draw in draws:
        ours = draw[draw < key["num_experts"] // key["moe_ep_size"]]
        share = expert / len(draws)
        work.add(key["moe_dtype"], share * len(ours), share * len(np.unique(ours)))


def _attention(work: Work, case: Case) -> None:
    key = case.key
    window, width = key.get("window_size", 0), 2 * key["head_dim"]
    kept = (1 - key.get("sparsity", 0)) * width
    work.add(
        key.get("kv_cache_dtype", "bfloat16"),
        kept * key["num_heads"] * pairs(key, window),
        kept * key["num_key_value_heads"] * _keys(key, window),
    )
    work.add("bfloat16", 0, key["batch_size"] * key["isl"] * key["num_heads"] * width)


def _indexer(work: Work, key: Row, heads: int, head_dim: int, topk: int) -> None:
    if key["isl"] + key["step"] > topk:
        work.add("fp8", heads * head_dim * pairs(key), head_dim * _keys(key))


def _module(work: Work, case: Case) -> None:
    key, config = case.key, case.config
    heads, hidden, rank = key["num_heads"], config["hidden_size"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    q_rank, topk = config.get("q_lora_rank") or 0, config.get("index_topk", 0)
    weights = (
        hidden * (q_rank + rank + rope)
        + (q_rank or hidden) * heads * (nope + rope)
        + heads * (rank * (nope + value) + value * hidden)
    )
    if topk:
        weights += q_rank * config["index_n_heads"] * config["index_head_dim"]
        _indexer(work, key, config["index_n_heads"], config["index_head_dim"], topk)
    work.add(key["gemm_type"], key["batch_size"] * key["isl"] * weights, weights)
    # Attention runs on the latents or, where that is less, on a prompt's keys expanded.
    per_head = (2 * rank + rope) * pairs(key, topk)
    if not key["step"]:
        per_head = min(per_head, (nope + rope + value) * pairs(key))
    work.add(key["kv_cache_dtype"], heads * per_head, (rank + rope) * _keys(key, topk))


def _own_dsa(work: Work, case: Case) -> None:
    """Our kernels take DeepSeek's widths only, and attend in 16 bits from either cache."""
    key, topk = case.key, case.key["index_topk"]
    _indexer(work, key, key["index_n_heads"], 128, topk)
    work.add("bfloat16", key["num_heads"] * (576 + 512) * pairs(key, topk), 0)
    work.add(key["kv_cache_dtype"], 0, 576 * _keys(key, topk))


_BY_OPERATOR = {
    "gemm": _gemm,
    "moe": _moe,
    "attention": _attention,
    "mla": _module,
    "dsa": _module,
    "thresher_attention": _attention,
    "thresher_dsa": _own_dsa,
}


def least_work(case: Case) -> Work:
    work = Work()
    _BY_OPERATOR[TABLES[case.table].operator](work, case)
    return work
