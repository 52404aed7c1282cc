"""Answers many questions about long texts in one batch, with a transformers model.

transformers would copy a text's cache for each question. Where every layer has full attention,
the questions share its pages instead, and all the branches' tokens run as one packed sequence.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import ByLayer, Calibrated, Skipping
from thresher.calibration.chat import Branch, Decoding, Tree
from thresher.integers import cdiv
from thresher.integrations.transformers import Sparse, attach, hand_over, layer_names
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.checkpoint import Policy
from thresher.policy.routing import NEVER, Routing
from thresher.policy.rule import SCREENED, Phase

PAGE_SIZE = 64


@dataclass
class _Request:
    """A branch. It has run `length` tokens, and runs `pending` next."""

    length: int
    pending: list[int]
    max_tokens: int
    answer: list[int] = field(default_factory=list)
    done: bool = False

    def take(self, token: int, decoding: Decoding) -> None:
        self.pending = [token]
        if not self.done and token not in decoding.stops:
            self.answer.append(token)
        self.done |= token in decoding.stops or len(self.answer) == self.max_tokens


def _fork(branch: Branch) -> int:
    """The whole pages that it shares, less the two tokens that make its start a prefill."""
    return min(branch.at, branch.at + len(branch.tokens) - 2) // PAGE_SIZE * PAGE_SIZE


def _request(tree: Tree, branch: Branch) -> _Request:
    fork = _fork(branch)
    return _Request(fork, tree.trunk[fork : branch.at] + branch.tokens, branch.max_tokens)


def _own_pages(branch: Branch) -> int:
    return cdiv(branch.at + len(branch.tokens) + branch.max_tokens - _fork(branch), PAGE_SIZE)


def _shared_tokens(tree: Tree) -> int:
    return max(map(_fork, tree.branches), default=0)


def _pages(tree: Tree) -> int:
    return _shared_tokens(tree) // PAGE_SIZE + sum(map(_own_pages, tree.branches))


def batches(trees: Sequence[Tree], cache_tokens: int) -> Iterator[list[Tree]]:
    """Runs of trees that fit a cache of `cache_tokens`, and at least one each."""
    batch: list[Tree] = []
    for tree in trees:
        if batch and sum(map(_pages, [*batch, tree])) * PAGE_SIZE > cache_tokens:
            yield batch
            batch = []
        batch.append(tree)
    yield batch


def _pick(logits: Tensor, decoding: Decoding, generator: torch.Generator) -> list[int]:
    """A token for each row."""
    if not decoding.endless:
        return logits.argmax(-1).tolist()
    logits = logits.float() / decoding.temperature
    logits[:, list(decoding.stops)] = -torch.inf
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0].tolist()


def _dense_steps(q: Tensor, kv: PagedKV, hidden: Tensor, softmax: Softmax) -> Tensor:
    """Decode steps against the whole cache, of whose slots `hidden`, `[steps, slots]`, are masked.

    On a CPU that is far faster than gathering each request's keys.
    """
    k, v = (pages.flatten(0, 1).transpose(0, 1).float() for pages in (kv.k, kv.v))
    queries = q.transpose(0, 1).reshape(len(k), -1, q.shape[2]).float()
    logits = (
        softmax.logits(queries, k).view(q.shape[1], len(q), -1).masked_fill_(hidden, -torch.inf)
    )
    shares = logits.softmax(-1)
    if softmax.sinks is not None:
        shares *= (logits.logsumexp(-1, keepdim=True) - softmax.sinks[:, None, None]).sigmoid()
    out = shares.view(len(k), -1, shares.shape[-1]) @ v
    return out.view(q.shape[1], len(q), -1).transpose(0, 1).to(q.dtype).contiguous()


class _Pages:
    """The `Handler` that stores each call's keys and values, and attends to those stored."""

    def __init__(self, model: Any, policy: Policy | None, pages: int, max_len: int) -> None:
        self._model, self._policy, self._count, self._max_len = model, policy, pages, max_len
        self._names = layer_names(model)
        self._alone = Sparse(policy, self._names)
        self._layers: dict[int, PagedKV] = {}
        self._skipping: ByLayer | None = None
        self._batch: RaggedBatch | None = None
        self._hidden: Tensor | None = None
        self._attention: SparseAttention | None = None

    def _tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._model.device)

    def prefill(self, tokens: list[int], first_page: int) -> None:
        """A text's start, which attends to itself alone."""
        self._slots = torch.arange(len(tokens), device=self._model.device) + first_page * PAGE_SIZE
        self._batch = None
        self._model(self._tensor([tokens]), use_cache=False, logits_to_keep=1)

    def step(self, requests: Sequence[_Request], table: Tensor) -> Tensor:
        """Runs the pending tokens of `requests`, whose pages are in `table`. Returns logits."""
        places = [(n, r.length + i) for n, r in enumerate(requests) for i in range(len(r.pending))]
        rows, positions = self._tensor(places).T
        self._slots = table[rows, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE
        for request in requests:
            request.length += len(request.pending)
        starts = self._tensor([0, *accumulate(len(r.pending) for r in requests)], torch.int32)
        lengths = self._tensor([request.length for request in requests], torch.int32)
        self._batch, self._attention = RaggedBatch(table, starts, lengths), None
        self._hidden = None
        if self._policy is None and len(places) == len(requests) and not table.is_cuda:
            slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)
            self._hidden = torch.ones(len(table), self._count * PAGE_SIZE, dtype=torch.bool)
            for hidden, own, request in zip(self._hidden, slots, requests, strict=True):
                hidden[own[: request.length]] = False
        ids = self._tensor([[token for request in requests for token in request.pending]])
        return self._model(
            ids,
            attention_mask=torch.ones_like(ids),  # or the positions would make one of blocks
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=starts[1:].long() - 1,
        ).logits[0]

    def min_length(self, phase: Phase) -> int:
        return 0

    def _store(self, layer: int, new: PagedKV) -> PagedKV:
        if layer not in self._layers:
            shape = self._count, PAGE_SIZE, *new.k.shape[2:]
            self._layers[layer] = PagedKV(new.k.new_zeros(shape), new.v.new_zeros(shape))
        kv = self._layers[layer]
        kv.k.flatten(0, 1)[self._slots], kv.v.flatten(0, 1)[self._slots] = new.k[0], new.v[0]
        return kv

    def _planned(self, q: Tensor, kv: PagedKV, batch: RaggedBatch) -> SparseAttention:
        routing = Routing(min_prefill_rows=NEVER if len(q) == batch.num_requests else 0)
        if (policy := self._policy) is None:
            return SparseAttention.for_batch(q, kv, batch, SCREENED, lambda _: Skipping(), routing)
        where = range(q.shape[1]), self._max_len, q.device, self._names
        self._skipping = self._skipping or Calibrated(policy, *where)
        routing = routing.where_calibrated(policy)
        return SparseAttention.for_batch(q, kv, batch, policy.rule, self._skipping, routing)

    def attend(
        self, layer: int, phase: Phase, q: Tensor, kv: PagedKV, batch: RaggedBatch, softmax: Softmax
    ) -> Tensor | None:
        stored = self._store(layer, kv)
        if self._batch is None:
            skips = len(q) >= self._alone.min_length(phase)
            return self._alone.attend(layer, phase, q, kv, batch, softmax) if skips else None
        if self._hidden is not None:
            return _dense_steps(q, stored, self._hidden, softmax)
        self._attention = self._attention or self._planned(q, stored, self._batch)
        if self._policy and len(q) == self._batch.num_requests:
            stored = with_key_copy(stored, self._policy.rule.decode_screen.bits)
        self._attention.attend(layer, q, stored, out := q.new_zeros(q.shape), softmax)
        return out


def on_shared_pages(
    model: Any, trees: Sequence[Tree], decoding: Decoding, policy: Policy | None
) -> list[list[list[int]]]:
    """For a model that keeps nothing of earlier tokens but full attention's keys and values."""
    branches = [branch for tree in trees for branch in tree.branches]
    width = max((_fork(b) // PAGE_SIZE + _own_pages(b) for b in branches), default=0)
    pages = _Pages(model, policy, sum(map(_pages, trees)), width * PAGE_SIZE)
    hand_over(model, pages)
    table, free = torch.zeros(len(branches), width, dtype=torch.int32), 0
    rows = iter(table)
    try:
        for tree in trees:
            first, shared = free, _shared_tokens(tree)
            if shared:
                pages.prefill(tree.trunk[:shared], first)
            free += shared // PAGE_SIZE
            for branch, row in zip(tree.branches, rows, strict=False):
                common, own = _fork(branch) // PAGE_SIZE, _own_pages(branch)
                row[:common] = torch.arange(first, first + common)
                row[common : common + own] = torch.arange(free, free := free + own)
        by_tree = [[_request(tree, branch) for branch in tree.branches] for tree in trees]
        requests, table = [r for own in by_tree for r in own], table.to(model.device)
        generator = torch.Generator(model.device).manual_seed(0)
        while live := [number for number, request in enumerate(requests) if not request.done]:
            logits = pages.step([requests[number] for number in live], table[live])
            for number, token in zip(live, _pick(logits, decoding, generator), strict=True):
                requests[number].take(token, decoding)
    finally:
        attach(model, None)  # frees the pages
    return [[request.answer for request in own] for own in by_tree]


def on_copies(
    model: Any, tree: Tree, decoding: Decoding, policy: Policy | None, cache_tokens: int
) -> list[list[int]]:
    """For any model. Branches at one place step together, each on a copy of the text's cache.

    A question's tokens past the length of the shortest are run as decode steps.
    """
    attach(model, policy)
    generator, answers = torch.Generator(model.device).manual_seed(0), []

    def run(tokens: list[list[int]], cache: Any) -> Any:
        ids = torch.tensor(tokens, device=model.device)
        return model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)

    for at, group in groupby(tree.branches, lambda branch: branch.at):
        fork, size = max(at - PAGE_SIZE, 1), max(cache_tokens // at, 1)
        shared = run([tree.trunk[:fork]], None).past_key_values
        waiting = [_Request(fork, tree.trunk[fork:at] + b.tokens, b.max_tokens) for b in group]
        for requests in (waiting[i : i + size] for i in range(0, len(waiting), size)):
            cache = copy.deepcopy(shared)
            cache.reorder_cache(torch.zeros(len(requests), dtype=torch.long, device=model.device))
            while not all(request.done for request in requests):
                count = min(len(request.pending) for request in requests)
                logits = run([r.pending[:count] for r in requests], cache).logits[:, 0]
                for request, token in zip(
                    requests, _pick(logits, decoding, generator), strict=True
                ):
                    del request.pending[:count]
                    if not request.pending:
                        request.take(token, decoding)
        answers += [request.answer for request in waiting]
    return answers
