"""Queries go a block at a time, so memory is linear in length. Arithmetic is float32."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from thresher.attention import rules
from thresher.attention.call import Call, Spec, Step
from thresher.attention.runs import Run, runs
from thresher.attention.softmax import Softmax
from thresher.paging import key_copy
from thresher.paging.cache import PagedKV
from thresher.policy.routing import BreakEven, Routing
from thresher.policy.rule import Phase

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return logits.softmax(-1)
    return (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp()


def _attend_decode(q: Tensor, run: Run, keep: Tensor, entry_keys: int, softmax: Softmax) -> Tensor:
    """`[items, rows, num_q_heads, head_dim]`, from each team's part of `Reference.select`."""
    queries, positions = run.queries(q)
    logits = run.logits(queries, positions, softmax)
    keep = keep.float().transpose(0, 1)[:, None, :, None, :, None]
    biases = keep.clamp(min=1).log_().masked_fill_(keep == 0, -torch.inf)  # log(0) is slow
    logits.unflatten(-1, (-1, entry_keys)).unflatten(0, (-1, run.team_heads)).add_(biases)
    sinks = None if softmax.sinks is None else softmax.sinks[:, None, None, None]
    v = run.v[:, : logits.shape[-1]]
    probs = _softmax(logits, sinks).view(len(v), -1, v.shape[1])
    return (probs @ v).view(queries.shape).permute(1, 2, 0, 3)


def _attend_prefill(q: Tensor, run: Run, keep: Tensor, entry_keys: int, softmax: Softmax) -> Tensor:
    """The same for one block, which reads only the keys that it lists."""
    (block,) = run.items
    queries, positions = run.queries(q)
    listed = keep[0].repeat_interleave(entry_keys, -1)[:, : block.end]
    heads = []
    for head in range(len(queries)):
        kv_head, keys = head * len(run.k) // len(queries), listed[head].nonzero()[:, 0]
        logits = softmax.logits(queries[head, 0], run.k[kv_head].index_select(0, keys))
        if keep.is_floating_point():
            logits += listed[head, keys].log()
        logits[:, -block.rows :].masked_fill_(keys[-block.rows :] > positions.T, -torch.inf)
        sink = None if softmax.sinks is None else softmax.sinks[head]
        heads.append(_softmax(logits, sink) @ run.v[kv_head].index_select(0, keys))
    return torch.stack(heads, 1)[None]


class Backend:
    """See `backends.Backend`. It reads lengths on the host, so on a GPU it serves only tests."""

    description = "the PyTorch reference"
    workspace_bytes = 0

    @staticmethod
    def obstacle(spec: Spec) -> str | None:
        return None if spec.dtype in DTYPES else f"{spec.dtype} is not supported"

    @staticmethod
    def break_even(spec: Spec) -> BreakEven:
        """Speed is not its purpose, so it takes all that a calibration skips in."""
        return BreakEven(0.0, 0.0)

    def __init__(self, spec: Spec, routing: Routing, share: Self | None = None) -> None:
        self._spec, self._routing, self._reference = spec, routing, rules.reference(spec.rule)

    def plan(self, step: Step) -> Tensor:
        self._left = torch.empty_like(step.batch.kv_lens)
        self.plan_again(step)
        return self._left

    def plan_again(self, step: Step) -> None:
        ours = [r.number for r in step.batch.requests() if self._routing.phase(r.q_len, r.kv_len)]
        self._left.copy_(step.batch.kv_lens)[ours] = 0

    def signature(self, step: Step) -> None:
        return None

    def _runs(self, call: Call) -> Iterator[Run]:
        return runs(call, self._routing, self._spec.rule)

    def _select(self, call: Call, run: Run, seen: Tensor) -> Tensor:
        thresholds = call.skipping.of(run.phase)
        if thresholds is None:
            return seen[:, None].expand(-1, call.num_q_heads, -1)
        own = torch.stack([thresholds.at(i.threshold_row, i.request.kv_len) for i in run.items])
        scores = self._reference.screen(call.q, run, call.softmax)
        return self._reference.select(scores, own[..., None], run)

    def attend(self, call: Call) -> None:
        rule = self._spec.rule
        for run in self._runs(call):
            entry_keys = rule.entry_keys(run.phase)
            seen, _ = run.entries(entry_keys)
            keep = self._select(call, run, seen)[:, :: run.team_heads]
            attend_run = _attend_prefill if run.phase is Phase.PREFILL else _attend_decode
            outs = attend_run(call.q, run, keep, entry_keys, call.softmax)
            for item, rows in zip(run.items, outs, strict=True):
                call.out[item.token : item.token + item.rows] = rows
            if call.counters:
                tiles = call.num_q_heads * seen[:, :: rule.span].sum()
                skipped = tiles - run.team_heads * keep[..., :: rule.span].bool().sum()
                call.counters[run.phase].add_(torch.stack([tiles, skipped]))

    def screen(self, call: Call) -> dict[Phase, Tensor]:
        capacity, rule = self._spec.capacity, self._spec.rule

        def table(phase: Phase, rows: int) -> Tensor:
            shape = rows, call.num_q_heads, capacity.max_entries(rule, phase)
            return call.q.new_full(shape, -1.0, dtype=torch.float32)

        prefill = [table(Phase.PREFILL, 0)]
        decode = table(Phase.DECODE, call.step.batch.num_requests)
        for run in self._runs(call):
            scores = self._reference.screen(call.q, run, call.softmax)
            spare = capacity.max_entries(rule, run.phase) - scores.shape[-1]
            scores = pad(scores, (0, spare), value=-1.0)
            if run.phase is Phase.PREFILL:
                prefill.append(scores)
            else:
                decode[[item.request.number for item in run.items]] = scores
        return {Phase.PREFILL: torch.cat(prefill), Phase.DECODE: decode}


def write(kv: PagedKV, slots: Tensor, keys: Tensor, values: Tensor | None) -> None:
    """See `backends.Writer`."""
    assert kv.key_copy is not None
    key_copy.write(kv.key_copy, kv.page_size, slots, keys)
    if values is not None:
        (real,) = torch.where(slots[: len(keys)] >= 0)
        page, row = slots[real] // kv.page_size, slots[real] % kv.page_size
        kv.store(page, row, keys[real], values[real])


def widen(query: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """See `backends.widener`."""
    by_kv_head = query.float().unflatten(1, (len(scales), -1))
    return (by_kv_head * scales[:, None, None]).flatten(1, 2).to(dtype)
