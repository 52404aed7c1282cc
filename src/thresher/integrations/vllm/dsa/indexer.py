"""The indexer. A step is one ragged batch, of which a rank may take only some tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from thresher.dsa import operations
from thresher.dsa.reference import SCRATCH_BYTES
from thresher.dsa.rows import Deal, Share
from thresher.integers import cdiv
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.dsa.worker import Worker, shard_of, tensor_parallel_ranks
from thresher.integrations.vllm.memory import outside_pools
from thresher.paging.batch import RaggedBatch


@dataclass
class IndexerMetadata:
    step: operations.Indexer | Share | Deal
    slot_mapping: Tensor
    batch: RaggedBatch
    num_tokens: int
    one_each: bool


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
        self.supports_draft_decode_metadata_update = shard.world == 1
        self._graphed_rows, self._heads = compat.graphed_rows(vllm_config), heads
        layers = vllm_config.compilation_config.static_forward_context
        caches = [layers.get(name) for name in layer_names]
        # vLLM 0.35 marks the caches whose attention runs under ShardQ.
        self._shardq = shard.world == 1 and any(getattr(c, "use_shardq", False) for c in caches)
        self._sequence_parallel = all(getattr(c, "use_sp_shardq", False) for c in caches)

    def _shardq_share(self, common: Any, batch: RaggedBatch, max_len: int) -> Share | None:
        """The tokens that this rank will attend for: the decodes, and then its part of the rest."""
        from vllm.v1.attention.ops.shardq import build_shardq_split

        split = build_shardq_split(common, self.vllm_config, self._sequence_parallel)
        if split is None:
            return None
        decodes = split.num_decode_tokens
        tokens = np.r_[np.arange(decodes), decodes + split.local_token_ids]
        count = common.num_actual_tokens
        return Share(self._indexer, batch, count, max_len, tokens, split.sequence_parallel)

    def _deal(self, common: Any, batch: RaggedBatch, max_len: int) -> Deal | None:
        """Every rank decides alike, from what the scheduler told them all."""
        link, lengths = Worker.current().link, common.seq_lens_cpu_upper_bound
        if link is None or lengths is None:
            return None
        new = np.diff(common.query_start_loc_cpu[: common.num_reqs + 1].numpy())
        pairs = float((new * (lengths[: common.num_reqs].numpy() - new / 2)).sum())
        if not link.pays(common.num_actual_tokens, pairs * self._heads):
            return None
        return Deal(
            self._indexer, batch, common.num_actual_tokens, max_len, tensor_parallel_ranks()
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IndexerMetadata:
        common, shard = common_attn_metadata, self._indexer.shard
        count, table = common.num_reqs, common.block_table_tensor
        max_len, starts = table.shape[1] * self.kv_cache_spec.block_size, []
        batch = RaggedBatch(table, common.query_start_loc, common.seq_lens[:count])
        # A graph replays what was captured, so there lengths must not decide.
        if eager := common.max_query_len > self._graphed_rows:
            turns = cdiv(common.max_seq_len, shard.world * shard.interleave)
            max_len = min(max_len, turns * shard.interleave)
            starts = common.query_start_loc_cpu[: count + 1].tolist()
        share = self._shardq_share(common, batch, max_len) if self._shardq else None
        step = share or (self._deal(common, batch, max_len) if eager else None)
        tokens = common.num_actual_tokens
        one_each = common.max_query_len == 1 and tokens <= count
        if step is None:
            self._indexer.prepare(batch, tokens, max_len, starts, one_each)
        return IndexerMetadata(step or self._indexer, common.slot_mapping, batch, tokens, one_each)

    def update_draft_decode_metadata(self, metadata: IndexerMetadata) -> None:
        """0.35 drafts several tokens in one graph, and advances the batch's tensors in place."""
        batch, metadata.step = metadata.batch, self._indexer
        max_len = batch.page_table.shape[1] * self.kv_cache_spec.block_size
        self._indexer.prepare(batch, metadata.num_tokens, max_len, one_each=metadata.one_each)


class IndexerBackend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "DEEPSEEK_V32_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder


def _attends_densely(layer_name: Any, context: Any) -> bool:
    """From 0.35 on, vLLM tells when no token of a step will read its indices."""
    name = _resolve_layer_name(layer_name)
    return bool(name) and stock.should_skip_indexer_scoring(
        context.attn_metadata.get(name), context.cudagraph_runtime_mode
    )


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
    dense_mha_metadata_layer_name: Any = "",
    **_: Any,
) -> Tensor:
    """Stands in for vLLM's `sparse_attn_indexer`, whose argument names these are.

    Layers that share an indexer never call it, and read what it left in the buffer.
    """
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # vLLM sizes its cache by such a run's peak
        exchange = 2 * 4 * len(q_quant) * topk_tokens  # of indices, or also of their scores
        weights.new_empty(SCRATCH_BYTES + exchange, dtype=torch.uint8)
        return topk_indices_buffer
    metadata: IndexerMetadata = context.attn_metadata[_resolve_layer_name(k_cache_prefix)]
    if k is not None and not skip_k_cache_insert:
        operations.write_index_keys(kv_cache, metadata.slot_mapping[: len(k)], k)
    if metadata.step.num_tokens and not _attends_densely(dense_mha_metadata_layer_name, context):
        metadata.step.select(
            q_quant.contiguous(),
            weights.float().contiguous(),
            kv_cache,
            topk_indices_buffer[:, :topk_tokens],
            Worker.current().counters["indexer"],
        )
    return topk_indices_buffer
