"""One of vLLM's attention layers, as our kernels see it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from thresher.attention.options import Scoring, Skipping
from thresher.attention.stats import TileStats
from thresher.calibration.replay import Layer
from thresher.gpu.launches import Launch
from thresher.paging import key_copy as sketch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import Phase

if TYPE_CHECKING:
    from thresher.attention.key_copy.launch import Writer

FP8_NAMES = ("fp8", "fp8_e4m3")


@dataclass
class Served:
    """What vLLM's constructor said of a layer, and what the worker's `Runtime` decided for it."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    softcap: float
    sinks: Tensor | None
    fp8: bool
    obstacle: str | None  # why it runs on vLLM's own kernel, whatever the calibration
    sketched: bool = False
    layer: Layer | None = None
    skipping: Skipping = field(default_factory=Skipping)
    stats: TileStats = field(default_factory=TileStats)
    repeats: dict[tuple[object, ...], list[Launch]] = field(default_factory=dict)  # see `Step`
    _writers: dict[tuple[object, ...], "Writer"] = field(default_factory=dict)

    def skips_in(self, phases: tuple[Phase, ...]) -> bool:
        return any(self.skipping.of(phase) is not None for phase in phases)

    @property
    def scoring(self) -> Scoring:
        # Read at each call, since sinks are weights and load after the constructor.
        return Scoring(self.scale, self.softcap, None if self.sinks is None else self.sinks.float())

    def _pages(self, cache: Tensor) -> PagedKV:
        """From vLLM's `[pages, kv_heads, page_size, K then V]`, whatever its strides."""
        k, v = cache.transpose(1, 2).chunk(2, -1)
        return PagedKV(k, v, sketch=sketch.in_padding(cache) if self.sketched else None)

    def writer(self, cache: Tensor) -> "Writer":
        """vLLM may try a small cache before it makes the real one."""
        key = cache.data_ptr(), cache.shape, cache.stride()
        if key not in self._writers:
            from thresher.attention.key_copy.launch import Writer

            self._writers = {key: Writer(self._pages(cache))}
        return self._writers[key]

    def inputs(
        self, module: Any, query: Tensor, cache: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, PagedKV]:
        if not self.fp8:
            return query, self._pages(cache)
        kv = self._pages(cache.view(torch.float8_e4m3fn))
        q_scale, k_scale, v_scale = (
            scale.reshape(-1).expand(self.num_kv_heads).contiguous()
            for scale in (module._q_scale, module._k_scale, module._v_scale)
        )
        if query.dtype != dtype:  # vLLM quantised it for its own kernel
            grouped = query.float().unflatten(1, (self.num_kv_heads, -1))
            query = (grouped * q_scale[:, None, None]).flatten(1, 2).to(dtype)
        return query, PagedKV(kv.k, kv.v, k_scale, v_scale)
