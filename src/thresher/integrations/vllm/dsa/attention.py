"""Sparse MLA: vLLM's FlashMLA backend, whose name and caches it keeps, with our kernels."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla.flashmla_sparse import (
    FlashMLASparseBackend,
    FlashMLASparseImpl,
    FlashMLASparseMetadataBuilder,
)

from thresher.dsa import operations
from thresher.dsa.caches import LATENT_DIM
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.dsa.worker import Worker, logger, shard_of


class SparseMlaBuilder(FlashMLASparseMetadataBuilder):
    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Without FlashMLA's schedules, which assume that decoding requests are of one length."""
        base: Any = (
            super(FlashMLASparseMetadataBuilder, self) if Worker.current().serving else super()
        )
        return base.build(*args, **kwargs)


class SparseMlaImpl(FlashMLASparseImpl):
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_shardq = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if obstacle := compat.dsa_obstacle(get_current_vllm_config()):
            logger.warning_once("Thresher: DSA runs on vLLM's own kernels (%s).", obstacle)
            return FlashMLASparseImpl(*args, **kwargs)
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self._shard, model = shard_of(config), config.model_config.hf_text_config
        Worker.current().start(
            model.index_n_heads,
            self.num_heads * self._shard.world,  # vLLM gathers the ranks' heads
            model.index_topk,
            self.kv_cache_dtype == "fp8_ds_mla",
            self._shard,
            self.topk_indices_buffer.device,
        )

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        parts = q if isinstance(q, tuple) else (q[..., :LATENT_DIM], q[..., LATENT_DIM:])
        count = len(parts[0])
        out, lse = operations.attend_locally(
            parts,
            cache,
            attn_metadata.block_table,
            attn_metadata.req_id_per_token[:count],
            self.topk_indices_buffer[:count],
            self.scale,
            self._shard,
            Worker.current().counters["attention"],
        )
        return out, lse if self.need_to_return_lse_for_decode else None


class SparseMlaBackend(FlashMLASparseBackend):
    @staticmethod
    def get_builder_cls() -> type[SparseMlaBuilder]:
        return SparseMlaBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseMlaImpl]:
        return SparseMlaImpl

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8
