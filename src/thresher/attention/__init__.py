"""Sparse attention for dense models: screen, list, attend. `api.SparseAttention` owns a call."""
