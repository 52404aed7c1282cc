"""The vLLM attention backend, and what starts and observes it."""
