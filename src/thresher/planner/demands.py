"""What each layer asks of the KV cache on one GPU: how large a page, and for how long."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from thresher.errors import ThresherError
from thresher.integers import cdiv, round_up
from thresher.models.layers import granite_mamba
from thresher.models.sublayers import (
    Attention,
    Cache,
    Compressed,
    Latent,
    Pages,
    Recurrent,
    State,
    caches_of,
)
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario
from thresher.planner.settings import FP8_DTYPES, PER_TOKEN_DTYPES, SPARSE_MLA_DTYPES, STATE_BYTES
from thresher.policy.rule import key_copy_bytes

_MAMBA_CHUNKS = {"granitemoehybrid": ("mamba_chunk_size", 256), "nemotron_h": ("chunk_size", 128)}
_COMPRESSED_ALIGNMENT = 576
"""FlashMLA wants each page of DeepSeek V4's caches to be a multiple of this many bytes."""


class Lifetime(NamedTuple):
    """For how many tokens a layer keeps a page. With nothing set, for all."""

    window: int = 0
    chunk: int = 0
    recurrent: bool = False


class Demand(NamedTuple):
    """One cache of one layer. A draft's layers are numbered after the target's."""

    lifetime: Lifetime
    page_size: int
    page_bytes: int
    layer: int = 0


def packs_latents(scenario: Scenario, latent: Latent) -> bool:
    """Whether the cache has FlashMLA's format: FP8 latents with scales, then 16-bit positions."""
    chosen = scenario.kv_dtype in FP8_DTYPES and not scenario.blackwell
    return latent.sparse and (chosen or scenario.kv_dtype == "fp8_ds_mla")


def _element_bytes(scenario: Scenario) -> int:
    kv_dtype = scenario.kv_dtype
    return scenario.dtype_bytes if kv_dtype == "auto" else 1 if kv_dtype in FP8_DTYPES else 2


def _latent_bytes(scenario: Scenario, latent: Latent) -> int:
    kv_dtype = scenario.kv_dtype
    if packs_latents(scenario, latent):
        return latent.kv_rank + 4 * (latent.kv_rank // 128) + 2 * latent.rope_dim
    if kv_dtype == "nvfp4_ds_mla" and latent.sparse and scenario.release.has(Change.NVFP4_LATENTS):
        return latent.kv_rank // 2 + latent.kv_rank // 16 + latent.rope_dim
    if kv_dtype in (*SPARSE_MLA_DTYPES, *PER_TOKEN_DTYPES, "nvfp4"):
        raise ThresherError(f"vLLM {scenario.release} has no {kv_dtype} cache for this model's MLA")
    return latent.latent_width * _element_bytes(scenario)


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


def _token_bytes(scenario: Scenario, cache: Attention | Latent) -> int:
    if isinstance(cache, Latent):
        return _latent_bytes(scenario, cache)
    sizes = (_head_bytes(scenario, width) for width in (cache.head_dim, cache.v_dim))
    return cache.num_kv_heads * sum(sizes)


def _index_bytes(head_dim: int) -> int:
    """An indexer's key is FP8, with a scale for each 128 values."""
    return head_dim + 4 * (head_dim // 128)


def _key_copy_bytes(scenario: Scenario, attention: Attention) -> int:
    """What a token adds to a page's padding, once the size of a page is chosen."""
    if not (scenario.rule and scenario.rule.copies_keys):
        return 0
    return attention.num_kv_heads * key_copy_bytes(
        attention.head_dim, scenario.rule.decode_screen.bits
    )


def _state_bytes(scenario: Scenario, state: Recurrent | State) -> int:
    """The convolution's last inputs, with room for drafts, and the state proper."""
    if isinstance(state, State):
        return state.nbytes
    settings = scenario.settings
    conv_size = STATE_BYTES[settings.mamba_cache_dtype] or scenario.dtype_bytes
    size = STATE_BYTES[settings.mamba_ssm_cache_dtype] or (4 if state.float32_state else conv_size)
    conv = state.conv_width * (state.kernel - 1 + scenario.draft_tokens) * conv_size
    return conv + state.width * state.state_dim * size


def keeps_all_states(scenario: Scenario) -> bool:
    """Whether prefix caching keeps a Mamba state for every page of a request."""
    mode, release = scenario.settings.mamba_cache_mode, scenario.release
    by_default = mode == "none" and not release.has(Change.CACHES_HYBRID_PREFIXES)
    wanted = by_default or (mode == "all" and not release.has(Change.MAMBA_CHECKPOINTS))
    return wanted and scenario.prefix_caching and scenario.model.model_type in _MAMBA_CHUNKS


def keeps_checkpoint(scenario: Scenario) -> bool:
    """Whether prefix caching also saves a state from within a prompt's last chunk."""
    delta = any(isinstance(one, Recurrent) and one.delta for one in scenario.model.sublayers())
    return scenario.release.has(Change.DELTA_CHECKPOINTS if delta else Change.MAMBA_CHECKPOINTS)


def _smallest_page(scenario: Scenario) -> int:
    """That the attention's kernels take."""
    model = scenario.model
    if any(isinstance(cache, Latent) and cache.sparse for cache in model.caches()):
        return 64
    return model.page_size or (32 if scenario.blackwell and model.has(Latent) else 16)


def page_size(scenario: Scenario) -> int:
    """The engine's tokens per page. In a hybrid, as many as make a page that holds a state."""
    model, release, step = scenario.model, scenario.release, _smallest_page(scenario)
    size = scenario.settings.block_size or max(release.page_size, step)
    if size % step and not release.first_engine:
        raise ThresherError(f"--block-size must be a multiple of {step} here; got {size}")
    ranks = scenario.settings.tensor_parallel_size
    caches = [cache.shard(ranks) for cache in model.caches()]
    attention = [cache for cache in caches if isinstance(cache, Attention | Latent)]
    if not (scenario.hybrid and attention):
        return size
    states = [cache for cache in caches if isinstance(cache, Recurrent | State)]
    states = states or [granite_mamba(model.fields).shard(ranks)]
    state = max(states, key=lambda one: _state_bytes(scenario, one))
    if model.has(Latent) and release.has(Change.WIDE_MLA_HYBRID_PAGES):
        size = max(size, 128)
    if keeps_all_states(scenario):
        size = math.lcm(size, model.fields.optional(*_MAMBA_CHUNKS[model.model_type]))
    elif scenario.prefix_caching and keeps_checkpoint(scenario):
        size = math.lcm(size, state.chunk)
    per_token = max(_token_bytes(scenario, cache) for cache in attention)
    return round_up(cdiv(_state_bytes(scenario, state), per_token), size)


def _compressed(scenario: Scenario, layer: Compressed, size: int) -> Iterator[Pages]:
    """The window, the summaries, and the float32 values and scores of summaries in the making."""
    if not scenario.kv_dtype.startswith("fp8"):
        raise ThresherError(f"{scenario.model.name} takes only --kv-cache-dtype fp8")
    row = layer.head_dim + layer.rope_dim + 8  # FP8 with scales, and 16-bit positions
    yield Pages(64, 64 * row, layer.window)
    rows = [(_index_bytes(layer.indexer.head_dim), layer.indexer.head_dim)] if layer.indexer else []
    for row_bytes, width in [*rows, (row, layer.head_dim)] if layer.ratio else ():
        yield Pages(size, size // layer.ratio * row_bytes)
        tokens = 8 // layer.overlap
        yield Pages(tokens, tokens * layer.overlap * 2 * width * 4, layer.overlap * layer.ratio)


def _attention(scenario: Scenario, layer: Attention, size: int) -> Iterator[Demand]:
    has = scenario.release.has
    if layer.window and has(Change.SMALL_WINDOW_PAGES) and not has(Change.FULL_WINDOW_PAGES):
        size = _smallest_page(scenario)
    if layer.index_dim:
        yield Demand(Lifetime(), size, size * layer.index_dim * scenario.dtype_bytes)
    if not layer.borrows:
        per_token = _token_bytes(scenario, layer) + _key_copy_bytes(scenario, layer)
        yield Demand(Lifetime(layer.window, layer.chunk), size, size * per_token)


def _of_cache(scenario: Scenario, cache: Cache, size: int) -> Iterator[Demand]:
    if isinstance(cache, Attention):
        yield from _attention(scenario, cache, size)
    elif isinstance(cache, Latent):
        if cache.indexer:
            yield Demand(Lifetime(), size, size * _index_bytes(cache.indexer.head_dim))
        yield Demand(Lifetime(), size, size * _latent_bytes(scenario, cache))
    elif isinstance(cache, Compressed):
        for pages in _compressed(scenario, cache, size):
            padded = round_up(pages.page_bytes, _COMPRESSED_ALIGNMENT)
            yield Demand(Lifetime(pages.window), pages.page_size, padded)
    elif isinstance(cache, Pages):
        yield Demand(Lifetime(cache.window), cache.page_size, cache.page_bytes)
    else:
        yield Demand(Lifetime(recurrent=True), size, _state_bytes(scenario, cache))


def demands(scenario: Scenario) -> list[Demand]:
    """Of one rank of every pipeline stage, in the order of the layers."""
    size, drafter = page_size(scenario), scenario.drafter
    layers = [*scenario.layers, *(drafter.layers if drafter else ())]
    asked = {
        key: [one for cache in caches_of(layer) for one in _of_cache(scenario, cache, size)]
        for key, layer in {id(layer): layer for layer in layers}.items()
    }
    return [Demand(*one[:3], i) for i, layer in enumerate(layers) for one in asked[id(layer)]]
