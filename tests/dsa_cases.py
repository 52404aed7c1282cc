"""Ragged DSA problems, on one rank or as one rank's shard, and what they must give."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from thresher import dsa
from thresher.dsa import caches
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import slots_of

PAGE_SIZE, HEADS = 64, 8
RAGGED = {
    "8-over-6": ([(1, 90), (1, 70), (2, 200), (1, 5), (2, 65), (1, 64)], 0),
    "divisible-but-uneven": ([(1, 90), (2, 70), (3, 200)], 0),
    "decode-then-prefill": ([(1, 90), (2, 70), (100, 150)], 0),
    "graph-padding": ([(2, 90), (2, 70), (0, 0)], 2),
    "more-tokens-than-keys": ([(2, 0), (6, 1)], 0),
}
"""Batches that have broken engines: `make_case`'s lengths and padding."""


@dataclass
class Case:
    """Small whole numbers make every logit exact, and ties common."""

    q: torch.Tensor
    weights: torch.Tensor
    keys: list
    latents: list
    mla_q: torch.Tensor
    index_cache: torch.Tensor
    mla_cache: torch.Tensor
    page_table: torch.Tensor
    cu_seqlens_q: torch.Tensor
    kv_lens: torch.Tensor

    @property
    def batch(self):
        return RaggedBatch(self.page_table, self.cu_seqlens_q, self.kv_lens)

    def to(self, device):
        tensors = {name: t for name, t in vars(self).items() if isinstance(t, torch.Tensor)}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items()})

    def select(self, k, **options):
        paging = self.index_cache, self.page_table, self.cu_seqlens_q, self.kv_lens
        return dsa.select(self.q, self.weights, *paging, k, **options)

    def attend(self, indices, **options):
        paging = self.mla_cache, self.page_table, self.cu_seqlens_q
        return dsa.sparse_mla(self.mla_q, *paging, indices, 0.05, **options)


def make_case(lengths, padding=0, shard=None, width=None, heads=HEADS):
    """`lengths` are (new tokens, all tokens). Unused bytes of the caches are NaN."""
    shard, generator = shard or dsa.Shard(), torch.Generator().manual_seed(0)
    total = sum(new for new, _ in lengths) + padding

    def whole(*shape):
        return torch.randint(-1, 2, shape, generator=generator).float()

    width = width or max(length for _, length in lengths) // PAGE_SIZE + 1
    pages = len(lengths) * width
    table = torch.randperm(pages, generator=generator).view(-1, width).int()
    index_cache = torch.full((pages, PAGE_SIZE, 132), 255, dtype=torch.uint8)
    mla_cache = torch.full((pages, PAGE_SIZE, 576), torch.nan, dtype=torch.bfloat16)
    keys = [whole(length, 128) for _, length in lengths]
    latents = [torch.randn(length, 576, generator=generator).bfloat16() for _, length in lengths]
    for row, own_keys, own_latents in zip(table, keys, latents, strict=True):
        slots = slots_of(shard.to_local(torch.arange(len(own_keys)))[None], row[None], PAGE_SIZE)[0]
        caches.write_index_keys(index_cache, slots, own_keys)
        caches.write_latents(mla_cache, slots, own_latents)
    starts = table.new_tensor([0, *accumulate(new for new, _ in lengths)])
    kv_lens = table.new_tensor([length for _, length in lengths])
    q, weights = whole(total, heads, 128).to(caches.FP8), whole(total, heads)
    mla_q = torch.randn(total, HEADS, 576, generator=generator)
    return Case(q, weights, keys, latents, mla_q, index_cache, mla_cache, table, starts, kv_lens)


def sorted_topk(scores, k):
    """Python's own stable sort, as an oracle."""
    order = sorted((i for i, s in enumerate(scores) if s == s), key=lambda i: -scores[i])
    return (order + [-1] * k)[:k]


def expected_indices(case, lengths, k):
    """Each token by itself, from the definition."""
    rows = []
    for (new, length), keys in zip(lengths, case.keys, strict=True):
        for step in range(new):
            seen, row = keys[: max(length - new + step + 1, 0)], len(rows)
            rows.append(
                sorted_topk((case.weights[row] @ (case.q[row].float() @ seen.T).relu()).tolist(), k)
            )
    return rows + [[-1] * k] * (len(case.q) - len(rows))
