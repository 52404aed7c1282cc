"""DeepSeek Sparse Attention: an indexer scores every key, and MLA attends to the top k."""

from thresher.dsa.api import select, sparse_mla, topk, write_index_keys, write_latents
from thresher.dsa.shard import Shard
from thresher.dsa.warmup import prewarm

__all__ = ["Shard", "prewarm", "select", "sparse_mla", "topk", "write_index_keys", "write_latents"]
