"""Paged KV caches and ragged batches."""
