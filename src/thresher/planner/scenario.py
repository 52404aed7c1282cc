"""A model, a GPU and vLLM's flags, with the defaults that vLLM would choose filled in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

from thresher.errors import ThresherError
from thresher.models import graphs
from thresher.models.architecture import Architecture
from thresher.models.gpus import Gpu
from thresher.models.quantization import Quantization
from thresher.models.sublayers import Experts, Layer, Recurrent, Sublayer
from thresher.models.vision import Tower
from thresher.planner.estimate import GIB
from thresher.planner.releases import Release
from thresher.planner.settings import DTYPE_BYTES, LONGEST, EngineSettings
from thresher.policy.checkpoint import Policy

_SECOND_RUNNER_MOE = ("deepseek_v2", "granitemoe", "qwen2_moe")
UNCHUNKED_LENGTH = 32768


@dataclass(frozen=True)
class Scenario:
    model: Architecture
    quantization: Quantization
    release: Release
    settings: EngineSettings
    gpu: Gpu | None
    stored_ratio: float | None = None  # of the checkpoint's bytes to those that its config implies
    bytes_in_use: int = 0  # by other processes
    measured: Mapping[str, int] = field(default_factory=dict)
    policy: Policy | None = None  # that `thresher serve` would serve with
    budget_error: int = 0  # bytes that the cache is supposed to get beyond the estimate

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=replace(self.settings, **settings))

    @property
    def with_thresher(self) -> bool:
        return self.policy is not None

    @property
    def copies_keys(self) -> bool:
        """Whether pages also hold the key copy."""
        return self.policy is not None and self.policy.rule.copies_keys

    def _gpu_is(self, pattern: str) -> bool:
        return bool(self.gpu and re.search(rf"\b({pattern})\b", self.gpu.name))

    @cached_property
    def hopper(self) -> bool:
        """A GPU without a name is taken to be one."""
        return not (self.gpu and self.gpu.name) or self._gpu_is(r"G?H\d+")

    @property
    def hopper_kernels(self) -> bool:
        """Whether 4-bit weights run on Machete and Triton, and not on Marlin."""
        return self.hopper and self.release.has_second_runner

    @cached_property
    def blackwell(self) -> bool:
        return self._gpu_is("G?B[23]00")

    @property
    def dtype_bytes(self) -> int:
        return DTYPE_BYTES[self.settings.dtype]

    @property
    def kv_dtype(self) -> str:
        chosen = self.settings.kv_cache_dtype
        return self.quantization.kv_dtype if chosen == "auto" else chosen

    @property
    def utilization(self) -> float:
        return self.settings.gpu_memory_utilization or self.release.utilization

    @property
    def tower(self) -> Tower | None:
        return None if self.settings.language_model_only else self.model.tower

    @property
    def model_limit(self) -> int:
        """The longest `--max-model-len` that vLLM takes for the model."""
        rope = self.model.rope
        unscaled = self.model.model_type == "gemma3_text"
        unscaled |= rope.kind == "yarn" and self.release.measures
        return rope.positions if unscaled else rope.stretched

    @property
    def max_len(self) -> int:
        if (chosen := self.settings.max_model_len) and chosen != LONGEST:
            return chosen
        return self.model.rope.trained if self.model.rope.kind == "longrope" else self.model_limit

    @property
    def chunked_prefill(self) -> bool:
        if self.settings.enable_chunked_prefill is not None:
            return self.settings.enable_chunked_prefill
        return not self.release.first_engine or self.max_len > UNCHUNKED_LENGTH

    @cached_property
    def _server_defaults(self) -> tuple[int, int]:
        """The tokens and the requests of a batch."""
        memory = self.gpu.memory_bytes if self.gpu else 80 * GIB
        slow = "A100|GB10" if self.release.measures else "A100"
        if memory < 70 * GIB or self._gpu_is(slow) or self.release.first_engine:
            return 2048, 256
        return 16384 if memory >= 160 * GIB and self.release.measures else 8192, 1024

    @cached_property
    def batch_tokens(self) -> int:
        tokens, requests = self._server_defaults
        tokens = tokens if self.chunked_prefill else max(tokens, self.max_len)
        most = (self.settings.max_num_seqs or requests) * self.max_len
        return self.settings.max_num_batched_tokens or min(tokens, most)

    @property
    def batch_requests(self) -> int:
        return self.settings.max_num_seqs or min(self._server_defaults[1], self.batch_tokens)

    @property
    def sparse_prefill_tokens(self) -> int:
        """The context that DSA's workspaces are sized for."""
        return self.max_len * (2 if self.release.measures and self.max_len > 256 * 1024 else 5)

    @cached_property
    def hybrid(self) -> bool:
        """In 0.26 a Granite 4 counts as one, even if it has no Mamba layer."""
        named = self.model.model_type == "granitemoehybrid" and self.release.number == (0, 26)
        return named or self.model.has(Recurrent)

    @property
    def prefix_caching(self) -> bool:
        if self.settings.enable_prefix_caching is not None:
            return self.settings.enable_prefix_caching
        return self.release.measures or not self.hybrid

    @cached_property
    def second_runner(self) -> bool:
        plain = not self.model.has(Experts) or self.model.model_type in _SECOND_RUNNER_MOE
        return self.release.measures or (
            self.release.has_second_runner and plain and not self.hybrid
        )

    @property
    def tokens_in_flight(self) -> int:
        stages = self.settings.pipeline_parallel_size
        if not self.release.has_second_runner:
            return self.batch_tokens
        return self.batch_tokens * (stages + (self.second_runner or stages == 1))

    @property
    def chunk_graphs(self) -> bool:
        return self.with_thresher and self.model.hidden <= graphs.MAX_HIDDEN

    @property
    def graph_tokens(self) -> int:
        """The largest batch that a CUDA graph is captured for."""
        if self.settings.enforce_eager:
            return 0
        if self.chunk_graphs:
            return graphs.sizes(self.batch_tokens, chunks=True)[-1]
        largest = 1024 if self.model.model_type == "gpt_oss" else min(2 * self.batch_requests, 512)
        largest = min(largest, self.batch_tokens)
        step = 1 if largest == self.batch_tokens else 16 if largest >= 256 else 8
        return largest // step * step or min(largest, 4)

    @cached_property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage. Spare ones go to the stages before the last."""
        layers, stages = len(self.model.layers), self.settings.pipeline_parallel_size
        if stages > layers:
            raise ThresherError(f"{layers} layers cannot fill {stages} pipeline stages")
        each, spare = divmod(layers, stages)
        sizes = (each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def _shard(self, sublayer: Sublayer) -> Sublayer:
        settings = self.settings
        if isinstance(sublayer, Experts):
            return sublayer.shard(
                settings.tensor_parallel_size,
                settings.data_parallel_size,
                settings.enable_expert_parallel,
            )
        return sublayer.shard(settings.tensor_parallel_size)

    @cached_property
    def layers(self) -> list[Layer]:
        """One rank's share of each layer."""
        shards = {id(layer): tuple(map(self._shard, layer)) for layer in self.model.distinct_layers}
        return [shards[id(layer)] for layer in self.model.layers]

    def sublayers_of(self, layers: range) -> list[Sublayer]:
        """One rank's share of each different sublayer of these layers."""
        distinct = {id(self.layers[index]): self.layers[index] for index in layers}
        return [sublayer for layer in distinct.values() for sublayer in layer]
