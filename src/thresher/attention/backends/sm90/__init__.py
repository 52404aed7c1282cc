"""CUDA C++ kernels for Hopper. Planning, seeding and listing are the Triton backend's."""
