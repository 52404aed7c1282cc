"""Benchmark cases and timing."""
