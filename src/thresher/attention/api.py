"""The one object that owns an attention call."""

import os
from contextlib import AbstractContextManager, nullcontext
from copy import copy as shallow_copy
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from thresher.attention import backends, checks
from thresher.attention.call import Call, Spec, Step, is_aligned, spec_for
from thresher.attention.replay import Replays
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import ByLayer, Calibrated, Skipping, Threshold, given_thresholds
from thresher.errors import ThresherError
from thresher.paging import key_copy as key_copies
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV, location
from thresher.policy import checkpoint
from thresher.policy.routing import LONGEST, Routing
from thresher.policy.rule import SCREENED, DecodeScreen, Phase, Rule, find_rule
from thresher.policy.workspace import Capacity
from thresher.validation import count

ZEROED_BYTES = 16 << 20
"""A new output under this size is cheaper to zero whole than only in the rows of no request."""


def with_key_copy(kv: PagedKV, bits: int) -> PagedKV:
    """With a key copy made afresh of all its pages, for a cache that keeps none."""
    if not bits:
        return kv
    kv, keys = replace(kv, key_copy=key_copies.empty(kv.k, bits)), kv.k.flatten(0, 1)
    if kv.k_scale is not None:
        keys = keys.bfloat16().mul_(kv.k_scale[:, None])
    slots = torch.arange(len(keys), device=keys.device)
    with torch.cuda.device_of(keys), torch.no_grad():
        backends.writer(keys.device)(kv, slots, keys, None)
    return kv


class SparseAttention:
    """Causal attention over a paged cache that skips what is negligible, for all layers.

    Call `plan` once for each batch, then `run` once for each layer. On a GPU neither syncs with
    the host, and `run` can be captured in a CUDA graph while `plan` runs outside it.

    Args:
        num_q_heads, num_kv_heads, head_dim: of a layer, on this rank.
        page_size: tokens per page; a multiple of 16, unless each request has one page.
        dtype, device: of the queries.
        max_requests, max_tokens, max_kv_len: the most requests and new tokens in a batch, and the
            longest request. They size the workspace.
        calibration: a file from `thresher calibrate`, or a model's folder that holds one.
        threshold, decode_threshold, rule: in place of a calibration, as for `paged_attention`.
        decode_screen: "exact", "int4" or "int2", in place of the calibration's or the rule's own.
        kv_dtype: `torch.float8_e4m3fn` for an FP8 cache.
        draft_tokens: speculative tokens that a decode step may have after a request's own.
        first_head: under tensor parallelism, the model's index of this rank's first query head.
        backend: "sm90", "triton" or "cpu". By default, the fastest that takes the other arguments.

    Attributes:
        backend: chosen once. Its `str()` says which kernels run, and why.
        workspace_bytes: the memory that the kernels work in, all of it allocated here.
    """

    def __init__(
        self,
        *,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        dtype: torch.dtype,
        device: str | torch.device,
        max_requests: int,
        max_tokens: int,
        max_kv_len: int,
        calibration: str | os.PathLike[str] | None = None,
        threshold: Threshold = None,
        decode_threshold: Threshold = None,
        rule: str | None = None,
        decode_screen: str | None = None,
        kv_dtype: torch.dtype | None = None,
        draft_tokens: int = 0,
        first_head: int = 0,
        backend: str | None = None,
    ) -> None:
        sizes = num_q_heads, num_kv_heads, head_dim, max_requests, max_tokens, max_kv_len
        capacity = Capacity(*map(count, sizes, Capacity._fields))
        if num_q_heads % num_kv_heads:
            raise ThresherError(
                f"{num_q_heads} query heads are not a multiple of {num_kv_heads} KV heads"
            )
        if kv_dtype not in (None, dtype, torch.float8_e4m3fn):
            raise ThresherError(f"kv_dtype must be {dtype} or torch.float8_e4m3fn; got {kv_dtype}")
        device = torch.empty(0, device=device).device  # with its index
        first_head = count(first_head, "first_head", 0)
        heads = range(first_head, first_head + capacity.num_q_heads)
        drafts = count(draft_tokens, "draft_tokens", 0)
        skipping: ByLayer
        if calibration is None:
            chosen = (SCREENED if rule is None else find_rule(rule)).with_settings(
                None, decode_screen
            )
            routing = Routing.for_decode(chosen, capacity.group, drafts)
            skipping = given_thresholds(threshold, decode_threshold, heads, device)
        elif threshold is None and decode_threshold is None and rule is None:
            path = Path(calibration)
            policy = checkpoint.load(path / "config.json" if path.is_dir() else path)
            policy = policy.with_screen(decode_screen) if decode_screen else policy
            if policy.record:
                checks.heads_of(policy.record.shape, capacity, heads)
            chosen = policy.rule
            routing = Routing.for_decode(chosen, capacity.group, drafts).where_calibrated(policy)
            skipping = Calibrated(policy, heads, capacity.max_kv_len, device).load()
        else:
            raise ThresherError("give either a calibration or a threshold and its rule, not both")
        spec = Spec(capacity, chosen, device, dtype, kv_dtype or dtype)
        self._start(spec, routing, skipping, backend, count(page_size, "page_size"))

    def _start(
        self,
        spec: Spec,
        routing: Routing,
        skipping: ByLayer,
        backend: str | None,
        page_size: int | None = None,
    ) -> None:
        self.backend = backends.choose(spec, backend)
        self.spec, self.routing, self._skipping = spec, routing, skipping
        self._page_size, self._kernels = page_size, self.backend.kind(spec, routing)
        self.workspace_bytes = self._kernels.workspace_bytes
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._step: Step | None = None
        self._signature: tuple[object, ...] = ()
        self._replays = Replays()

    def plan(
        self,
        page_table: Tensor,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        *,
        max_q_len: int | None = None,
        dense: Tensor | None = None,
        continues: Tensor | None = None,
    ) -> None:
        """Turns a batch into work for all layers.

        Args:
            page_table: `[requests, max_pages]` int32. Each `run` reads it.
            cu_seqlens_q: `[requests + 1]` int32, where each request starts in `q`.
            kv_lens: `[requests]` int32, new tokens included. 0 marks a padding request.
            max_q_len: a bound on any request's new tokens. A decode step's saves each layer the
                launches for prefill; a request with more then counts as no request.
            dense: `[requests]` bool, true for those that are to skip nothing.
            continues: `[requests]` bool, true for those whose prompt has 128 or more tokens after
                this chunk. The `sampled` rule then need not attend to the chunk's end in full.

        On a GPU, where lengths go unchecked, a request past a `max_` limit counts as no request.
        """
        given = RaggedBatch(page_table, cu_seqlens_q, kv_lens)
        checks.batch(self.spec, given, max_q_len, dense=dense, continues=continues)
        table = page_table if page_table.stride(1) == 1 else page_table.contiguous()
        batch = RaggedBatch(table, cu_seqlens_q.contiguous(), kv_lens.contiguous())
        phases = self.routing.phases(max_q_len or LONGEST) if page_table.numel() else ()
        flags = (None if own is None else own.contiguous() for own in (dense, continues))
        self.plan_step(Step(batch, phases, self.spec.capacity.max_kv_len, *flags))

    def run(
        self,
        layer: int,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        *,
        out: Tensor | None = None,
        stats: TileStats | None = None,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        key_copy: Tensor | None = None,
    ) -> Tensor:
        """One layer's attention for the planned batch. It has no gradient.

        Args:
            layer: its index in the model.
            q: `[tokens, num_q_heads, head_dim]`, the new tokens of all requests in a row.
            k_pages, v_pages: `[pages, page_size, num_kv_heads, head_dim]`, with any strides but the
                last. They already hold the new tokens.
            out: where to write. Its rows that belong to no request are left as they are.
            stats: receives the counts of tiles seen and skipped.
            softmax_scale: `head_dim ** -0.5` by default.
            softcap: if not 0, logits are `softcap * tanh(logit / softcap)`.
            sinks: `[num_q_heads]` float32, logits that only add to the softmax's denominator.
            k_scale, v_scale: `[num_kv_heads]` float32, the factors of an FP8 cache's values.
            key_copy: from `new_key_copy`. Without it, decode's screen reads the keys themselves,
                which is no less accurate, and slower.

        Returns:
            `[tokens, num_q_heads, head_dim]`. Without `out`, rows of no request are zero.
        """
        kv = PagedKV(k_pages, v_pages, k_scale, v_scale, key_copy)
        scale = self.spec.capacity.head_dim**-0.5 if softmax_scale is None else softmax_scale
        softmax = Softmax(float(scale), float(softcap), sinks)
        checks.layer(self.spec, q, kv, out, softmax)
        self._check_pages(k_pages, self.spec.kv_dtype)
        self._planned.batch.check_against(q, kv)
        if not is_aligned(q, kv, out):
            backends.choose(self.spec._replace(aligned=False), self.backend.name)
        with self._on_device(), torch.no_grad():
            out = self._new_out(q) if out is None else out
            if q.numel() and k_pages.numel():
                self.attend(layer, q, kv, out, softmax, stats)
        return out

    def new_key_copy(self, k_pages: Tensor, k_scale: Tensor | None = None) -> Tensor:
        """The key copy of a layer's keys as they are now. `write` keeps it up to date."""
        kv = PagedKV(k_pages, k_pages, k_scale, k_scale)
        self._check_pages(k_pages, self.spec.kv_dtype)
        checks.scales(self.spec, kv)
        bits = self.spec.rule.decode_screen.bits or DecodeScreen.INT4.bits
        copy = with_key_copy(kv, bits).key_copy
        assert copy is not None
        return copy

    def write(
        self,
        slots: Tensor,
        k: Tensor,
        v: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        key_copy: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        """Stores new keys and values, `[tokens, num_kv_heads, head_dim]`, in a layer's pages and
        key copy. `slots`, `[tokens]` int64, are page * page_size + row; -1 is not written. An
        FP8 cache gets them divided by its scales."""
        kv = PagedKV(k_pages, v_pages, k_scale, v_scale, key_copy)
        self._check_pages(k_pages, self.spec.kv_dtype)
        checks.new_tokens(self.spec, kv, slots, k, v)
        with self._on_device(), torch.no_grad():
            backends.writer(k.device)(kv, slots.contiguous(), k, v)

    def _on_device(self) -> AbstractContextManager[object]:
        device = self.spec.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    @property
    def _planned(self) -> Step:
        if self._step is None:
            raise ThresherError("call plan before run")
        return self._step

    def _check_pages(self, k_pages: Tensor, dtype: torch.dtype) -> None:
        checks.pages(self.spec, self._page_size or k_pages.shape[1], k_pages, dtype)

    def _new_out(self, q: Tensor) -> Tensor:
        """Zero in the rows of no request."""
        step = self._planned
        if not q.is_cuda or q.nbytes < ZEROED_BYTES or Phase.PREFILL not in step.phases:
            return q.new_zeros(q.shape)
        from thresher.attention.backends.triton.padding import clear_padding

        clear_padding(out := q.new_empty(q.shape), step.batch, self.spec.capacity.max_kv_len)
        return out

    # What follows is for Thresher's own engines and tools, whose arguments are known to be right.

    @classmethod
    def from_spec(
        cls, spec: Spec, routing: Routing, skipping: ByLayer, backend: str | None = None
    ) -> Self:
        self = cls.__new__(cls)
        self._start(spec, routing, skipping, backend)
        return self

    @classmethod
    def for_batch(
        cls,
        q: Tensor,
        kv: PagedKV,
        batch: RaggedBatch,
        rule: Rule,
        skipping: ByLayer = lambda _: Skipping(),
        routing: Routing = Routing(),  # noqa: B008
        backend: str | None = None,
        continues: Tensor | None = None,
    ) -> Self:
        """Just large enough for these tensors, and already planned."""
        self = cls.from_spec(spec_for(q, kv, batch, rule), routing, skipping, backend)
        self.plan_step(
            Step(batch, routing.phases(), self.spec.capacity.max_kv_len, None, continues)
        )
        return self

    def sibling(self) -> Self:
        """With plans of its own, for other layers of the same model. All else is shared."""
        other = shallow_copy(self)
        other._kernels = self.backend.kind(self.spec, self.routing, self._kernels)
        other._forget_steps()
        return other

    def plan_step(self, step: Step) -> Tensor:
        """Returns `kv_lens` with 0 for the requests that we take."""
        places = location(step.batch.page_table), step.batch.num_requests
        self._step, self._signature = step, (places, step.phases, self._kernels.signature(step))
        with self._on_device():
            return self._kernels.plan(step) if step.phases else step.batch.kv_lens

    def plan_again(self) -> None:
        """For an engine whose tensors now hold the next decode step. It costs only the launch."""
        with self._on_device():
            self._kernels.plan_again(self._planned)

    def _call(
        self,
        layer: int,
        q: Tensor,
        kv: PagedKV,
        out: Tensor,
        softmax: Softmax,
        counters: dict[Phase, Tensor],
    ) -> Call:
        if kv.key_copy is not None and kv.copy_bits != self.spec.rule.decode_screen.bits:
            kv = replace(kv, key_copy=None)
        return Call(q, kv, out, self._planned, softmax, self._skipping(layer), counters)

    def attend(
        self,
        layer: int,
        q: Tensor,
        kv: PagedKV,
        out: Tensor,
        softmax: Softmax,
        stats: TileStats | None = None,
    ) -> None:
        """`run` without its checks, on the current device."""
        counters = {p: stats.counters(p, q.device) for p in self._planned.phases} if stats else {}
        places = location(q), location(out), kv.location, location(softmax.sinks)
        counted = tuple(counter.data_ptr() for counter in counters.values())
        key = self._signature, places, counted, softmax.scale, softmax.softcap
        if not self._replays.repeat(layer, key):
            launches = self._kernels.attend(self._call(layer, q, kv, out, softmax, counters))
            if launches is not None:
                self._replays.remember(layer, key, launches)

    def screen(self, layer: int, q: Tensor, kv: PagedKV, softmax: Softmax) -> dict[Phase, Tensor]:
        """The scores that `attend` would list by. See `Backend.screen`."""
        with self._on_device():
            return self._kernels.screen(self._call(layer, q, kv, torch.empty_like(q), softmax, {}))
