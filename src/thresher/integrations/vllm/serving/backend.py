"""The attention backend: vLLM's own dense one, less the requests that we take from it.

The builder hands the dense kernel a batch without our requests, and our kernels then write those
rows. `selection.over` puts each class here in front of the dense backend's own.
"""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport

from thresher.attention.api import SparseAttention
from thresher.attention.call import Step
from thresher.gpu.switches import Switch
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.serving import beneath, flash, padding
from thresher.integrations.vllm.serving.layer import CACHE_NAMES, FP8_NAMES, Layer
from thresher.integrations.vllm.serving.prewarm import prewarm
from thresher.integrations.vllm.serving.traffic import Share
from thresher.integrations.vllm.serving.worker import Worker
from thresher.paging.batch import RaggedBatch
from thresher.policy.routing import LONGEST, Routing
from thresher.policy.rule import Phase

Dense: Any = Any if TYPE_CHECKING else object

PRUNED_REQUESTS = 16
"""Steps of up to so many are short enough for disabled nodes to show. Their graphs get an instance
for each side, of a few MiB, unless they hold the ranks' exchanges."""


class Planned(NamedTuple):
    """Our part of a step's metadata."""

    attention: SparseAttention
    phases: tuple[Phase, ...]
    rest: Any  # the dense backend's metadata for the other requests; None if all are ours
    switches: tuple[Switch, Switch]  # whether the dense kernel has requests, and whether we have


class Kept(NamedTuple):
    """A decode step's metadata, for those like it. Making it anew would cost the host more than
    stock vLLM's does, and a small model's steps wait for the host."""

    likeness: object
    metadata: Any


class Builder(Dense):
    dense_type: ClassVar[Any]

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        **kwargs: Any,
    ) -> None:
        arguments = kv_cache_spec, layer_names, vllm_config, device
        super().__init__(*arguments, **kwargs)
        compat.split_small_batches_only(self, vllm_config)
        self.worker = worker = Worker.of(vllm_config)
        worker.start(device)
        self._layers = [worker.layers[name] for name in layer_names]
        self._ours = [layer for layer in self._layers if layer.obstacle is None]
        if not self._ours:
            return
        if self._ours[0].copy_bits:
            padding.check_room(kv_cache_spec, self._ours[0].copy_bits)
        self.supports_update_block_table = False
        self._rest = self._ours[0].rest_type(self, arguments, kwargs)
        self._switches = Switch("dense"), Switch("ours")
        self._drafts = compat.draft_tokens(vllm_config)
        self._is_only_rank = vllm_config.parallel_config.world_size_across_dp == 1
        self._graphed_rows = compat.graphed_rows(vllm_config)
        self._fewest_graphed = self._graphed_rows * compat.verifies_adaptively(vllm_config)
        self._skips_of: SparseAttention | None = None
        self._all_skip: dict[tuple[Phase, ...], bool] = {}
        # While our plan is empty, the lengths that a graph's dense kernel reads, by kind of batch.
        self._idle: dict[tuple[SparseAttention, int, int], Tensor] = {}
        self._kept: Kept | None = None
        self._last_step = 0
        if (attention := self._attention()) and device.type == "cuda":
            prewarm(attention, self._ours, kv_cache_spec.block_size)

    def _attention(self) -> SparseAttention | None:
        return self.worker.attention_for(self, self._ours[0]) if self._ours else None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Full graphs for decode, with or without speculation. Prefill runs between graphs."""
        inherited = cls.dense_type.get_cudagraph_support(vllm_config, kv_cache_spec)
        return min(inherited, AttentionCGSupport.UNIFORM_BATCH, key=lambda level: level.value)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """0.35 asks. Our plan is made on the device, so a graph replays any mix of drafts."""
        dense = cls.dense_type
        if dense.get_cudagraph_support(vllm_config, kv_cache_spec) is AttentionCGSupport.ALWAYS:
            return 1 + compat.draft_tokens(vllm_config)
        return dense.get_varlen_cudagraph_max_query_len(vllm_config, kv_cache_spec)

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return self._attention() is None and super().use_cascade_attention(*args, **kwargs)

    def _phases(self, routing: Routing, common: Any, share: Share) -> tuple[Phase, ...]:
        """Those that may have requests of ours."""
        if common.max_query_len > self._graphed_rows:
            possible = routing.phases(common.max_query_len, common.max_seq_len)
            return tuple(phase for phase in possible if phase not in share.idle)
        # A graph holds what was captured, so lengths must not decide here.
        rows = max(common.max_query_len, self._fewest_graphed)
        return (Phase.DECODE,) if routing.phase(rows, LONGEST) is Phase.DECODE else ()

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common, attention = common_attn_metadata, self._attention()
        if attention is None or fast_build or common.causal is not True:  # drafts build fast
            return super().build(common_prefix_len, common, fast_build)
        routing, traffic = attention.routing, self.worker.traffic
        lead, pace = self.worker.leads[own := self._ours[0].kind], self.worker.paces.get(own)
        share = traffic.share(common, routing, lead, self._drafts, pace)
        is_step, self._last_step = self._last_step != traffic.begun, traffic.begun
        basis = is_step and share.pattern and self._rest.basis(common)
        likeness = basis and (attention, share, basis)
        if self._kept and self._kept.likeness == likeness:
            return _repeat(self._kept.metadata, common)
        metadata = self._build(common_prefix_len, common, attention, share, is_step)
        metadata.is_plain = True  # causal, and no cascade
        planned = getattr(metadata, "thresher", None)
        keeps = likeness and planned and self._all_skip_in(attention, planned.phases)
        self._kept = Kept(likeness, metadata) if keeps else None
        return metadata

    def _build(
        self, prefix_len: int, common: Any, attention: SparseAttention, share: Share, is_step: bool
    ) -> Any:
        routing, traffic = attention.routing, self.worker.traffic
        kind = attention, common.num_reqs, common.max_query_len
        if share.any_ours:
            self._idle.clear()
        elif is_step and kind in self._idle:  # a dummy run may be a capture, which needs our part
            self._idle[kind].copy_(_lengths_of(common))
            return self._rest.build_whole(common, traffic.arrivals)
        phases = self._phases(routing, common, share)
        graphed = common.max_query_len <= self._graphed_rows
        if not phases or not (graphed or share.any_ours):
            return super().build(prefix_len, common)
        self._switches[0].on, self._switches[1].on = not share.all_ours, share.any_ours
        for switch in self._switches:
            switch.prunes = self._is_only_rank and common.num_reqs <= PRUNED_REQUESTS
        if share.any_ours:
            continues = traffic.continues(common, self.device)
            step = Step(batch_of(common), phases, common.max_seq_len, None, continues)
            mask = None if share.left is None else traffic.mask(share.left, self.device)
            left = _plan(attention, step, mask)
        else:  # a plan takes nothing of a batch that is said to be so short
            left = attention.plan_step(Step(batch_of(common), phases, 1))
        spared = share.all_ours and not graphed
        rest = None if spared else self._rest.build(common, left, routing, share.left)
        if rest is not None and self._all_skip_in(attention, phases):
            metadata = copy.copy(rest)  # no layer needs the whole batch
            if not share.any_ours:
                self._idle[kind] = left
        else:
            metadata = super().build(prefix_len, common)
        metadata.thresher = Planned(attention, phases, rest, self._switches)
        return metadata

    def _all_skip_in(self, attention: SparseAttention, phases: tuple[Phase, ...]) -> bool:
        if self._skips_of is not attention:  # a new policy has a new one
            self._skips_of, self._all_skip = attention, {}
        if phases not in self._all_skip:
            self._all_skip[phases] = all(layer.skipping.skips_in(phases) for layer in self._layers)
        return self._all_skip[phases]


def _repeat(metadata: Any, common: Any) -> Any:
    planned: Planned = metadata.thresher
    planned.attention.plan_again()
    metadata.max_seq_len = common.max_seq_len
    if planned.rest is not None:
        planned.rest.max_seq_len = common.max_seq_len
    return metadata


def _plan(attention: SparseAttention, step: Step, dense: Tensor | None) -> Tensor:
    """Returns the lengths with 0 for ours. To our plan, a `dense` request is padding."""
    if dense is None:
        return attention.plan_step(step)
    batch = step.batch
    others = replace(batch, kv_lens=batch.kv_lens.masked_fill(dense, 0))
    left = attention.plan_step(step._replace(batch=others))
    return torch.where(dense, batch.kv_lens, left, out=left)  # a graph reads it at this address


def _lengths_of(common: Any) -> Tensor:
    """A slice costs the host as much as a launch, and is mostly the whole."""
    lengths, count = common.seq_lens, common.num_reqs
    return lengths if lengths.shape[0] == count else lengths[:count]


def batch_of(common: Any) -> RaggedBatch:
    return RaggedBatch(common.block_table_tensor, common.query_start_loc, _lengths_of(common))


class Impl(Dense):
    rest_type: ClassVar[type[beneath.Rest]]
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
            "chunks that look back": kwargs.get("chunk_lookback", -1) >= 0,
            f"the cache type {kv_cache_dtype}": kv_cache_dtype not in CACHE_NAMES,
        }
        self.worker = self.worker_type.of(get_current_vllm_config())
        self.own = own = Layer(
            (num_heads, num_kv_heads, head_size),
            float(scale),
            logits_soft_cap or 0.0,
            kwargs.get("sinks"),
            kv_cache_dtype in FP8_NAMES,
            self.rest_type,
            next((reason for reason, holds in reasons.items() if holds), None),
        )
        own.obstacle = own.obstacle or self.worker.kernel_obstacle(own)
        self._calls_flash = flash.stands_in_for(self, num_kv_heads)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """Our kernels write no quantised output."""
        return bool(self.own.obstacle) and super().fused_output_quant_supported(quant_key)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.own.copy_bits:
            return super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        self.own.store(layer, kv_cache, slot_mapping, key, value)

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
            if self._calls_flash and not own.obstacle and hasattr(attn_metadata, "is_plain"):
                flash.attend(self, layer, query, own.pages(layer, kv_cache), attn_metadata, output)
                return output
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs
            )
        dense, ours = planned.switches
        if planned.rest is not None:
            given = layer, query, key, value, kv_cache, planned.rest, output
            dense.run(super().forward, *given, *args, **kwargs)
        ours.run(self._attend, planned, layer, query, kv_cache, output)
        return output

    def _attend(
        self, planned: Planned, layer: Any, query: Tensor, kv_cache: Tensor, output: Tensor
    ) -> None:
        """`query` keeps a graph's padding, so that chunks of unlike sizes share their launches."""
        own = self.own
        q, kv = own.inputs(layer, query, kv_cache, output.dtype)
        planned.attention.attend(own.index, q, kv, output, own.softmax, own.stats)


class Backend(Dense):
    impl: ClassVar[type[Impl]]
    builder: ClassVar[type[Builder]]
    supports_kv_cache_update_bypass = False  # or 0.35's fused writes would miss the key copy

    @classmethod
    def get_impl_cls(cls) -> type[Impl]:
        return cls.impl

    @classmethod
    def get_builder_cls(cls) -> type[Builder]:
        return cls.builder
