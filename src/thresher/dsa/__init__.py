"""DeepSeek Sparse Attention: an indexer scores every key, and MLA attends to the top k."""

from thresher.dsa.selection import topk

__all__ = ["topk"]
