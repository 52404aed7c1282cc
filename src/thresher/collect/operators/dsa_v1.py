"""A DSA module, where that is the MLA module with an indexer."""

from thresher.collect.operators.mla_v1 import prepare

__all__ = ["prepare"]
