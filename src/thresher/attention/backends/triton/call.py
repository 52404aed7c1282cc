"""The arguments that the kernels of one attention call share."""

from dataclasses import dataclass

from torch import Tensor

from thresher.attention.backends.triton.plan import Plan
from thresher.attention.options import Scoring
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV


@dataclass(frozen=True)
class Call:
    """One layer's tensors, and a plan already filled from `batch`."""

    q: Tensor
    kv: PagedKV
    batch: RaggedBatch
    plan: Plan
    scoring: Scoring
    max_kv_len: int  # a host-side bound, which sizes grids

    @property
    def num_q_heads(self) -> int:
        return self.q.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.kv.num_kv_heads

    def key_arguments(self) -> dict[str, object]:
        """What a kernel needs to turn queries and keys into logits."""
        q, k, table = self.q, self.kv.k, self.batch.page_table
        scale, cap = self.scoring.base2
        return {
            "q": q,
            "q_strides": q.stride()[:2],
            "k": k,
            "k_strides": k.stride()[:3],
            "k_scales": self.kv.k_scale,
            "page_table": table,
            "table_stride": table.stride(0),
            "scale": scale,
            "cap": cap or None,
            "num_q_heads": q.shape[1],
            "max_tiles": self.plan.capacity.max_tiles,
            "GROUP": self.group,
            # A contiguous cache is one page per request, whose size must not cause a compile.
            "PAGE_SIZE": k.shape[1] if table.shape[1] > 1 else 0,
            "HEAD_DIM": q.shape[2],
        }

    def value_arguments(self, out: Tensor) -> dict[str, object]:
        """What a kernel needs to turn logits into `out`."""
        return {
            "v": self.kv.v,
            "v_strides": self.kv.v.stride()[:3],
            "v_scales": self.kv.v_scale,
            "sinks": self.scoring.sinks,
            "out": out,
            "out_strides": out.stride()[:2],
        }


LENGTH_ARGUMENTS = ["table_stride", "max_tiles", "first_block", "max_blocks", "table_rows"]
"""Kernel arguments that change with lengths: Triton must not specialise on them."""
