"""Attention in plain PyTorch: the path of a CPU, and the reference of every kernel."""
