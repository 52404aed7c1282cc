"""One of vLLM's attention layers, as our kernels see it."""

import re
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from thresher.attention import backends
from thresher.attention.replay import Replays
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Skipping
from thresher.integrations.vllm.serving.beneath import Rest
from thresher.paging import key_copy
from thresher.paging.cache import PagedKV, location

FP8_NAMES = ("fp8", "fp8_e4m3")
CACHE_NAMES = ("auto", "float16", "bfloat16", *FP8_NAMES)


def layer_index(name: str) -> int | None:
    numbers = re.findall(r"(?<![^.])\d+(?![^.])", name)
    return int(numbers[0]) if len(numbers) == 1 else None


def _forget(views: dict[object, PagedKV], key: object, stores: Replays) -> None:
    views.pop(key, None)
    stores.clear()


@dataclass
class Layer:
    """What vLLM's constructor said of a layer, and what its `Worker` decided for it."""

    shape: tuple[int, int, int]  # query heads, KV heads and head size, on this rank
    scale: float
    softcap: float
    sinks: Tensor | None
    fp8: bool
    rest_type: type[Rest]  # of its dense backend
    obstacle: str | None  # why it runs on vLLM's own kernel, whatever the calibration
    copy_bits: int = 0  # of its key copy, if it keeps one
    index: int = -1  # in the model
    skipping: Skipping = field(default_factory=Skipping)
    stats: TileStats = field(default_factory=TileStats)
    _views: dict[object, PagedKV] = field(default_factory=dict)
    _stores: Replays = field(default_factory=Replays)

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind share a `SparseAttention`. Most models have one kind."""
        return self.shape, self.fp8

    @property
    def softmax(self) -> Softmax:
        # Read at each call, since sinks are weights and load after the constructor.
        return Softmax(self.scale, self.softcap, None if self.sinks is None else self.sinks.float())

    def _by_head(self, scale: Tensor) -> Tensor:
        """A view, since vLLM may change a scale in place."""
        return scale.detach().view(-1).expand(self.shape[1])

    def pages(self, module: Any, cache: Tensor) -> PagedKV:
        """From vLLM's `[pages, kv_heads, page_size, K then V]`, whatever its strides."""
        if (key := location(cache)) not in self._views:
            # An alias, so that the views die with vLLM's tensor: it may try a small cache first.
            alias = cache.detach()
            k, v = (
                (alias.view(torch.float8_e4m3fn) if self.fp8 else alias)
                .transpose(1, 2)
                .chunk(2, -1)
            )
            copy = key_copy.in_padding(alias, self.copy_bits) if self.copy_bits else None
            scales = map(self._by_head, (module._k_scale, module._v_scale)) if self.fp8 else ()
            self._views[key] = replace(PagedKV(k, v, *scales), key_copy=copy)
            weakref.finalize(cache, _forget, self._views, key, self._stores)
        return self._views[key]

    def store(
        self, module: Any, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        """Also in steps that pass through. Between two graphs, a small model's step waits for the
        host in every layer, and finds its tensors where they were the last time. Its shape and
        types never change, so less than each tensor's `location` tells that."""
        addresses = cache.data_ptr(), slots.data_ptr(), keys.data_ptr(), values.data_ptr()
        places = addresses, slots.numel(), keys.numel(), keys.stride(), values.stride()
        if self._stores.repeat(self.index, places):
            return
        if launch := backends.writer(keys.device)(self.pages(module, cache), slots, keys, values):
            self._stores.remember(self.index, places, [launch])

    def copy_keys(self, bits: int) -> None:
        self.copy_bits = bits
        self._views.clear()
        self._stores.clear()

    def inputs(
        self, module: Any, query: Tensor, cache: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, PagedKV]:
        if query.dtype != dtype:  # vLLM quantised it, and the kernels widen the cache to meet it
            query = backends.widener(query.device)(query, self._by_head(module._q_scale), dtype)
        return query, self.pages(module, cache)
