"""CUDA C++ kernels: top-k for any NVIDIA GPU, and the indexer and sparse MLA for Hopper."""
