"""What a worker's DSA layers share: its shard, its counters and their warm-up."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import __version__ as vllm_version
from vllm.distributed import get_dcp_group
from vllm.logger import init_logger

from thresher.dsa import Shard, prewarm
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.metrics import DSA_OPERATIONS

logger = init_logger("vllm.thresher")

serving = False
"""Whether this worker's layers are ours. Under a setting that we do not take they stay vLLM's."""


@dataclass(frozen=True)
class VllmShard(Shard):
    def gather(self, own: Tensor) -> list[Tensor]:
        """vLLM's collective, which a CUDA graph can capture."""
        return list(get_dcp_group().all_gather(own[None].contiguous(), dim=0))


def shard_of(vllm_config: Any) -> Shard:
    parallel = vllm_config.parallel_config
    world = parallel.decode_context_parallel_size
    rank = get_dcp_group().rank_in_group if world > 1 else 0
    return VllmShard(rank, world, parallel.cp_kv_cache_interleave_size if world > 1 else 1)


@cache
def counters(device: torch.device) -> dict[str, Tensor]:
    """Tokens that each operation ran on. The kernels count, so a graph's replays show too."""
    with torch.inference_mode(False):
        return {name: torch.zeros(1, dtype=torch.int64, device=device) for name in DSA_OPERATIONS}


@cache
def start(
    index_heads: int, mla_heads: int, k: int, fp8: bool, shard: Shard, device: torch.device
) -> None:
    """Once for all layers, as they are built: vLLM has neither profiled nor captured yet."""
    global serving
    serving = True
    counters(device)
    if warning := compat.version_warning(vllm_version):
        logger.warning(warning)
    served = prewarm(index_heads, mla_heads, k, fp8=fp8, shard=shard, device=device)
    lines = (f"{variant}: {kernel}'s kernel" for variant, kernel in served.items())
    logger.info("\n  ".join(["Thresher serves DeepSeek Sparse Attention.", *lines]))
    torch.cuda.empty_cache()


def call(worker: Any, method: str) -> dict[str, int]:
    """`collective_rpc("thresher", args=(method,))` arrives here, on every worker."""
    own = counters(worker.device)
    if method == "reset":
        for counter in own.values():
            counter.zero_()
    return {name: int(counter) for name, counter in own.items()}
