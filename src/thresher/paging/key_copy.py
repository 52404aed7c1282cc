"""The key copy, a small form of the keys that decode can screen from: its bytes, in PyTorch.

A key is `low + step * code`, so its copy depends on no other key. Codes have 4 bits, or they have 2
and are of the rotated key. The copy is uint8 `[pages, num_kv_heads, boxes, bytes]`. A box of 16
keys holds their codes, then their (low, step) pairs in bfloat16. A key's codes are ordered as four
lanes of a matrix product read them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.integers import cdiv
from thresher.paging.rotation import rotate, rotate_back
from thresher.policy.rule import key_copy_bytes, key_copy_codes

BOX = 16


def bits_of(key_copy: Tensor, head_dim: int) -> int:
    return 2 if key_copy.shape[3] == BOX * key_copy_bytes(head_dim, 2) else 4


def to_codes_basis(x: Tensor, bits: int) -> Tensor:
    """Keys or queries, as float32 with a number for each code."""
    x = pad(x.float(), (0, key_copy_codes(x.shape[-1], bits) - x.shape[-1]))
    return rotate(x) if bits == 2 else x


def from_codes_basis(x: Tensor, bits: int, head_dim: int) -> Tensor:
    return (rotate_back(x) if bits == 2 else x)[..., :head_dim]


def _planes(key_copy: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and ranges as bytes, `[pages, heads, boxes, BOX, bytes]`."""
    codes, ranges = key_copy.split([key_copy.shape[3] - 4 * BOX, 4 * BOX], 3)
    return codes.unflatten(3, (BOX, -1)), ranges.unflatten(3, (BOX, 4))


def _order(head_dim: int, device: torch.device) -> Tensor:
    """The dimension at each nibble: by lane, 32-bit word, half of the word, and pair."""
    dims = torch.arange(head_dim, device=device).view(-1, 4, 4, 2)  # word, pair, lane, half
    return dims.permute(2, 0, 3, 1).flatten()


def _four_bits(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, low and step. The levels span the key."""
    low, high = keys.aminmax(dim=-1, keepdim=True)
    low, step = low.bfloat16(), ((high - low) * (1 / 15)).bfloat16()
    return ((keys - low) / step).nan_to_num(0).round().clamp(0, 15), low, step


def _two_bits(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The levels part at 0 and at the root mean square, as suits a Gaussian. The step makes a key's
    dot with itself right, or large logits would come out too small."""
    squares = keys.square()
    outer = (squares > squares.mean(-1, keepdim=True)).float()
    weighted = (keys.abs() * (outer + 0.5)).sum(-1, keepdim=True)
    step = (squares.sum(-1, keepdim=True) / weighted).nan_to_num(0).bfloat16()
    return torch.where(keys < 0, 1 - outer, 2 + outer), -1.5 * step, step


def _encode(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Two words of nibbles fold into one if their codes have 2 bits."""
    codes, low, step = (_two_bits if bits == 2 else _four_bits)(to_codes_basis(keys, bits))
    codes = codes.to(torch.uint8)[..., _order(codes.shape[-1], keys.device)]
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    if bits == 2:
        first, second = pairs.unflatten(-1, (-1, 2, 4)).unbind(-2)
        pairs = (first | second << 2).flatten(-2)
    return pairs, torch.cat([low, step], -1).view(torch.uint8)


def shape_for(k: Tensor, bits: int) -> tuple[int, int, int, int]:
    """For keys `[pages, page_size, num_kv_heads, head_dim]`."""
    pages, page_size, heads, head_dim = k.shape
    return pages, heads, cdiv(page_size, BOX), BOX * key_copy_bytes(head_dim, bits)


def empty(k: Tensor, bits: int) -> Tensor:
    return torch.empty(shape_for(k, bits), dtype=torch.uint8, device=k.device)


def in_padding(cache: Tensor, bits: int) -> Tensor:
    """The copy that follows each page of vLLM's `[pages, heads, page_size, K then V]`."""
    pages, heads, page_size, width = cache.shape
    box, item = BOX * key_copy_bytes(width // 2, bits), cache.itemsize
    start = (cache.storage_offset() + heads * page_size * width) * item
    strides = cache.stride(0) * item, page_size // BOX * box, box, 1
    return cache.view(torch.uint8).as_strided((pages, heads, page_size // BOX, box), strides, start)


def write(key_copy: Tensor, page_size: int, slots: Tensor, keys: Tensor) -> None:
    """Stores `[tokens, num_kv_heads, head_dim]`. Slot -1 is not written."""
    (real,) = torch.where(slots[: len(keys)] >= 0)
    page, row = slots[real] // page_size, slots[real] % page_size
    encoded = _encode(keys[real], bits_of(key_copy, keys.shape[2]))
    for plane, values in zip(_planes(key_copy), encoded, strict=True):
        plane[page, :, row // BOX, row % BOX] = values


def read(key_copy: Tensor, head_dim: int, page: Tensor, row: Tensor) -> Tensor:
    """float32 `[num_kv_heads, keys, head_dim]`."""
    pairs, ranges = (plane[page, :, row // BOX, row % BOX] for plane in _planes(key_copy))
    if (bits := bits_of(key_copy, head_dim)) == 2:
        words = pairs.unflatten(-1, (-1, 4))
        pairs = torch.cat([words & 0x33, words >> 2 & 0x33], -1).flatten(-2)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    codes = codes[..., _order(codes.shape[-1], codes.device).argsort()]
    low, step = ranges.contiguous().view(torch.bfloat16).float().split(1, -1)
    return from_codes_basis(low + step * codes, bits, head_dim).transpose(0, 1)
