"""What `SparseAttention` hands a backend: a `Spec` once, a `Step` per batch, a `Call` per layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import Skipping
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV, has_aligned_rows
from thresher.policy.rule import Phase, Rule
from thresher.policy.workspace import Capacity


class Spec(NamedTuple):
    """All that the choice of a backend depends on."""

    capacity: Capacity
    rule: Rule
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    aligned: bool = True  # whether all rows of q, the cache and the output start on 16 bytes


def is_aligned(q: Tensor, kv: PagedKV, out: Tensor | None) -> bool:
    return all(has_aligned_rows(tensor) for tensor in (q, kv.k, kv.v, out) if tensor is not None)


def spec_for(
    q: Tensor, kv: PagedKV, batch: RaggedBatch, rule: Rule, out: Tensor | None = None
) -> Spec:
    """Just large enough for these tensors."""
    (tokens, heads, head_dim), max_kv_len = q.shape, batch.page_table.shape[1] * kv.page_size
    limits = batch.num_requests, tokens, max(max_kv_len, 1)
    capacity = Capacity(heads, kv.num_kv_heads, head_dim, *limits)
    return Spec(capacity, rule, q.device, q.dtype, kv.k.dtype, is_aligned(q, kv, out))


class Step(NamedTuple):
    batch: RaggedBatch
    phases: tuple[Phase, ...]  # those that may have work; the others cost no launch
    max_kv_len: int  # a bound that the host knows
    dense: Tensor | None = None  # [requests] bool, the requests that skip nothing
    continues: Tensor | None = None  # the same, those with a block or more of prompt still to come


@dataclass(frozen=True)
class Call:
    q: Tensor  # [tokens, num_q_heads, head_dim]
    kv: PagedKV  # with a key copy only if decode is to be screened from it
    out: Tensor  # as q
    step: Step
    softmax: Softmax
    skipping: Skipping
    counters: Mapping[Phase, Tensor]  # from `TileStats`, or empty

    @property
    def num_q_heads(self) -> int:
        return self.q.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.kv.num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.q.shape[2]
