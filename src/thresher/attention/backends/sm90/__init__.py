"""CUDA C++ kernels for Hopper, compiled by NVRTC on first use."""
