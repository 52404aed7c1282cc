"""The bytes of vLLM's indexer cache and of its MLA caches. Slot -1 is neither written nor read."""

import torch
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
GROUP = 128
"""Values that share a scale, and the size of an indexer's head."""

LATENT_DIM, ROPE_DIM = 512, 64
INDEX_BYTES = GROUP + 4
MLA_FIELDS = LATENT_DIM, 4 * LATENT_DIM // GROUP, 2 * ROPE_DIM
"""Bytes of a token in `fp8_ds_mla`: e4m3 values, float32 scales, bfloat16 rotary part."""


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantise(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The indexer's `[..., 128]` as e4m3, and a float32 power of two for each to multiply by."""
    vectors = vectors.float()
    scales = (vectors.abs().amax(-1).clamp(min=1e-4) / FP8_MAX).log2().ceil().exp2()
    return _to_fp8(vectors / scales[..., None]), scales


def quantise_queries(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`[tokens, heads, 128]` as e4m3, and its `[tokens, heads]` weights times the scales."""
    values, scales = quantise(q)
    return values, weights * scales


def _write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    real = slots >= 0
    slots = slots[real].long()
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows[: len(real)][real]


def _read(cache: Tensor, slots: Tensor) -> Tensor:
    """Zeros for slot -1, whatever the cache holds."""
    real, slots = slots >= 0, slots.clamp(min=0)
    rows = cache[slots // cache.shape[1], slots % cache.shape[1]]
    return rows.masked_fill_(~real[..., None], 0)


def _planes(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The shape `[pages, page_size, 132]` misleads: a page holds all values, then all scales."""
    page_size = cache.shape[1]
    values, scales = cache.view(len(cache), -1).split([page_size * GROUP, page_size * 4], 1)
    return values.unflatten(1, (page_size, GROUP)), scales.unflatten(1, (page_size, 4))


def write_index_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    """Stores `[tokens, 128]` in the uint8 `[pages, page_size, 132]` cache."""
    values, scales = quantise(keys)
    for plane, rows in zip(_planes(cache), (values, scales[:, None]), strict=True):
        _write(plane, slots, rows.view(torch.uint8))


def read_index_keys(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 values `[..., 128]` and their scales `[...]`."""
    values, scales = (_read(plane, slots) for plane in _planes(cache))
    return values.view(FP8), scales.view(torch.float32)[..., 0]


def write_latents(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Stores `[tokens, 576]` in `[pages, page_size, 576]` or uint8 `[pages, page_size, 656]`."""
    if cache.dtype == torch.uint8:
        groups = rows[:, :LATENT_DIM].float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(-1) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        values = _to_fp8(groups / scales[..., None]).flatten(1)
        fields = values, scales, rows[:, LATENT_DIM:].bfloat16().contiguous()
        rows = torch.cat([field.view(torch.uint8) for field in fields], 1)
    _write(cache, slots, rows.to(cache.dtype))


def read_latents(cache: Tensor, slots: Tensor) -> Tensor:
    """float32 `[..., 576]` from either cache. Any float32 scale is accepted."""
    rows = _read(cache, slots)
    if cache.dtype != torch.uint8:
        return rows.float()
    values, scales, rotary = (field.contiguous() for field in rows.split(MLA_FIELDS, -1))
    groups = values.view(FP8).float().unflatten(-1, (-1, GROUP))
    latents = (groups * scales.view(torch.float32)[..., None]).flatten(-2)
    return torch.cat([latents, rotary.view(torch.bfloat16).float()], -1)
