"""The planner's answer. Its fields are the keys of `thresher plan --json`.

Keys that say "block" follow vLLM's word for a page.
"""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Layout:
    gpus: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    max_concurrency: float  # of all replicas together
    command: str


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Every figure is for one GPU, of the pipeline stage that limits the pages."""

    model: str
    architecture: str
    vllm_version: str
    gpu: str | None
    gpus: int
    pipeline_stage: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    gpu_memory_utilization: float | None
    draft_tokens: int = 0

    fits: bool
    problem: str | None
    shortfall_bytes: int
    fixes: list[str]

    gpu_memory_bytes: int | None
    weights_bytes: int
    weights_source: str
    activations_bytes: int
    overhead_bytes: int
    graphs_bytes: int
    graphs_in_budget: bool
    workspace_bytes: int
    kv_cache_bytes: int

    kv_bytes_per_token: int
    kv_copies: int
    block_size: int
    block_bytes: int
    blocks_per_request: int
    gpu_blocks: int
    cpu_blocks: int
    kv_tokens: int
    request_tokens: int
    block_tokens: int
    max_concurrency: float
    longest_context: int

    ranges: dict[str, tuple[float, float]]  # of the estimates; a figure without one is exact
    layouts: list[Layout] | None
    command: str
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"ranges": {name: list(ends) for name, ends in self.ranges.items()}}
