"""A vLLM worker extension that tells a test what the worker holds."""

import torch


class Probe:
    def mebibytes(self):
        return [torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20]
