"""DeepSeek Sparse Attention inside vLLM."""
