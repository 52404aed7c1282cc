"""Weights, inputs and caches that are the same in every run and use no generator of torch's.

Constant data would draw less power and run faster than real data, and would tie every top-k.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from thresher.collect.operators.workload import DEVICE
from thresher.dsa import caches

PERIOD = 1_048_573
"""A prime, so that the rows of a tensor do not repeat."""

FP8_SPREAD = 64.0
KV_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


@cache
def _pool() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(PERIOD, np.float32)).to(DEVICE)


def _tile(target: Tensor, pattern: Tensor) -> Tensor:
    """Repeats `pattern` through `target`, in memory order and without a copy of that size."""
    flat = target.permute(np.argsort(target.stride())[::-1].tolist()).view(-1)
    whole = len(flat) - len(flat) % len(pattern)
    flat[:whole].view(-1, len(pattern)).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])
    return target


def fill(target: Tensor, spread: float = 1.0, mean: float = 0.0, seed: int = 0) -> Tensor:
    """Gaussian values, cut at three times the spread."""
    values = _pool().roll(7919 * seed).clamp(-3, 3) * spread + mean
    return _tile(target, values.to(target.dtype))


def gaussian(*shape: int, seed: int = 0) -> Tensor:
    return fill(torch.empty(shape, dtype=torch.bfloat16, device=DEVICE), seed=seed)


def fill_weights(module: nn.Module) -> None:
    """Sets parameters so that outputs stay near 1, and KV scales to 1. Other buffers are kept."""
    for name, buffer in module.named_buffers():
        if name.endswith(KV_SCALES):
            buffer.fill_(1)
    for seed, (name, parameter) in enumerate(module.named_parameters(), 16):
        data, leaf = parameter.data, name.rpartition(".")[2]
        if leaf in KV_SCALES:
            data.fill_(1)
        elif data.dtype == torch.uint8 and "scale" in leaf:  # powers of two, biased by 127
            fill(data, 0.5, 120, seed)
        elif data.dtype == torch.uint8:  # pairs of 4-bit values
            _tile(data, _pool().roll(seed).view(torch.uint8)[1::4])
        elif "input_scale" in leaf:
            fill(data, 0.1 / FP8_SPREAD, 1 / FP8_SPREAD, seed)
        elif "scale" in leaf:
            fill(data, 0.1 / FP8_SPREAD**2, 1 / FP8_SPREAD**2, seed)
        elif data.dtype == caches.FP8:
            fill(data, FP8_SPREAD, seed=seed)
        elif data.ndim > 1:
            fill(data, data.shape[-1] ** -0.5, seed=seed)
        else:
            fill(data, 0.1, 0.0 if "bias" in leaf else 1.0, seed)


def fill_cache(pages: Tensor) -> None:
    """Any of vLLM's KV caches. Those that mix values and scales are told by their width."""
    packed = {
        caches.INDEX_BYTES: (caches.write_index_keys, caches.GROUP),
        sum(caches.MLA_FIELDS): (caches.write_latents, caches.LATENT_DIM + caches.ROPE_DIM),
    }
    if pages.dtype != torch.uint8:
        fill(pages)
    elif pages.shape[-1] not in packed:
        fill(pages.view(caches.FP8))
    else:
        write, width = packed[pages.shape[-1]]
        pages = pages.view(len(pages), -1, pages.shape[-1])
        for seed, part in enumerate(pages.split(4096)):
            slots = torch.arange(len(part) * part.shape[1], device=DEVICE)
            write(part, slots, gaussian(len(slots), width, seed=seed))
