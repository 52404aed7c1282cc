"""CUDA kernels, from sm_80 on, that write the key copy and screen from it."""
