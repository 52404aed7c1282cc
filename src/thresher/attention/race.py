"""Times our kernels beside a dense one, on random keys of which a calibration's share is light."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thresher.attention import backends
from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.call import Spec, Step
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import given_thresholds
from thresher.gpu.stopwatch import Stopwatch
from thresher.integers import cdiv
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PAGE_MULTIPLE, PagedKV
from thresher.policy.lead import Timing
from thresher.policy.routing import Routing
from thresher.policy.rule import LOCAL_KEYS, Phase

LIGHT_NATS, THRESHOLD = 22.0, 1e-6
"""A light key scores so far under the others, and the threshold lies between the two."""

CACHE_BYTES, FLUSH_BYTES = 512 << 20, 128 << 20
"""The most that a race's keys and values take, and what is read to push them out of L2."""

RUNS = 4
"""The quickest counts, which other work on the GPU is least likely to have delayed."""

Rival = Callable[[Tensor, PagedKV, RaggedBatch], Callable[[], object]]
"""Prepares a dense kernel for queries, a cache and a batch."""


def most_keys(spec: Spec) -> int:
    return CACHE_BYTES // (4 * spec.capacity.num_kv_heads * spec.capacity.head_dim)


@dataclass
class Race:
    """Its `times` are `policy.lead.Times`."""

    spec: Spec
    routing: Routing
    sparsity: Callable[[Phase, int], float]  # at a length
    rival: Rival
    backend: str | None = None
    layers: int = 1  # that share a step's plan

    def __post_init__(self) -> None:
        heads = range(self.spec.capacity.num_q_heads)
        skipping = given_thresholds(THRESHOLD, None, heads, self.spec.device)
        self.ours = SparseAttention.from_spec(self.spec, self.routing, skipping, self.backend)
        self._generator = torch.Generator(self.spec.device).manual_seed(0)
        self._flushed = torch.empty(FLUSH_BYTES // 4, device=self.spec.device)
        self._numbers = itertools.count(1)

    def problem(self, phase: Phase, size: int, length: int) -> tuple[Tensor, PagedKV, RaggedBatch]:
        spec, (heads, kv_heads, head_dim, *_) = self.spec, self.spec.capacity
        decodes, pages = phase is Phase.DECODE, cdiv(length, PAGE_MULTIPLE)
        requests, rows = (size, self.routing.max_decode_rows) if decodes else (1, min(size, length))

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=spec.dtype, device=spec.device)

        q = empty(requests * rows, heads, head_dim).normal_(generator=self._generator)
        cache = empty(requests, pages * PAGE_MULTIPLE, kv_heads, 2 * head_dim)
        cache.normal_(generator=self._generator)
        run, q[..., 0] = spec.rule.entry_keys(phase), (LIGHT_NATS * head_dim**0.5) ** 0.5
        light = empty(requests, cdiv(cache.shape[1], run), kv_heads)
        light.bernoulli_(self.sparsity(phase, length), generator=self._generator)
        cache[..., 0] = -q[0, 0, 0] * light.repeat_interleave(run, 1)[:, : cache.shape[1]]
        cache[:, :LOCAL_KEYS, :, 0] = 0
        cache = cache.view(-1, PAGE_MULTIPLE, *cache.shape[2:]).to(spec.kv_dtype)
        scale = empty(kv_heads).float().fill_(1) if spec.kv_dtype != spec.dtype else None
        k, v = cache.chunk(2, -1)
        kv = with_key_copy(PagedKV(k, v, scale, scale), spec.rule.decode_screen.bits * decodes)
        numbers = torch.arange(len(cache) + 1, dtype=torch.int32, device=spec.device)
        table, starts = numbers[:-1].view(requests, pages), numbers[: requests + 1] * rows
        return q, kv, RaggedBatch(table, starts, numbers.new_full((requests,), length))

    def _timing(self, run: Callable[[], object]) -> Timing:
        timings = []
        for _ in range(RUNS):
            stopwatch = Stopwatch()
            with stopwatch.running(self.spec.device, first=self._flushed.sum):
                began = time.perf_counter()
                run()
                host_ms = 1e3 * (time.perf_counter() - began)
            timings.append((stopwatch.ms(), host_ms))
        return Timing(*map(min, zip(*timings, strict=True)))

    def times(self, phase: Phase, size: int, length: int) -> tuple[Timing, Timing]:
        """An engine's full chunks repeat their launches. Others often have none to repeat, so they
        are also timed as for a new layer, with a share of what the step's first layer costs."""
        q, kv, batch = self.problem(phase, size, length)
        out, softmax = torch.empty_like(q), Softmax(q.shape[2] ** -0.5)
        step = Step(batch, (phase,), length)
        narrow, widen = q.to(kv.k.dtype), backends.widener(q.device)
        scale = kv.k_scale if phase is Phase.PREFILL else None  # decode widens inside a graph

        def attend(layer: int = 0) -> None:
            query = q if scale is None else widen(narrow, scale, q.dtype)
            self.ours.attend(layer, query, kv, out, softmax)

        def anew() -> None:
            attend(next(self._numbers))

        def begin() -> None:
            self.ours.plan_step(step)
            anew()

        self.ours.plan_step(step)
        gpu, again, _ = self._timing(attend)
        host = again
        if phase is Phase.PREFILL and size < self.spec.capacity.max_tokens:
            host = self._timing(anew).host
            host += max(self._timing(begin).host - host, 0) / self.layers
        return Timing(gpu, host, again), self._timing(self.rival(q, kv, batch))
