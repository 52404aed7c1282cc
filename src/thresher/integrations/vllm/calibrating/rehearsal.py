"""Notes decode steps as the eager engine runs them, and times them again as a server runs them.

Requests that shared pages would find each other's keys in the GPU's L2. So the one request that
was noted is copied to other pages of the cache, which must be idle and loses its content.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed.parallel_state import graph_capture
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from thresher.gpu.graphs import replay_ms
from thresher.integers import cdiv
from thresher.integrations.vllm.selection import builder_over
from thresher.integrations.vllm.serving.backend import Builder, batch_of
from thresher.models.graphs import LARGEST_OWN

KEPT_STEPS = 8
"""The requests of a timed batch take the queries of so many last steps in turn."""


class Decoded(NamedTuple):
    """A request of the step that is being run."""

    length: int  # that it is about to reach
    token: int  # its row of the queries
    builder: Any


@dataclass
class _Group:
    """What the layers of one builder saw of one request."""

    pages: Tensor = field(init=False)
    kv_lens: list[int] = field(default_factory=list)  # by step
    queries: dict[Any, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by layer

    @property
    def cache(self) -> Tensor:
        return next(iter(self.queries)).kv_cache

    @property
    def used(self) -> Tensor:
        return self.pages[: cdiv(self.kv_lens[-1], self.cache.shape[2])].long()

    def copy_to(self, free: Tensor) -> Tensor:
        """The page table of a request for each row of `free`, `[requests, distinct pages]`."""
        source, places = self.used.unique(return_inverse=True)
        for layer in self.queries:
            for part in layer.kv_cache, layer.impl.own.pages(layer, layer.kv_cache).key_copy:
                if part is not None:
                    part[free] = part[source]
        table = self.pages.repeat(len(free), 1)
        table[:, : len(places)] = free[:, places]
        return table


def _with_graphs(vllm_config: Any) -> Any:
    """Builders choose their kernels' schedules by it."""
    config = copy.copy(vllm_config)
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.max_cudagraph_capture_size = LARGEST_OWN
    return config


class Rehearsal:
    """Lasts as long as the worker's policy."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self._config, self._device = _with_graphs(vllm_config), device
        self._builders: dict[Any, list[Any]] = {}  # ours and the dense one, for each eager one
        self._timed_layers: set[Any] = set()
        self.muted: set[Any] = set()  # the layers that are to attend to nothing
        self.listen()

    def listen(self, lengths: Sequence[int] = (), steps: int = 0, requests: int = 0) -> None:
        """For the last `steps` before each of `lengths`, or for a step of so many `requests`."""
        self._lengths = {length - back: length for length in lengths for back in range(steps)}
        self._groups: dict[int, dict[Any, _Group]] = defaultdict(lambda: defaultdict(_Group))
        self._requests, self._wants_step = requests, False
        self._step: tuple[Any, ...] | None = None

    def note_batch(self, builder: Any, common: Any) -> list[Decoded]:
        self._wants_step = common.max_query_len == 1 and common.num_reqs == self._requests
        batch, found = batch_of(common), []
        for request in batch.requests() if self._lengths else ():
            if request.q_len == 1 and (length := self._lengths.get(request.kv_len)):
                group = self._groups[length][builder]
                group.pages = batch.page_table[request.number].clone()
                group.kv_lens.append(request.kv_len)
                found.append(Decoded(length, request.token, builder))
        return found

    def note_layer(self, layer: Any, query: Tensor, decoded: Sequence[Decoded]) -> None:
        for length, token, builder in decoded:
            self._groups[length][builder].queries[layer].append(query[token].clone())
            self._timed_layers.add(layer)

    def note_model(self, model: Any, args: Any, kwargs: Any) -> None:
        if self._wants_step:
            self._step = model, args, kwargs, copy.copy(get_forward_context())

    def _builders_for(self, eager: Any) -> list[Any]:
        if eager not in self._builders:
            given = eager.kv_cache_spec, eager.layer_names, self._config, self._device
            kinds = builder_over(Builder, eager.dense_type), eager.dense_type
            with set_current_vllm_config(self._config):
                self._builders[eager] = [kind(*given) for kind in kinds]
        return self._builders[eager]

    def _batch(self, table: Tensor, kv_lens: list[int]) -> Any:
        count = len(table)
        starts = torch.arange(count + 1, dtype=torch.int32)
        lengths = torch.tensor(kv_lens, dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=starts.to(self._device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(self._device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=count,
            num_actual_tokens=count,
            max_query_len=1,
            max_seq_len=self._config.model_config.max_model_len,  # as when a graph is captured
            block_table_tensor=table,
            slot_mapping=table.new_full((count,), -1, dtype=torch.int64),
        )

    def _time(self, builder: Any, group: _Group, table: Tensor) -> float:
        steps = [-1 - row % min(len(group.kv_lens), KEPT_STEPS) for row in range(len(table))]
        metadata = builder.build(0, self._batch(table, [group.kv_lens[step] for step in steps]))
        calls = []
        for layer, queries in group.queries.items():
            q, dtype = torch.stack([queries[s] for s in steps]), self._config.model_config.dtype
            new = q.new_zeros((len(q), *layer.impl.own.shape[1:]), dtype=dtype)  # already cached
            given = layer, q, new, new, layer.kv_cache, metadata, torch.empty_like(q, dtype=dtype)
            calls.append(partial(layer.impl.forward, *given))
        return replay_ms(lambda: [call() for call in calls], self._device)

    def attention_ms(self, requests: Sequence[int]) -> list[tuple[Any, ...]]:
        """The length, the number of requests, and our and the dense kernel's time."""
        noted, rows = self._groups, []
        self.listen()
        everything = [group for groups in noted.values() for group in groups.values()]
        free = torch.arange(1, min(len(group.cache) for group in everything), device=self._device)
        free = free[~torch.isin(free, torch.cat([group.used for group in everything]))]
        for length, groups in noted.items():
            sizes = [len(group.used.unique()) for group in groups.values()]
            most = min(1 + len(free) // sum(sizes), self._config.scheduler_config.max_num_seqs)
            counts = [count for count in requests if count <= most]
            copies = free[: (max(counts) - 1) * sum(sizes)].view(max(counts) - 1, sum(sizes))
            times = torch.zeros(len(counts), 2)
            for (eager, group), own in zip(groups.items(), copies.split(sizes, 1), strict=True):
                table = torch.cat([group.pages[None], group.copy_to(own)])
                builders = self._builders_for(eager)
                times += torch.tensor(
                    [[self._time(each, group, table[:n]) for each in builders] for n in counts]
                )
            rows += [(length, n, *pair) for n, pair in zip(counts, times.tolist(), strict=True)]
        return rows

    def rest_ms(self) -> float | None:
        """Of the step that was noted, with its logits and without the attention that was timed."""
        step = self._step
        self.listen()
        if step is None:
            return None
        model, args, kwargs, context = step

        def run() -> None:
            with override_forward_context(copy.copy(context)):  # it counts the layers of experts
                hidden = model.forward(*args, **kwargs)
            if isinstance(hidden, Tensor):  # only in a pipeline's last stage
                model.compute_logits(hidden)

        alone = self._config.parallel_config.world_size == 1
        self.muted = self._timed_layers
        try:
            capturing = nullcontext if alone else partial(graph_capture, self._device)
            return replay_ms(run, self._device, capturing)
        finally:
            self.muted = set()
