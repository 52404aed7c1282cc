"""The indexer. A step is one ragged batch, never split by phase, padded or reshaped."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from thresher.dsa import operations
from thresher.dsa.reference import SCRATCH_BYTES
from thresher.integers import cdiv
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.dsa.worker import Worker, shard_of
from thresher.integrations.vllm.memory import outside_pools
from thresher.paging.batch import RaggedBatch


@dataclass
class IndexerMetadata:
    indexer: operations.Indexer
    slot_mapping: Tensor


class IndexerBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, padded)
        heads, shard = vllm_config.model_config.hf_text_config.index_n_heads, shard_of(vllm_config)
        self._indexer = outside_pools(
            device, lambda: operations.Indexer(tokens, heads, device, shard)
        )
        self._graphed_rows = compat.graphed_rows(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IndexerMetadata:
        common, shard = common_attn_metadata, self._indexer.shard
        count, table = common.num_reqs, common.block_table_tensor
        max_len, starts = table.shape[1] * self.kv_cache_spec.block_size, []
        # A graph replays what was captured, so there lengths must not decide.
        if common.max_query_len > self._graphed_rows:
            turns = cdiv(common.max_seq_len, shard.world * shard.interleave)
            max_len = min(max_len, turns * shard.interleave)
            starts = common.query_start_loc_cpu[: count + 1].tolist()
        batch = RaggedBatch(table, common.query_start_loc, common.seq_lens[:count])
        self._indexer.prepare(batch, common.num_actual_tokens, max_len, starts)
        return IndexerMetadata(self._indexer, common.slot_mapping)


class IndexerBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "DEEPSEEK_V32_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder


def select(
    *,
    k_cache_prefix: Any,
    kv_cache: Tensor,
    q_quant: Tensor,
    k: Tensor | None,
    weights: Tensor,
    topk_tokens: int,
    topk_indices_buffer: Tensor,
    skip_k_cache_insert: bool,
    **_: Any,
) -> Tensor:
    """Stands in for vLLM's `sparse_attn_indexer`, whose argument names these are.

    Layers that share an indexer never call it, and read what it left in the buffer.
    """
    by_layer = get_forward_context().attn_metadata
    if not isinstance(by_layer, dict):  # vLLM sizes its cache by the peak of such a run
        weights.new_empty(SCRATCH_BYTES, dtype=torch.uint8)
        return topk_indices_buffer
    metadata: IndexerMetadata = by_layer[_resolve_layer_name(k_cache_prefix)]
    if k is not None and not skip_k_cache_insert:
        operations.write_index_keys(kv_cache, metadata.slot_mapping[: len(k)], k)
    if count := metadata.indexer.num_tokens:
        metadata.indexer.select(
            q_quant[:count].contiguous(),
            weights[:count].float().contiguous(),
            kv_cache,
            topk_indices_buffer[:count, :topk_tokens],
            Worker.current().counters["indexer"],
        )
    return topk_indices_buffer
