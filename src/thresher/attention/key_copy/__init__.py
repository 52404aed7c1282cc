"""CUDA C++ kernels over the 4-bit copy of the keys, for any NVIDIA GPU from sm_80 on."""
