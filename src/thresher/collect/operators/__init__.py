"""A module per operator and range of vLLM versions. Only the worker process imports these."""
