"""Ragged DSA problems, on one rank or as one rank's shard, and what they must give."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from thresher.dsa import caches, reference
from thresher.dsa.context_parallel import Shard
from thresher.paging.batch import RaggedBatch
from thresher.paging.tokens import Tokens, slots_of, tokens_of

PAGE_SIZE, HEADS = 64, 8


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
    tokens: Tokens

    def select(self, k, **options):
        arguments = self.q, self.weights, self.index_cache, self.page_table, self.tokens, k
        return reference.select(*arguments, **options)[1]


def make_case(lengths, padding=0, shard=None, width=None):
    """`lengths` are (new tokens, all tokens). Unused bytes of the caches are NaN."""
    shard, generator = shard or Shard(0, 1), torch.Generator().manual_seed(0)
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
    tokens = tokens_of(RaggedBatch(table, starts, table.new_tensor([n for _, n in lengths])), total)
    q, weights = whole(total, HEADS, 128).to(caches.FP8), whole(total, HEADS)
    mla_q = torch.randn(total, HEADS, 576, generator=generator)
    return Case(q, weights, keys, latents, mla_q, index_cache, mla_cache, table, tokens)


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
