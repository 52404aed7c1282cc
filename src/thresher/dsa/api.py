"""The public calls: they check their arguments, and then run on the tensors' device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from thresher.dsa import operations
from thresher.dsa.caches import FP8, GROUP, INDEX_BYTES, LATENT_DIM, MLA_FIELDS, ROPE_DIM
from thresher.dsa.reference import SCRATCH_BYTES
from thresher.dsa.shard import ONE_RANK, Shard
from thresher.errors import ThresherError
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import requests_of

FLOATS = torch.bfloat16, torch.float16, torch.float32
INT32, UINT8 = (torch.int32,), (torch.uint8,)
ROW_DIM = LATENT_DIM + ROPE_DIM

Expected = tuple[Tensor, Sequence[int | str], Sequence[torch.dtype]]


@contextmanager
def _checked(**arguments: Expected) -> Iterator[None]:
    """Each tensor with its sizes and types. Sizes of one name must agree, and so must devices."""
    known: dict[int | str, int] = {}
    device = next(iter(arguments.values()))[0].device
    for name, (tensor, sizes, dtypes) in arguments.items():
        wanted = [known.get(size, size) for size in sizes]
        fits = tensor.ndim == len(sizes) and all(
            isinstance(size, str) or size == real
            for size, real in zip(wanted, tensor.shape, strict=True)
        )
        if not fits or tensor.dtype not in dtypes or tensor.device != device:
            kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise ThresherError(
                f"{name} must be {kinds} [{', '.join(map(str, wanted))}] on {device}; "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        known |= {
            s: real for s, real in zip(sizes, tensor.shape, strict=True) if isinstance(s, str)
        }
    with torch.no_grad(), torch.cuda.device_of(tensor):
        yield


def _cache(cache: Tensor, row_size: int, dtypes: Sequence[torch.dtype]) -> Expected:
    if cache.ndim == 3 and len(cache) and not cache[0].is_contiguous():
        raise ThresherError(f"each page of cache must be contiguous; got strides {cache.stride()}")
    return cache, ("pages", "page_size", row_size), dtypes


def _mla_cache(cache: Tensor) -> Expected:
    if cache.dtype == torch.uint8:
        return _cache(cache, sum(MLA_FIELDS), UINT8)
    return _cache(cache, ROW_DIM, FLOATS)


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _indices(rows: Tensor, k: int) -> Tensor:
    if k < 0:
        raise ThresherError(f"k must not be negative; got {k}")
    return rows.new_empty((len(rows), k), dtype=torch.int32)


def _check_batch(cu_seqlens_q: Tensor, page_table: Tensor, cache: Tensor) -> None:
    """Pages are checked on a CPU alone, where that costs no sync."""
    if not cache.is_cuda and (page_table >= len(cache)).any():
        raise ThresherError(f"page_table names a page outside the {len(cache)} pages")
    if len(cu_seqlens_q) != len(page_table) + 1:
        raise ThresherError(
            f"page_table has {len(page_table)} requests, so cu_seqlens_q needs one entry more; "
            f"got {len(cu_seqlens_q)}"
        )


def _check_lengths(kv_lens: Tensor, page_table: Tensor, cache: Tensor, shard: Shard) -> None:
    """Rank 0 holds the most keys, and all ranks judge by it, so that none is left waiting."""
    if cache.is_cuda:
        return
    room = page_table.shape[1] * cache.shape[1]
    for number, held in enumerate(replace(shard, rank=0).local_length(kv_lens).tolist()):
        if held > room:
            raise ThresherError(
                f"kv_lens[{number}] is {int(kv_lens[number])}, but page_table has room for "
                f"{room} keys{' on each rank' * (shard.world > 1)}; give it more pages"
            )


def _checked_slots(slots: Tensor, cache: Tensor) -> Tensor:
    if not cache.is_cuda and (slots >= len(cache) * cache.shape[1]).any():
        raise ThresherError(f"slots names a place outside the {len(cache)} pages")
    return slots.contiguous()


def topk(logits: Tensor, lengths: Tensor, k: int) -> Tensor:
    """The indices of the `k` largest logits among each row's first `lengths`, best first.

    Exact for any input: the lower index wins a tie, and NaN is never chosen.

    Args:
        logits: `[rows, n]` float32.
        lengths: `[rows]` int32. A length outside 0 to n counts as the nearer of the two.

    Returns:
        `[rows, k]` int32, padded with -1.
    """
    with _checked(
        logits=(logits, ("rows", "n"), (torch.float32,)), lengths=(lengths, ("rows",), INT32)
    ):
        indices = _indices(logits, k)
        operations.topk(_dense_rows(logits), indices, lengths=lengths.contiguous())
        return indices


def write_index_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    """Quantises `[tokens, 128]` into vLLM's indexer cache, uint8 `[pages, page_size, 132]`.

    `slots`, `[tokens]`, are page * page_size + row. Slot -1 is not written.
    """
    with _checked(
        cache=_cache(cache, INDEX_BYTES, UINT8),
        slots=(slots, ("tokens",), (torch.int64, torch.int32)),
        keys=(keys, ("tokens", GROUP), FLOATS),
    ):
        operations.write_index_keys(cache, _checked_slots(slots, cache), _dense_rows(keys))


def write_latents(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Stores `[tokens, 576]` in `[pages, page_size, 576]`, or in vLLM's `fp8_ds_mla` cache, uint8
    `[pages, page_size, 656]`. `slots` are as in `write_index_keys`."""
    with _checked(
        cache=_mla_cache(cache),
        slots=(slots, ("tokens",), (torch.int64, torch.int32)),
        rows=(rows, ("tokens", ROW_DIM), FLOATS),
    ):
        operations.write_latents(cache, _checked_slots(slots, cache), _dense_rows(rows))


def select(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    k: int,
    *,
    scratch_bytes: int = SCRATCH_BYTES,
    shard: Shard = ONE_RANK,
) -> Tensor:
    """Each token's best `k` positions by the logit `sum_h weights[h] * relu(q[h] . key)`.

    Args:
        q: `[tokens, heads, 128]`, rotated. Any type but float8_e4m3fn is quantised first.
        weights: `[tokens, heads]` float32.
        cache: as `write_index_keys` leaves it, the new tokens included.
        page_table, cu_seqlens_q, kv_lens: as in `thresher.paged_attention`.
        scratch_bytes: the memory for logits. On a GPU it is raised to hold one token's.
        shard: under context parallelism, this rank's part. `cache` and `page_table` are then its
            own, while `kv_lens` and the result count the whole request.

    Returns:
        `[tokens, k]` int32, as `topk` gives them.
    """
    with _checked(
        q=(q, ("tokens", "heads", GROUP), (FP8, *FLOATS)),
        weights=(weights, ("tokens", "heads"), (torch.float32,)),
        cache=_cache(cache, INDEX_BYTES, UINT8),
        page_table=(page_table, ("requests", "max_pages"), INT32),
        cu_seqlens_q=(cu_seqlens_q, ("requests + 1",), INT32),
        kv_lens=(kv_lens, ("requests",), INT32),
    ):
        _check_batch(cu_seqlens_q, page_table, cache)
        _check_lengths(kv_lens, page_table, cache, shard)
        indices = _indices(q, k)
        if not (indices.numel() and weights.numel() and len(kv_lens)):
            return indices.fill_(-1)
        queries = q.contiguous(), weights.contiguous()
        if q.dtype != FP8:
            queries = operations.quantise_queries(*queries)
        batch = RaggedBatch(*(t.contiguous() for t in (page_table, cu_seqlens_q, kv_lens)))
        indexer = operations.Indexer(len(q), q.shape[1], q.device, shard, scratch_bytes)
        starts = (0, len(q)) if len(kv_lens) == 1 else ()
        indexer.prepare(batch, len(q), page_table.shape[1] * cache.shape[1], starts)
        indexer.select(*queries, cache, indices)
        return indices


def sparse_mla(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    indices: Tensor,
    softmax_scale: float,
    *,
    shard: Shard = ONE_RANK,
) -> tuple[Tensor, Tensor]:
    """Attention of each token to the positions that `select` chose for it.

    Args:
        q: `[tokens, heads, 576]`: the query absorbed into the latent space, then its rotary part.
        cache: as `write_latents` leaves it.
        indices: `[tokens, k]` int32. An entry of -1 is skipped, wherever it stands.
        shard: as in `select`. Every rank passes the same `q` and gets the same result.

    Returns:
        `[tokens, heads, 512]`, and the natural log-sum-exp, `[tokens, heads]` float32. A token
        with no key gets 0 and -inf.
    """
    with _checked(
        q=(q, ("tokens", "heads", ROW_DIM), FLOATS[:2] if q.is_cuda else FLOATS),
        cache=_mla_cache(cache),
        page_table=(page_table, ("requests", "max_pages"), INT32),
        cu_seqlens_q=(cu_seqlens_q, ("requests + 1",), INT32),
        indices=(indices, ("tokens", "k"), INT32),
    ):
        _check_batch(cu_seqlens_q, page_table, cache)
        if not 0 < softmax_scale < math.inf:
            raise ThresherError(f"softmax_scale must be a positive number; got {softmax_scale}")
        if not (q.numel() and indices.numel() and len(page_table)):
            lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
            return q.new_zeros((*q.shape[:2], LATENT_DIM)), lse
        latent, rope = _dense_rows(q).split([LATENT_DIM, ROPE_DIM], -1)
        requests, table = requests_of(cu_seqlens_q, len(q)), _dense_rows(page_table)
        out, sums = operations.attend_locally(
            (latent, rope), cache, table, requests, _dense_rows(indices), softmax_scale, shard
        )
        assert sums is not None
        return (out, sums) if shard.world == 1 else operations.combine(shard, out, sums)
