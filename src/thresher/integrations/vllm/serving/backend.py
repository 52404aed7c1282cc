"""The attention backend: vLLM's own dense one, less the requests that we take from it.

The builder hands the dense kernel a batch in which our requests have no keys, and our kernels
then write those rows. The split is made on the device, so it holds inside a CUDA graph.
"""

import copy
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerBase

from thresher.attention import backends
from thresher.attention.api import SparseAttention
from thresher.attention.call import Step
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serving import padding
from thresher.integrations.vllm.serving.layer import FP8_NAMES, Layer
from thresher.integrations.vllm.serving.prewarm import prewarm
from thresher.integrations.vllm.serving.worker import Worker, call
from thresher.paging.batch import RaggedBatch
from thresher.policy.routing import LONGEST, Routing
from thresher.policy.rule import Phase

# This module is imported only by an engine that asked for the backend.
DenseBackend: Any = AttentionBackendEnum[Options.current().dense_backend].get_class()
DenseBuilder: Any = DenseBackend.get_builder_cls()
DenseImpl: Any = DenseBackend.get_impl_cls()
WorkerBase.thresher = call  # vLLM has one slot for a worker extension, which the user may need
compat.change_page_specs(padding.padded)


class Planned(NamedTuple):
    """Our part of a step's metadata."""

    attention: SparseAttention
    phases: tuple[Phase, ...]
    num_tokens: int
    rest: Any  # the dense backend's metadata with our requests emptied; None if all are ours


class ThresherBuilder(DenseBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compat.split_small_batches_only(self, vllm_config)
        self.worker = worker = Worker.of(vllm_config)
        worker.start(device)
        self._layers = [worker.layers[name] for name in layer_names]
        self._ours = [layer for layer in self._layers if layer.obstacle is None]
        if not self._ours:
            return
        if self._ours[0].copies_keys:
            padding.check_room(kv_cache_spec)
        self.supports_update_block_table = False
        # A second builder, since each keeps the schedule of its batch in a buffer of its own.
        self._rest = DenseBuilder(kv_cache_spec, layer_names, vllm_config, device)
        compat.split_small_batches_only(self._rest, vllm_config)
        self._graphed_rows = compat.graphed_rows(vllm_config)
        if (attention := self._attention()) and device.type == "cuda":
            prewarm(attention, self._ours, kv_cache_spec.block_size)

    def _attention(self) -> SparseAttention | None:
        return self.worker.attention_for(self, self._ours[0]) if self._ours else None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Full graphs for decode, with or without speculation. Prefill runs between graphs."""
        inherited = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return min(inherited, AttentionCGSupport.UNIFORM_BATCH, key=lambda level: level.value)

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _phases(self, routing: Routing, common: Any) -> tuple[tuple[Phase, ...], bool]:
        """The phases that may have requests of ours, and whether all surely are. No sync."""
        if common.max_query_len <= self._graphed_rows:
            # A graph replays what was captured, so lengths must not decide here.
            decodes = routing.phase(common.max_query_len, LONGEST) is Phase.DECODE
            return (Phase.DECODE,) if decodes else (), False
        phases = routing.phases(common.max_query_len, common.max_seq_len)
        count, kv_lens = common.num_reqs, common.seq_lens_cpu_upper_bound  # exact for prefill
        if Phase.PREFILL in phases and kv_lens is not None:
            fewest_rows = int(common.query_start_loc_cpu[: count + 1].diff().min())
            if routing.phase(fewest_rows, int(kv_lens[:count].min())) is Phase.PREFILL:
                return (Phase.PREFILL,), True
        return phases, False

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common, attention = common_attn_metadata, self._attention()
        if attention is None or fast_build or common.causal is not True:  # drafts build fast
            return super().build(common_prefix_len, common, fast_build)
        phases, all_ours = self._phases(attention.routing, common)
        if not phases:
            return super().build(common_prefix_len, common, fast_build)
        left = attention.plan_step(Step(batch_of(common), phases, common.max_seq_len))
        rest = None if all_ours else self._rest.build(0, common.replace(seq_lens=left))
        if rest is not None and all(layer.skipping.skips_in(phases) for layer in self._layers):
            metadata = copy.copy(rest)  # no layer needs the whole batch
        else:
            metadata = super().build(common_prefix_len, common, fast_build)
        metadata.thresher = Planned(attention, phases, common.num_actual_tokens, rest)
        return metadata


def batch_of(common: Any) -> RaggedBatch:
    kv_lens = common.seq_lens[: common.num_reqs]
    return RaggedBatch(common.block_table_tensor, common.query_start_loc, kv_lens)


class ThresherImpl(DenseImpl):
    worker_type: ClassVar[type[Worker]] = Worker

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
        reasons = {
            f"{attn_type} attention": attn_type != "decoder",
            "sliding window": sliding_window is not None,
            "ALiBi": alibi_slopes is not None,
            f"a {kv_cache_dtype} cache": kv_cache_dtype
            not in ("auto", "float16", "bfloat16", *FP8_NAMES),
        }
        self.worker = self.worker_type.of(get_current_vllm_config())
        self.own = own = Layer(
            (num_heads, num_kv_heads, head_size),
            float(scale),
            logits_soft_cap or 0.0,
            kwargs.get("sinks"),
            kv_cache_dtype in FP8_NAMES,
            next((reason for reason, holds in reasons.items() if holds), None),
        )
        own.obstacle = own.obstacle or self.worker.kernel_obstacle(own)
        own.copies_keys = self.worker.copies_keys and own.obstacle is None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.own.copies_keys:
            return super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        backends.writer(key.device)(self.own.pages(kv_cache), slot_mapping, key, value)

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
        planned: Planned | None = getattr(attn_metadata, "thresher", None)
        own = self.own
        if attn_metadata is None:
            self.worker.start(query.device)
        if planned is None or not own.skipping.skips_in(planned.phases):
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs
            )
        if planned.rest is not None:
            super().forward(
                layer, query, key, value, kv_cache, planned.rest, output, *args, **kwargs
            )
        rows = query if query.shape[0] == planned.num_tokens else query[: planned.num_tokens]
        q, kv = own.inputs(layer, rows, kv_cache, output.dtype)
        planned.attention.attend(own.index, q, kv, output, own.softmax, own.stats)
        return output


class ThresherBackend(DenseBackend):
    is_thresher: ClassVar[bool] = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up in its enum

    @staticmethod
    def get_impl_cls() -> type[ThresherImpl]:
        return ThresherImpl

    @staticmethod
    def get_builder_cls() -> type[ThresherBuilder]:
        return ThresherBuilder
