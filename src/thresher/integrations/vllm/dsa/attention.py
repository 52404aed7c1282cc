"""Sparse MLA: the backend that vLLM chose, with its name, caches and ShardQ, and our kernels."""

from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadataBuilder,
)

from thresher.dsa import operations
from thresher.dsa.caches import LATENT_DIM
from thresher.dsa.warmup import Model
from thresher.integrations.vllm.dsa.worker import Worker, shard_of

PAGE_SIZE = 64


class SparseMlaImpl(SparseMLACommonImpl):
    """Comes before vLLM's own among the bases of a layer's implementation."""

    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    stock_runs: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self._shard, sizes = shard_of(config), config.model_config.hf_text_config
        self._fp8 = self.kv_cache_dtype == "fp8_ds_mla"
        model = Model(
            index_heads=sizes.index_n_heads,
            mla_heads=self.num_heads * self._shard.world,  # vLLM gathers those ranks' heads
            k=sizes.index_topk,
            fp8=self._fp8,
            page_size=PAGE_SIZE,
            shard=self._shard,
            device=self.topk_indices_buffer.device,
            apart=self._shard.world == 1,
            null_page=True,
        )
        Worker.current().start(model)
        if getattr(self, "use_shardq", False):
            heads = self.num_heads * config.parallel_config.tensor_parallel_size
            Worker.current().start(replace(model, mla_heads=heads, apart=False))

    def _leaves_to_stock(self, count: int, cache: Tensor, metadata: Any) -> bool:
        """vLLM's ways that the warm-up does not time: with an FP8 cache expanded for a prefill of
        many heads, and with pages that lie apart."""
        if not self.stock_runs or self._shard.world > 1:
            return False
        prefills = count > metadata.num_decode_tokens
        expands = self._fp8 and prefills and not metadata.fp8_use_mixed_batch
        return expands or not cache.is_contiguous() or cache.shape[1] != PAGE_SIZE

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        parts = q if isinstance(q, tuple) else (q[..., :LATENT_DIM], q[..., LATENT_DIM:])
        count = len(parts[0])
        if self._leaves_to_stock(count, cache, attn_metadata):
            return super().forward_mqa(q, cache, attn_metadata, layer)
        if self._shard.world > 1:  # for a KV connector, 0.35 changes this once layers are built
            self._shard = replace(self._shard, interleave=attn_metadata.cp_kv_cache_interleave_size)
        first = getattr(attn_metadata, "topk_start", 0)  # ShardQ's rows follow the decodes'
        return operations.attend_locally(
            parts,
            cache,
            attn_metadata.block_table,
            attn_metadata.req_id_per_token[:count],
            self.topk_indices_buffer[first : first + count],
            self.scale,
            self._shard,
            Worker.current().counters["attention"],
            self.need_to_return_lse_for_decode,
        )


@cache
def derived(stock: Any, stock_runs: bool) -> Any:
    """Our backend on top of `stock`, whose own kernels may not run on this GPU."""
    impl = type("ThresherImpl", (SparseMlaImpl, stock.get_impl_cls()), {"stock_runs": stock_runs})
    builder = stock.get_builder_cls()
    if not stock_runs:  # nor can FlashMLA make its schedules
        builder = type(
            "ThresherBuilder", (builder,), {"build": SparseMLACommonMetadataBuilder.build}
        )
    classes = {
        "get_impl_cls": staticmethod(lambda: impl),
        "get_builder_cls": staticmethod(lambda: builder),
    }
    return type(f"Thresher{stock.__name__}", (stock,), classes)
