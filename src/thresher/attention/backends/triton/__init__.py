"""Triton kernels, for any GPU."""
