"""The key copy, a 4-bit form of the keys that decode can screen from: its bytes, in PyTorch.

A key is `low + step * code` with codes from 0 to 15, so its copy depends on no other key. The copy
is uint8 `[pages, num_kv_heads, boxes, bytes]`. A box of 16 keys holds their codes, then their (low,
step) pairs in bfloat16. A key's codes are ordered as four lanes of a matrix product read them.
"""

import torch
from torch import Tensor

from thresher.integers import cdiv
from thresher.policy.rule import key_copy_bytes

BOX = 16
LEVELS = 15


def _box_bytes(head_dim: int) -> int:
    return BOX * key_copy_bytes(head_dim)


def _planes(key_copy: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and ranges as bytes, `[pages, heads, boxes, BOX, bytes]`."""
    codes, ranges = key_copy.split([key_copy.shape[3] - 4 * BOX, 4 * BOX], 3)
    return codes.unflatten(3, (BOX, -1)), ranges.unflatten(3, (BOX, 4))


def _order(head_dim: int, device: torch.device) -> Tensor:
    """The dimension at each nibble: by lane, 32-bit word, half of the word, and pair."""
    dims = torch.arange(head_dim, device=device).view(-1, 4, 4, 2)  # word, pair, lane, half
    return dims.permute(2, 0, 3, 1).flatten()


def _encode(keys: Tensor) -> tuple[Tensor, Tensor]:
    keys = keys.float()
    low, high = keys.aminmax(dim=-1, keepdim=True)
    low, step = low.bfloat16(), ((high - low) * (1 / LEVELS)).bfloat16()
    codes = ((keys - low) / step).nan_to_num(0).round().clamp(0, LEVELS).to(torch.uint8)
    codes = codes[..., _order(keys.shape[-1], keys.device)]
    return codes[..., ::2] | codes[..., 1::2] << 4, torch.cat([low, step], -1).view(torch.uint8)


def shape_for(k: Tensor) -> tuple[int, int, int, int]:
    """For keys `[pages, page_size, num_kv_heads, head_dim]`."""
    pages, page_size, heads, head_dim = k.shape
    return pages, heads, cdiv(page_size, BOX), _box_bytes(head_dim)


def empty(k: Tensor) -> Tensor:
    return torch.empty(shape_for(k), dtype=torch.uint8, device=k.device)


def in_padding(cache: Tensor) -> Tensor:
    """The copy that follows each page of vLLM's `[pages, heads, page_size, K then V]`."""
    pages, heads, page_size, width = cache.shape
    box, item = _box_bytes(width // 2), cache.itemsize
    start = (cache.storage_offset() + heads * page_size * width) * item
    strides = cache.stride(0) * item, page_size // BOX * box, box, 1
    return cache.view(torch.uint8).as_strided((pages, heads, page_size // BOX, box), strides, start)


def write(key_copy: Tensor, page_size: int, slots: Tensor, keys: Tensor) -> None:
    """Stores `[tokens, num_kv_heads, head_dim]`. Slot -1 is not written."""
    (real,) = torch.where(slots[: len(keys)] >= 0)
    page, row = slots[real] // page_size, slots[real] % page_size
    for plane, values in zip(_planes(key_copy), _encode(keys[real]), strict=True):
        plane[page, :, row // BOX, row % BOX] = values


def read(key_copy: Tensor, page: Tensor, row: Tensor) -> Tensor:
    """float32 `[num_kv_heads, keys, head_dim]`."""
    pairs, ranges = (plane[page, :, row // BOX, row % BOX] for plane in _planes(key_copy))
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    codes = codes[..., _order(codes.shape[-1], codes.device).argsort()]
    low, step = ranges.contiguous().view(torch.bfloat16).float().split(1, -1)
    return (low + step * codes).transpose(0, 1)
