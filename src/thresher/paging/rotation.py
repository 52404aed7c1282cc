"""A fixed rotation that spreads a key's few large dimensions over all of them.

It flips signs by a hash and then applies a Hadamard matrix. Rotated keys are nearly Gaussian, which
two bits suit, and no constant depends on the model or on other keys.
"""

import torch
from torch import Tensor

from thresher.policy.rule import HASH_FACTORS


def _signs(x: Tensor) -> Tensor:
    dims = torch.arange(1, x.shape[-1] + 1, device=x.device)
    return 1 - 2 * (dims * dims * HASH_FACTORS[0] >> 31 & 1)


def _hadamard(x: Tensor) -> Tensor:
    """In the order of the kernels' additions, so that it rounds as they do."""
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x


def rotate(x: Tensor) -> Tensor:
    """Of float32, along a last axis of n = 2^k numbers. Dots grow n times."""
    return _hadamard(x * _signs(x))


def rotate_back(x: Tensor) -> Tensor:
    return _hadamard(x) * (_signs(x) / x.shape[-1])
