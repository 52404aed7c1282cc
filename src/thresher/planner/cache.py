"""How vLLM cuts a budget into pages, and how many of them a request needs.

Layers that need their pages for equally long form groups. All groups draw on one pool, whose
pages are as large as the largest group needs.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from thresher.errors import ThresherError
from thresher.integers import cdiv, round_up
from thresher.models.layers import granite_mamba
from thresher.models.sublayers import Attention, Latent, Recurrent, Sublayer
from thresher.planner.scenario import Scenario
from thresher.planner.settings import FP8_DTYPES, PER_TOKEN_DTYPES, SPARSE_MLA_DTYPES
from thresher.policy.rule import key_copy_bytes

_MAMBA_CHUNKS = {"granitemoehybrid": ("mamba_chunk_size", 256), "nemotron_h": ("chunk_size", 128)}


class Lifetime(NamedTuple):
    """For how many tokens a layer keeps a page. With nothing set, for all."""

    window: int = 0
    chunk: int = 0
    recurrent: bool = False


def packs_latents(scenario: Scenario, sublayer: Latent) -> bool:
    """Whether the cache has FlashMLA's format: FP8 latents with scales, then 16-bit positions."""
    chosen = scenario.kv_dtype in FP8_DTYPES and not scenario.blackwell
    return sublayer.sparse and (chosen or scenario.kv_dtype == "fp8_ds_mla")


def _element_bytes(scenario: Scenario) -> int:
    kv_dtype = scenario.kv_dtype
    return scenario.dtype_bytes if kv_dtype == "auto" else 1 if kv_dtype in FP8_DTYPES else 2


def _latent_bytes(scenario: Scenario, sublayer: Latent) -> int:
    kv_dtype = scenario.kv_dtype
    if packs_latents(scenario, sublayer):
        return sublayer.kv_rank + 4 * (sublayer.kv_rank // 128) + 2 * sublayer.rope_dim
    if kv_dtype == "nvfp4_ds_mla" and sublayer.sparse and scenario.release.measures:
        return sublayer.kv_rank // 2 + sublayer.kv_rank // 16 + sublayer.rope_dim
    if kv_dtype in (*SPARSE_MLA_DTYPES, *PER_TOKEN_DTYPES, "nvfp4"):
        raise ThresherError(f"vLLM {scenario.release} has no {kv_dtype} cache for this model's MLA")
    return sublayer.latent_width * _element_bytes(scenario)


def _head_bytes(scenario: Scenario, head_dim: int) -> int:
    """Of one key or one value."""
    kv_dtype = scenario.kv_dtype
    if kv_dtype in SPARSE_MLA_DTYPES:
        raise ThresherError(f"a {kv_dtype} cache is for DeepSeek Sparse Attention only; try fp8")
    if kv_dtype in PER_TOKEN_DTYPES:
        return head_dim // (2 if kv_dtype.startswith("int4") else 1) + 4
    if kv_dtype == "nvfp4":
        return head_dim // 2 + head_dim // 16
    return head_dim * _element_bytes(scenario)


def _token_bytes(scenario: Scenario, sublayer: Sublayer) -> int:
    """What a token adds to one rank's cache of a sublayer."""
    if isinstance(sublayer, Attention):
        return 2 * sublayer.num_kv_heads * _head_bytes(scenario, sublayer.head_dim)
    if isinstance(sublayer, Latent):
        keys = (
            sublayer.indexer.head_dim if sublayer.indexer else 0
        )  # FP8, with a scale for each 128
        return _latent_bytes(scenario, sublayer) + keys + 4 * (keys // 128)
    return 0


def _key_copy_bytes(scenario: Scenario, sublayer: Sublayer) -> int:
    """What a token adds to a page's padding, once the size of a page is chosen."""
    if not scenario.copies_keys or not isinstance(sublayer, Attention):
        return 0
    if scenario.kv_dtype in FP8_DTYPES or scenario.settings.kv_offloading_size:
        raise ThresherError(
            "the int4 decode screen takes neither an FP8 cache nor offloading; "
            "pass --decode-screen exact"
        )
    return sublayer.num_kv_heads * key_copy_bytes(sublayer.head_dim)


def _state_bytes(scenario: Scenario, sublayer: Recurrent) -> int:
    conv = sublayer.conv_width * (sublayer.kernel - 1) * scenario.dtype_bytes
    size = 4 if sublayer.float32_state else scenario.dtype_bytes
    return conv + sublayer.width * sublayer.state_dim * size


def _keeps_all_states(scenario: Scenario) -> bool:
    """Whether prefix caching keeps a Mamba state for every page of a request."""
    supported = scenario.model.model_type in _MAMBA_CHUNKS and not scenario.release.measures
    return supported and scenario.prefix_caching


def _page_size(scenario: Scenario, sublayers: list[Sublayer]) -> int:
    """Tokens per page. In a hybrid, as many as make a page that holds a recurrent state."""
    sparse = any(isinstance(sublayer, Latent) and sublayer.sparse for sublayer in sublayers)
    step = 64 if sparse else 32 if scenario.blackwell and scenario.model.has(Latent) else 16
    size = scenario.settings.block_size or max(scenario.release.page_size, step)
    if size % step and not scenario.release.first_engine:
        raise ThresherError(f"--block-size must be a multiple of {step} here; got {size}")
    windows = [sublayer.window for sublayer in sublayers if isinstance(sublayer, Attention)]
    if windows and all(windows) and scenario.release.number == (0, 26):
        return step  # it gives a window the kernel's smallest page
    if not scenario.hybrid:
        return size
    recurrent = next((sublayer for sublayer in sublayers if isinstance(sublayer, Recurrent)), None)
    model, ranks = scenario.model, scenario.settings.tensor_parallel_size
    recurrent = recurrent or granite_mamba(model.fields).shard(ranks)
    per_token = max(_token_bytes(scenario, sublayer) for sublayer in sublayers)
    if _keeps_all_states(scenario):
        size = math.lcm(size, model.fields.optional(*_MAMBA_CHUNKS[model.model_type]))
    elif recurrent.delta and scenario.prefix_caching and scenario.release.measures:
        size = math.lcm(size, 64)  # states are saved between the kernel's chunks
    return round_up(cdiv(_state_bytes(scenario, recurrent), per_token), size)


@dataclass(frozen=True)
class Pool:
    scenario: Scenario
    page_size: int
    groups: list[Lifetime]
    page_bytes: list[int]  # by pipeline stage
    token_bytes: list[int]  # by pipeline stage, of the layers that keep tokens longest

    def _group_pages(self, group: Lifetime, length: int) -> int:
        scenario, size = self.scenario, self.page_size
        if group.window:  # which may start within a page
            return cdiv(min(group.window - 1 + scenario.tokens_in_flight, length), size) + 1
        if group.chunk:
            return cdiv(min(group.chunk + scenario.tokens_in_flight, length), size)
        if not group.recurrent:
            return cdiv(cdiv(length, scenario.settings.decode_context_parallel_size), size)
        if _keeps_all_states(scenario):
            return cdiv(length, size)
        # Prefix caching holds the state before the running one and, in 0.35, a checkpoint.
        return 1 + scenario.prefix_caching * (1 + scenario.release.measures)

    def request_pages(self, length: int) -> int:
        return sum(self._group_pages(group, length) for group in self.groups)


def make_pool(scenario: Scenario) -> Pool:
    per_token: dict[int, int] = {}
    by_lifetime: dict[Lifetime, list[int]] = defaultdict(list)
    cached: list[Sublayer] = []
    for index, (sublayer, *_) in enumerate(scenario.layers):
        if isinstance(sublayer, Attention | Latent | Recurrent):
            local = (sublayer.window, sublayer.chunk) if isinstance(sublayer, Attention) else (0, 0)
            by_lifetime[Lifetime(*local, isinstance(sublayer, Recurrent))].append(index)
            per_token[index] = _token_bytes(scenario, sublayer) + _key_copy_bytes(
                scenario, sublayer
            )
            cached.append(sublayer)
    if not any(per_token.values()):
        raise ThresherError(f"{scenario.model.name} without attention layers cannot be sized")
    page_size = _page_size(scenario, cached)

    counts = list(map(len, by_lifetime.values()))
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    groups = [
        (lifetime, layers[first :: cdiv(len(layers), group_size)])
        for lifetime, layers in by_lifetime.items()
        for first in range(cdiv(len(layers), group_size))
    ]
    page = dict.fromkeys(per_token, max(per_token.values())) if len(groups) > 1 else per_token
    longest = by_lifetime.get(Lifetime()) or list(per_token)
    return Pool(
        scenario,
        page_size,
        [lifetime for lifetime, _ in groups],
        [
            page_size * max(sum(page[i] for i in layers if i in stage) for _, layers in groups)
            for stage in scenario.stages
        ],
        [sum(per_token[i] for i in longest if i in stage) for stage in scenario.stages],
    )
