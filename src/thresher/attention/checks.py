"""What `SparseAttention` asks of its arguments. Nothing here reads a value that lives on a GPU."""

import math

import torch
from torch import Tensor

from thresher.attention.call import Spec
from thresher.attention.softmax import Softmax
from thresher.errors import ThresherError
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV, check_by_head, has_aligned_rows
from thresher.policy.record import AttentionShape
from thresher.policy.workspace import Capacity


def _within(size: int, what: str, limit: int, name: str) -> None:
    if size > limit:
        raise ThresherError(f"{size} {what} are more than {name}, which is {limit}")


def _is_as_built(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """`shape` is without the first axis."""
    if (tensor.shape[1:], tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ThresherError(
            f"{name} must be {dtype} of shape [n, {', '.join(map(str, shape))}] on {device}; "
            f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        )


def heads_of(shape: AttentionShape, capacity: Capacity, heads: range) -> None:
    """That a rank of the calibrated model can hold these query `heads`."""
    group = min(shape.num_q_heads // shape.num_kv_heads, len(heads))
    fits = heads.stop <= shape.num_q_heads and not shape.num_q_heads % len(heads)
    if not fits or (capacity.head_dim, capacity.group) != (shape.head_dim, group):
        raise ThresherError(
            f"the calibration was made for {shape}, which has no query heads {heads.start} to "
            f"{heads.stop - 1} over {capacity.num_kv_heads} KV heads of {capacity.head_dim}"
        )


def batch(spec: Spec, batch: RaggedBatch, max_q_len: int | None, **flags: Tensor | None) -> None:
    batch.check(spec.device)
    _within(batch.num_requests, "requests", spec.capacity.max_requests, "max_requests")
    if spec.device.type == "cpu" and batch.num_requests:
        longest = int(batch.kv_lens.max())
        _within(longest, "tokens in a request", spec.capacity.max_kv_len, "max_kv_len")
    if max_q_len is not None and max_q_len < 1:
        raise ThresherError(f"max_q_len must be at least 1; got {max_q_len}")
    wanted = batch.kv_lens.shape, torch.bool, spec.device
    for name, own in flags.items():
        if own is not None and (own.shape, own.dtype, own.device) != wanted:
            raise ThresherError(
                f"{name} must be a bool tensor with the shape and device of kv_lens"
            )


def pages(spec: Spec, page_size: int, k_pages: Tensor, dtype: torch.dtype) -> None:
    shape = page_size, spec.capacity.num_kv_heads, spec.capacity.head_dim
    _is_as_built("k_pages", k_pages, shape, dtype, spec.device)


def scales(spec: Spec, kv: PagedKV) -> None:
    if (kv.k_scale is None) != (spec.kv_dtype == spec.dtype):
        raise ThresherError("k_scale and v_scale are for an FP8 cache, which needs them")
    if kv.k_scale is not None:
        check_by_head("k_scale", kv.k_scale, kv.num_kv_heads, spec.device)


def layer(spec: Spec, q: Tensor, kv: PagedKV, out: Tensor | None, softmax: Softmax) -> None:
    capacity = spec.capacity
    kv.check(q)
    _is_as_built("q", q, (capacity.num_q_heads, capacity.head_dim), spec.dtype, spec.device)
    _within(q.shape[0], "tokens", capacity.max_tokens, "max_tokens")
    scales(spec, kv)
    if not 0 < softmax.scale < math.inf:
        raise ThresherError(f"softmax_scale must be a positive number; got {softmax.scale}")
    if not 0 <= softmax.softcap < math.inf:
        raise ThresherError(f"softcap must be a positive number, or 0; got {softmax.softcap}")
    if softmax.sinks is not None:
        check_by_head("sinks", softmax.sinks, capacity.num_q_heads, spec.device)
    wanted = q.shape, q.dtype, q.device, 1
    if out is not None and (out.shape, out.dtype, out.device, out.stride(-1)) != wanted:
        raise ThresherError("out must have q's shape, dtype and device, and stride 1 at the end")


def new_tokens(spec: Spec, kv: PagedKV, slots: Tensor, k: Tensor, v: Tensor) -> None:
    scales(spec, kv)
    for new in k, v:
        kv.check(new)
        if new.dtype != spec.dtype:
            raise ThresherError(f"k and v must be {spec.dtype}; got {new.dtype}")
    if not k.shape == v.shape == (*slots.shape, *kv.k.shape[2:]):
        raise ThresherError("k and v must be [tokens, num_kv_heads, head_dim], and slots [tokens]")
    if (slots.dtype, slots.device) != (torch.int64, k.device):
        raise ThresherError(f"slots must be an int64 tensor on {k.device}")
    if k.is_cuda and not all(map(has_aligned_rows, (k, v, kv.k, kv.v))):
        raise ThresherError("write needs every row of its tensors to be 16-byte aligned")
    if not k.is_cuda and (slots >= len(kv.k) * kv.page_size).any():
        raise ThresherError(f"a slot lies outside the {len(kv.k)} pages")
