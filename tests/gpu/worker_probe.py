"""A vLLM worker extension that tells a test what the worker holds."""

import gc
from dataclasses import asdict

import torch

from thresher.gpu.switches import SwitchedGraph
from thresher.integrations.vllm.serving.worker import Worker


class Probe:
    def mebibytes(self):
        return [torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20]

    def watch_segments(self):
        torch.cuda.memory._record_memory_history("all", "alloc", "python", max_entries=3_000_000)

    def segment_callers(self):
        """The file whose allocation made PyTorch ask the driver for memory, each time it did."""
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
        return [t["frames"][0]["filename"] for t in trace if t["action"] == "segment_alloc"]

    def pruned_instances(self):
        gc.unfreeze()  # or vLLM's own objects are not listed
        return sum(len(own._pruned) for own in gc.get_objects() if type(own) is SwitchedGraph)

    def pace(self):
        (pace,) = Worker.of(self.vllm_config).paces.values()
        return asdict(pace)

    def repeated_calls(self):
        siblings = Worker.of(self.vllm_config)._siblings.values()
        return sum(attention._replays.repeated for attention in siblings)
