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
from thresher.models.sublayers import Experts, Layer, Matrices, Recurrent, State, Sublayer
from thresher.models.vision import Tower
from thresher.planner.compilation import Compilation, read_compilation
from thresher.planner.estimate import GIB
from thresher.planner.images import Images, images
from thresher.planner.releases import SECOND_RUNNER_DRAFTS, Change, Release
from thresher.planner.settings import DTYPE_BYTES, LONGEST, EngineSettings
from thresher.planner.speculation import Draft
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen, Phase, Rule

_SECOND_RUNNER_MOE = ("deepseek_v2", "granitemoe", "qwen2_moe")
_SYNCHRONOUS_DRAFTS = ("ngram", "suffix", "draft_model", "medusa", "mlp_speculator")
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
    draft: Draft | None = None

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=replace(self.settings, **settings))

    @property
    def draft_tokens(self) -> int:
        """How many tokens speculation proposes for a request in a step; 0 without it."""
        return self.draft.tokens if self.draft else 0

    @cached_property
    def drafter(self) -> Self | None:
        """The draft's layers as a model of their own, which runs on the last pipeline stage."""
        if not (self.draft and self.draft.model and self.draft.quantization):
            return None
        alone = self.changed(
            pipeline_parallel_size=1,
            max_model_len=self.max_len,
            max_num_batched_tokens=self.batch_tokens,
            max_num_seqs=self.batch_requests,
            kv_cache_dtype=self.kv_dtype,
            language_model_only=True,
        )
        model, quantization = self.draft.model, self.draft.quantization
        return replace(alone, model=model, quantization=quantization, stored_ratio=None, draft=None)

    @property
    def with_thresher(self) -> bool:
        return self.policy is not None

    @property
    def rule(self) -> Rule | None:
        """As the server runs it: with a key copy only where it can keep one and decode reads it."""
        if self.policy is None:
            return None
        rule, shortest = self.policy.rule, self.policy.min_length(Phase.DECODE)
        fp8 = self.kv_dtype in ("fp8", "fp8_e4m3") and self.hopper and rule.decode_keys == 1
        kept = (fp8 or self.kv_dtype in ("auto", "float16", "bfloat16")) and self.dtype_bytes == 2
        kept &= not self.settings.kv_offloading_size and not self.blackwell  # it has FlashInfer
        read = shortest and shortest <= self.max_len and (self.hopper or rule.decode_keys > 1)
        return rule.with_settings(decode_screen=None if kept and read else DecodeScreen.EXACT)

    @property
    def without_copy(self) -> Self:
        """As the server starts when the key copy leaves no room for the longest request."""
        if self.policy and self.rule and self.rule.copies_keys:
            return replace(self, policy=self.policy.with_screen(DecodeScreen.EXACT))
        return self

    def _gpu_is(self, pattern: str) -> bool:
        return bool(self.gpu and re.search(rf"\b({pattern})\b", self.gpu.name))

    @cached_property
    def hopper(self) -> bool:
        """A GPU without a name is taken to be one."""
        return not (self.gpu and self.gpu.name) or self._gpu_is(r"G?H\d+")

    @property
    def hopper_kernels(self) -> bool:
        """Whether 4-bit weights run on Machete and Triton, and not on Marlin."""
        return self.hopper and self.release.has(Change.HOPPER_KERNELS)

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

    @cached_property
    def images(self) -> Images:
        return images(self.model.tower, self.settings)

    @property
    def tower(self) -> Tower | None:
        return self.model.tower if self.images.per_request else None

    @property
    def tower_ranks(self) -> int:
        """How many GPUs share the tower's weights."""
        whole = self.settings.mm_encoder_tp_mode == "data"
        return 1 if whole else self.settings.tensor_parallel_size

    @property
    def model_limit(self) -> int:
        """The longest `--max-model-len` that vLLM takes for the model."""
        rope = self.model.rope
        unscaled = self.model.model_type == "gemma3_text"
        unscaled |= rope.kind == "yarn" and self.release.has(Change.YARN_IS_SCALED)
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
        slow = "A100|GB10" if self.release.has(Change.SMALL_BATCHES_ON_GB10) else "A100"
        if memory < 70 * GIB or self._gpu_is(slow) or self.release.first_engine:
            return 2048, 256
        larger = memory >= 160 * GIB and self.release.has(Change.LARGER_BATCHES)
        return 16384 if larger else 8192, 1024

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
        less = self.release.has(Change.SMALL_SPARSE_WORKSPACE) and self.max_len > 256 * 1024
        return self.max_len * (2 if less else 5)

    @cached_property
    def hybrid(self) -> bool:
        """From 0.26 to 0.28 a Granite 4 counts as one, even if it has no Mamba layer."""
        named = self.model.model_type == "granitemoehybrid"
        named &= (0, 26) <= self.release.number <= (0, 28)
        return named or self.model.has(Recurrent, State)

    @property
    def prefix_caching(self) -> bool:
        if self.settings.enable_prefix_caching is not None:
            return self.settings.enable_prefix_caching
        return self.release.has(Change.CACHES_HYBRID_PREFIXES) or not self.hybrid

    @cached_property
    def second_runner(self) -> bool:
        model, has = self.model, self.release.has
        if self.draft and self.release.number < SECOND_RUNNER_DRAFTS.get(self.draft.method, (0, 0)):
            return False
        if has(Change.SECOND_RUNNER_FOR_ALL):
            return True
        if model.has(Experts):
            return model.model_type in _SECOND_RUNNER_MOE and has(Change.SECOND_RUNNER_FOR_SOME_MOE)
        if has(Change.SECOND_RUNNER_FOR_DENSE):
            return not self.hybrid
        early = ["Qwen3ForCausalLM"] * has(Change.SECOND_RUNNER_FOR_QWEN3)
        early += ["LlamaForCausalLM", "MistralForCausalLM"] * has(Change.SECOND_RUNNER_FOR_LLAMA)
        return model.name in early and (
            has(Change.SECOND_RUNNER_FOR_SOME_MOE) or not self.quantization.quantizes
        )

    @property
    def tokens_in_flight(self) -> int:
        stages, ahead = self.settings.pipeline_parallel_size, self.settings.async_scheduling
        if not self.release.has(Change.BATCHES_IN_FLIGHT):
            return self.batch_tokens
        if ahead is None:
            waits = self.draft and self.draft.method in _SYNCHRONOUS_DRAFTS
            ahead = self.second_runner or not waits
        return self.batch_tokens * (stages + (ahead and (self.second_runner or stages == 1)))

    @cached_property
    def compilation(self) -> Compilation:
        return read_compilation(self.settings)

    @property
    def compiles(self) -> bool:
        return self.compilation.compiles

    @property
    def chunk_graphs(self) -> bool:
        """`thresher serve` asks for them only where no flag has a say in the graphs."""
        settings = self.settings
        chosen = settings.compilation_config or settings.max_cudagraph_capture_size
        chosen = chosen or settings.enable_lora or settings.speculative_config
        return self.with_thresher and self.model.hidden <= graphs.MAX_HIDDEN and not chosen

    @cached_property
    def graph_sizes(self) -> list[int]:
        """The batches, in tokens, that CUDA graphs are captured for."""
        chosen = self.compilation
        if not (chosen.piecewise or chosen.whole):
            return []
        if chosen.sizes:
            return [size for size in chosen.sizes if size <= self.batch_tokens]
        if self.chunk_graphs:
            return graphs.sizes(self.batch_tokens, chunks=True)
        most = 1024 if self.blackwell and self.release.has(Change.LARGER_BATCHES) else 512
        largest = min(2 * self.batch_requests * (1 + self.draft_tokens), most)
        largest = chosen.largest or (1024 if self.model.model_type == "gpt_oss" else largest)
        sizes = graphs.sizes(min(largest, self.batch_tokens), chunks=False)
        return sorted({*sizes, self.batch_tokens}) if largest >= self.batch_tokens else sizes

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
        if isinstance(sublayer, Matrices):
            return sublayer.shard(settings.tensor_parallel_size, settings.data_parallel_size)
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
