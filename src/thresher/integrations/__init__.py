"""Plugs Thresher into transformers and vLLM."""
