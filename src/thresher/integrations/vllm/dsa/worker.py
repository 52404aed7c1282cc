"""What a worker's DSA layers share: its place among the ranks, its counters and their warm-up."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import __version__ as vllm_version
from vllm.distributed import get_dcp_group, get_tp_group
from vllm.logger import init_logger

from thresher.dsa import Shard, dispatch
from thresher.dsa.rows import Link, Ranks
from thresher.dsa.warmup import Model
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.memory import outside_pools
from thresher.integrations.vllm.metrics import DSA_OPERATIONS

logger = init_logger("vllm.thresher")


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


def tensor_parallel_ranks() -> Ranks:
    group = get_tp_group()
    return Ranks(group.rank_in_group, group.world_size, partial(group.all_gather, dim=0))


class Worker:
    """`hooks.install` puts one on vLLM's worker class, where the front end can call it."""

    def __init__(self) -> None:
        # Tokens that each operation ran on. The kernels count, so a graph's replays show too.
        self.counters: dict[str, Tensor] = {}
        self.link: Link | None = None  # among ranks that hold the same keys
        self._started: set[Model] = set()

    @staticmethod
    def current() -> "Worker":
        from vllm.v1.worker.worker_base import WorkerBase

        return WorkerBase.thresher

    @property
    def serving(self) -> bool:
        """Whether its layers are ours. Under a setting that we do not take, they stay vLLM's."""
        return bool(self._started)

    def start(self, model: Model) -> None:
        """Once for all layers, as they are built: vLLM has neither profiled nor captured yet."""
        if model in self._started:
            return
        first, device, group = not self._started, model.device, get_tp_group()
        self._started.add(model)
        served = model.warm()
        # All ranks follow the first one's timings, and so run the same kernels.
        dispatch.slowdowns.update(group.broadcast_object(dispatch.slowdowns))
        if first:
            self.counters = outside_pools(device, lambda: _new_counters(device))
            if warning := compat.version_warning(vllm_version):
                logger.warning(warning)
            lines = [f"{variant}: {kernel}'s kernel" for variant, kernel in served.items()]
            if group.world_size > 1 and model.shard.world == 1:
                link = Link.measure(tensor_parallel_ranks(), model.k, device)
                self.link = group.broadcast_object(link)
                lines.append(f"{group.world_size} ranks share the indexer's work on long prompts")
            logger.info("\n  ".join(["Thresher serves DeepSeek Sparse Attention.", *lines]))
        torch.cuda.empty_cache()

    def __call__(self, method: str) -> dict[str, int]:
        """`collective_rpc("thresher", args=(method,))` arrives here, on every worker."""
        if method == "reset":
            for counter in self.counters.values():
                counter.zero_()
        return {name: int(self.counters.get(name, 0)) for name in DSA_OPERATIONS}


def _new_counters(device: torch.device) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        return {name: torch.zeros(1, dtype=torch.int64, device=device) for name in DSA_OPERATIONS}
