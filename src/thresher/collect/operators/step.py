"""One step of attention layers, with vLLM's own caches and metadata."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer

from thresher.collect.operators.engine import engine
from thresher.collect.operators.values import fill_cache
from thresher.collect.operators.workload import DEVICE
from thresher.collect.tables import Row
from thresher.integers import cdiv, round_up

LARGEST_PAGE = 256


class Caches(NamedTuple):
    plan: Any  # vLLM's KVCacheConfig
    groups: Any  # the layers of each cache group, with their metadata builders
    page_sizes: list[int]  # that the kernels of each group see


Allocate = Callable[[VllmConfig, int], Caches]
"""Gives every layer a cache of this many tokens."""


def engine_for(
    key: Row, document: dict[str, Any], quantization: dict[str, Any] | None = None
) -> AbstractContextManager[VllmConfig]:
    return engine(
        document,
        tokens=key["batch_size"] * key["isl"],
        requests=key["batch_size"],
        length=key["isl"] + key["step"],
        quantization=quantization,
        kv_cache_dtype=key["kv_cache_dtype"],
    )


@contextmanager
def step(config: VllmConfig, key: Row, allocate: Allocate) -> Iterator[torch.Tensor]:
    """Inside, the layers can be called on the case's new tokens, whose positions it yields."""
    requests, new, length = key["batch_size"], key["isl"], key["isl"] + key["step"]
    longest = config.model_config.max_model_len
    # vLLM insists on room for one request of the longest length, and keeps a null page.
    room = max(requests * round_up(length, LARGEST_PAGE), longest + LARGEST_PAGE) + LARGEST_PAGE
    plan, groups, (page_size,) = allocate(config, room)
    for layer in config.compilation_config.static_forward_context.values():
        fill_cache(layer.kv_cache)

    # Pages go round, as they do among requests that grow.
    used = cdiv(length, page_size)
    page_table = torch.zeros(requests, longest // page_size, dtype=torch.int32, device=DEVICE)
    page_table[:, :used] = 1 + torch.arange(requests * used, device=DEVICE).view(used, requests).T
    positions = torch.arange(key["step"], length, device=DEVICE)
    pages = page_table[:, positions // page_size].long()
    slots = (pages * page_size + positions % page_size).reshape(1, -1)
    positions = positions.repeat(requests)
    starts = torch.arange(requests + 1, dtype=torch.int32) * new
    lengths = torch.full((requests,), length, dtype=torch.int32)
    metadata = build_attn_metadata(
        attn_groups=groups,
        num_reqs=requests,
        num_tokens=requests * new,
        query_start_loc_gpu=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        max_query_len=new,
        seq_lens=lengths.to(DEVICE),
        max_seq_len=length,
        block_tables=[page_table],
        slot_mappings=slots,
        kv_cache_config=plan,
        seq_lens_cpu_upper_bound=lengths,
        positions=positions,
        is_prefilling=torch.full((requests,), not key["step"]),
    )
    by_layer = build_slot_mappings_by_layer(slots, plan)
    with set_forward_context(metadata, config, num_tokens=requests * new, slot_mapping=by_layer):
        yield positions
