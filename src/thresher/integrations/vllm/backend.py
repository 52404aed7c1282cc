"""The attention backend: vLLM's own dense one, less the requests that we take from it.

The builder hands the dense kernel a batch in which our requests have no keys, and our kernels
then write those rows. The split is made on the device, so it holds inside a CUDA graph.
"""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerBase

from thresher.attention.functional import obstacle
from thresher.attention.options import MAX_DECODE_ROWS, Routing
from thresher.integrations.vllm import compat, runtime, sketching
from thresher.integrations.vllm.layer import FP8_NAMES, Served
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.runtime import Runtime
from thresher.integrations.vllm.stepper import Step, new_plan, prewarm
from thresher.paging import key_copy as sketch
from thresher.paging.batch import RaggedBatch
from thresher.policy.rule import BLOCK_ROWS, Phase, Rule

# This module is imported only by an engine that asked for the backend.
DenseBackend: Any = AttentionBackendEnum[Options.from_environment().dense_backend].get_class()
DenseBuilder: Any = DenseBackend.get_builder_cls()
DenseImpl: Any = DenseBackend.get_impl_cls()
# vLLM has one slot for a worker extension, which the user may need.
WorkerBase.thresher = runtime.call


class ThresherBuilder(DenseBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compat.split_small_batches_only(self, vllm_config)
        self._runtime = Runtime.of(vllm_config, device)
        self._layers = [self._runtime.layers[name] for name in layer_names]
        self._ours = [served for served in self._layers if served.layer]
        self._plan: Any = None
        self._skip_alike: dict[tuple[Phase, ...], bool] = {}
        if not self._ours:
            return
        if self._ours[0].sketched:
            sketching.check_room(kv_cache_spec)
        self.supports_update_block_table = False
        # A second builder, since each keeps the schedule of its batch in a buffer of its own.
        self._rest = DenseBuilder(kv_cache_spec, layer_names, vllm_config, device)
        compat.split_small_batches_only(self._rest, vllm_config)
        self._graphed_rows = compat.graphed_rows(vllm_config)
        if self._runtime.phases and (plan := self._current_plan()):
            plan.reserve(self._ours[0].skipping.rule, self._ours[0].sketched)
            dtype = vllm_config.model_config.dtype
            prewarm(plan, self._ours, self._runtime.phases, kv_cache_spec.block_size, dtype)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Full graphs for decode, with or without speculation. Prefill runs between graphs."""
        inherited = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return min(inherited, AttentionCGSupport.UNIFORM_BATCH, key=lambda level: level.value)

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _current_plan(self) -> Any:
        state = self._runtime
        if state.device.type == "cuda" and (
            self._plan is None or self._plan.routing != state.routing
        ):
            self._plan = new_plan(state.config, self._ours[0], state.routing, state.device)
        return self._plan

    def _all_skip(self, phases: tuple[Phase, ...]) -> bool:
        if phases not in self._skip_alike or self._runtime.options.calibrating:
            self._skip_alike[phases] = all(served.skips_in(phases) for served in self._layers)
        return self._skip_alike[phases]

    def _phases(self, common: Any) -> tuple[tuple[Phase, ...], bool]:
        """The phases that may have requests of ours, and whether all surely are. No sync."""
        routing, possible = self._runtime.routing, self._runtime.phases
        if common.max_query_len <= self._graphed_rows:
            # A graph replays what was captured, so lengths must not decide here.
            fits = Phase.DECODE in possible and common.max_query_len <= routing.max_decode_rows
            return (Phase.DECODE,) if fits else (), False
        phases = tuple(
            phase for phase in possible if common.max_seq_len >= routing.min_length(phase)
        )
        fewest_rows = max(routing.min_prefill_rows, routing.max_decode_rows + 1)
        if common.max_query_len < fewest_rows:
            return tuple(phase for phase in phases if phase is Phase.DECODE), False
        count, kv_lens = common.num_reqs, common.seq_lens_cpu_upper_bound  # exact for prefill
        all_ours = (
            Phase.PREFILL in phases
            and kv_lens is not None
            and common.query_start_loc_cpu[: count + 1].diff().min() >= fewest_rows
            and kv_lens[:count].min() >= routing.min_prefill_len
        )
        return ((Phase.PREFILL,), True) if all_ours else (phases, False)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common, state = common_attn_metadata, self._runtime
        drafting_or_foreign = fast_build or not self._ours or common.causal is not True
        phases, all_ours = ((), False) if drafting_or_foreign else self._phases(common)
        if not phases and not state.recorder.active:
            return super().build(common_prefix_len, common, fast_build)

        count = common.num_reqs
        batch = RaggedBatch(
            common.block_table_tensor, common.query_start_loc, common.seq_lens[:count]
        )
        step = Step(batch, common.num_actual_tokens, common.max_seq_len, phases, state.routing)
        if state.recorder.active:
            (request,) = batch.requests()
            state.chunk = request.kv_len - request.q_len, request.kv_len
        else:
            step = replace(step, plan=self._current_plan())
            emptied = step.fill()
            if not all_ours:
                step = replace(step, rest=self._rest.build(0, common.replace(seq_lens=emptied)))
        if step.rest is not None and self._all_skip(phases):
            metadata = copy.copy(step.rest)  # no layer needs the whole batch
        else:
            metadata = super().build(common_prefix_len, common, fast_build)
        metadata.thresher = step
        return metadata


class ThresherImpl(DenseImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        sizes = num_heads, head_size, scale, num_kv_heads
        kinds = alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap, attn_type
        super().__init__(*sizes, *kinds, *args, **kwargs)
        self._config = config = get_current_vllm_config()
        reasons = {
            f"{attn_type} attention": attn_type != "decoder",
            "sliding window": sliding_window is not None,
            "ALiBi": alibi_slopes is not None,
            f"a {kv_cache_dtype} cache": kv_cache_dtype
            not in ("auto", "float16", "bfloat16", *FP8_NAMES),
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        self.runtime: Runtime | None = None
        self.placeholder: Any = None  # one layer holds it until the builders make real plans
        self.served = Served(
            num_heads,
            num_kv_heads,
            head_size,
            float(scale),
            logits_soft_cap or 0.0,
            kwargs.get("sinks"),
            kv_cache_dtype in FP8_NAMES,
            reason or obstacle(config.device_config.device, config.model_config.dtype, head_size),
        )
        self.served.sketched = sketching.is_active(config) and self.served.obstacle is None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.served.sketched and kv_cache.is_cuda:
            return self.served.writer(kv_cache)(slot_mapping, key, value)
        super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        if self.served.sketched:
            sketch.write(sketch.in_padding(kv_cache), kv_cache.shape[2], slot_mapping, key)

    def _reserve(self, device: torch.device) -> None:
        """vLLM sizes its cache by the peak of a run without metadata: add our scratch to it."""
        served = self.served
        held = any(m.impl.placeholder for m in runtime.served_layers(self._config).values())
        if served.obstacle is None and device.type == "cuda" and not held and not self.runtime:
            rows = min(1 + compat.draft_tokens(self._config), MAX_DECODE_ROWS)
            self.placeholder = new_plan(self._config, served, Routing(rows, 4 * BLOCK_ROWS), device)
            self.placeholder.reserve(Rule.BLASST)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        def dense(metadata: Any) -> Tensor:
            return super(ThresherImpl, self).forward(
                layer, query, key, value, kv_cache, metadata, output, *args, **kwargs
            )

        step: Step | None = getattr(attn_metadata, "thresher", None)
        served, state = self.served, self.runtime
        if attn_metadata is None:
            self._reserve(query.device)
        if step is None or state is None or served.layer is None:
            return dense(attn_metadata)
        if state.recorder.active:
            start, end = state.chunk
            q, kv = served.inputs(layer, query[: end - start], kv_cache, output.dtype)
            pages = step.batch.page_table[0]
            wrote = state.recorder.attend(served.layer, q, kv, pages, start, served.scoring, output)
            return output if wrote else dense(attn_metadata)
        if not served.skips_in(step.phases):
            return dense(attn_metadata)
        if step.rest is not None:
            dense(step.rest)
        step.attend_or_repeat(served, layer, query, kv_cache, output)
        return output


class ThresherBackend(DenseBackend):
    is_thresher: ClassVar[bool] = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up in its enum

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return sketching.padded(super().customize_spec(spec))

    @staticmethod
    def get_impl_cls() -> type[ThresherImpl]:
        return ThresherImpl

    @staticmethod
    def get_builder_cls() -> type[ThresherBuilder]:
        return ThresherBuilder
