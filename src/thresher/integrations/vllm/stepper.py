"""Prepares each step's work once for a group of layers, and runs one layer's part of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.logger import init_logger

from thresher.attention.backends.cpu import reference
from thresher.attention.functional import sketched
from thresher.attention.options import Routing
from thresher.gpu.launches import Launch, current_stream
from thresher.integrations.vllm.layer import Served
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import BLOCK_ROWS, Phase

if TYPE_CHECKING:
    from thresher.attention.backends.triton.plan import Plan

logger = init_logger("vllm.thresher")

MAX_REPEATS = 32
"""Lists of launches that a layer remembers."""


@dataclass(frozen=True)
class Step:
    """`rest` is the dense backend's metadata with our requests emptied; None if all are ours."""

    batch: RaggedBatch
    num_tokens: int
    max_kv_len: int
    phases: tuple[Phase, ...]
    routing: Routing
    plan: "Plan | None" = None  # on a GPU
    rest: Any = None

    def attend(self, served: Served, q: Tensor, kv: PagedKV, out: Tensor) -> list[Launch] | None:
        skipping, scoring, stats = served.skipping, served.scoring, served.stats
        if self.plan is None:
            reference.attend(
                q,
                kv,
                self.batch,
                out,
                skipping=skipping,
                scoring=scoring,
                routing=self.routing,
                stats=stats,
            )
            return None
        from thresher.attention import device
        from thresher.attention.backends.triton.call import Call

        call = Call(q[: self.num_tokens], kv, self.batch, self.plan, scoring, self.max_kv_len)
        return device.attend(call, out, skipping, stats, self.phases)

    @cached_property
    def _signature(self) -> tuple[object, ...]:
        """All that a launch takes from the step. Lengths reach the kernels through the plan."""
        table, kv_lens = self.batch.page_table, self.batch.kv_lens
        places = table.data_ptr(), table.shape, table.stride(), kv_lens.data_ptr(), len(kv_lens)
        return self.plan, self.phases, self.num_tokens, places

    def attend_or_repeat(
        self, served: Served, module: Any, query: Tensor, cache: Tensor, out: Tensor
    ) -> None:
        """A small model's prefill waits for the host. Full chunks mostly find their tensors where
        an earlier one did, and then repeat its launches."""
        key = self._signature, *((t.data_ptr(), t.stride()) for t in (query, cache, out))
        if launches := served.repeats.get(key):
            stream = current_stream(out.get_device())
            for launch in launches:
                launch(stream)
            return
        launches = self.attend(served, *served.inputs(module, query, cache, out.dtype), out)
        # Sinks are converted at each call, and a captured graph repeats itself.
        if launches and served.sinks is None and not torch.cuda.is_current_stream_capturing():
            if len(served.repeats) == MAX_REPEATS:
                served.repeats.clear()
            served.repeats[key] = launches

    def fill(self) -> Tensor:
        """Plans the batch. Returns its `kv_lens` with 0 for the requests that we take."""
        if self.plan is not None:
            self.plan.fill(self.batch, self.max_kv_len)
            return self.plan.dense_kv_lens[: self.batch.num_requests]
        kv_lens = self.batch.kv_lens.clone()
        kv_lens[[r.number for r in self.batch.requests() if self.routing.phase(r)]] = 0
        return kv_lens


def new_plan(vllm_config: Any, served: Served, routing: Routing, device: torch.device) -> "Plan":
    """A plan for the scheduler's largest batch. A graph pads none beyond that."""
    from thresher.attention import device as kernels
    from thresher.attention.backends.triton.plan import Capacity

    scheduler = vllm_config.scheduler_config
    capacity = Capacity(
        scheduler.max_num_seqs + 1,
        scheduler.max_num_batched_tokens,
        vllm_config.model_config.max_model_len + BLOCK_ROWS,  # drafts may pass the limit
        served.num_q_heads,
        served.num_kv_heads,
        served.head_dim,
    )
    return kernels.new_plan(capacity, routing, device)


def prewarm(
    plan: "Plan",
    layers: list[Served],
    phases: tuple[Phase, ...],
    page_size: int,
    dtype: torch.dtype,
) -> None:
    """Compiles each variant on a batch of one empty request. No new length compiles another."""
    first, routing = layers[0], plan.routing
    tokens = min(plan.capacity.max_tokens, max(routing.min_prefill_rows, BLOCK_ROWS))
    q = torch.zeros(tokens, first.num_q_heads, first.head_dim, dtype=dtype, device=plan.device)
    cache_dtype = torch.float8_e4m3fn if first.fp8 else dtype
    cache = q.new_zeros((2, page_size, first.num_kv_heads, first.head_dim), dtype=cache_dtype)
    scale = q.new_ones(first.num_kv_heads, dtype=torch.float32) if first.fp8 else None
    zeros = q.new_zeros(2, dtype=torch.int32)
    step = Step(RaggedBatch(zeros[None], zeros, zeros[:1]), tokens, 1, phases, routing, plan)
    step.fill()
    variants = {
        (phase, "skipping" if served.skipping.of(phase) else "dense"): served
        for phase in phases
        for served in layers
    }
    for (phase, kind), served in variants.items():
        try:
            kv = PagedKV(cache, cache, scale, scale)
            kv = sketched(kv) if served.sketched else kv
            replace(step, phases=(phase,)).attend(served, q, kv, q.clone())
        except Exception as error:
            logger.warning(
                "Thresher could not prewarm its %s %s kernels; they compile on demand: %s",
                kind,
                phase,
                error,
            )
