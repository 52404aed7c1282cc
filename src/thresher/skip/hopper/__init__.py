"""CUDA C++ prefill kernels for Hopper, compiled by NVRTC on first use."""
