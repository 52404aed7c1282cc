"""Tallies, during dense passes, what each head would keep and lose at each threshold."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thresher.attention.api import SparseAttention
from thresher.attention.rules.draws import draws
from thresher.attention.softmax import Softmax
from thresher.calibration.replay import Layer, Segment
from thresher.calibration.thresholds import Queries, kept_entries
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.calibration import MEASURED_FROM
from thresher.policy.rule import BLOCK_ROWS, Phase, Rule

ERROR_ROWS = 128
"""Queries per text, length and phase whose error is measured."""

COUNTED_EVERY = 17
"""One in so many of prefill's single keys is enough to tell the share that is kept."""

PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
"""What models call their attention's output projection."""


@dataclass
class Tally:
    """Sums for one layer and length, and for prefill's query stride or, under None, for decode.

    `kept` and `error` become `[heads, thresholds]`.
    """

    kept: Any = 0
    error: Any = 0
    rows: int = 0


class Collector:
    def __init__(self) -> None:
        # During a pass that collects: one rule, with each query stride to tally prefill under.
        self.rules: Sequence[Rule] = ()
        self._tallies: dict[tuple[Layer, int, int | None], Tally] = defaultdict(Tally)
        self._projections: dict[int, Callable[[Tensor], Tensor]] = {}
        self._grams: dict[int, Tensor] = {}
        self._norms: Tensor | None = None

    def watch(
        self,
        index: int,
        decoder_layer: nn.Module,
        attention_module: nn.Module,
        project: Callable[[Any, Tensor], Tensor],
    ) -> None:
        """Lets a layer's errors be weighed by what they add to the residual stream.

        `project(module, x)` applies this rank's part of an output projection.
        """
        found = (getattr(attention_module, name, None) for name in PROJECTIONS)
        projection = next((module for module in found if module is not None), None)
        if projection is not None:
            self._projections[index] = lambda x: project(projection, x)
        entrance = getattr(decoder_layer, "input_layernorm", decoder_layer)
        entrance.register_forward_pre_hook(self._note_residual, with_kwargs=True)

    def _note_residual(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.rules:
            return
        # vLLM's fused norms take the stream as two addends.
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        inputs = [x for x in inputs if x.is_floating_point()]
        stream = sum(x.float() for x in inputs if x.shape == inputs[0].shape)
        self._norms = stream.norm(dim=-1).flatten() if isinstance(stream, Tensor) else None

    def _gram(self, layer: Layer, q: Tensor) -> Tensor | None:
        if layer.index in self._projections and layer.index not in self._grams:
            project, (_, heads, head_dim) = self._projections[layer.index], q.shape
            identity = torch.eye(heads * head_dim, dtype=q.dtype, device=q.device)
            weight = project(identity).float() - project(torch.zeros_like(identity[:1])).float()
            weight = weight.view(heads, head_dim, -1)
            self._grams[layer.index] = weight @ weight.mT
        return self._grams.get(layer.index)

    def measure(
        self, layer: Layer, segment: Segment, rows: slice, q: Tensor, kv: PagedKV, softmax: Softmax
    ) -> None:
        """`q` holds the segment's queries, which are `rows` of the chunk being run."""
        rule, window = self.rules[0], segment.window
        group = rule.team_heads(q.shape[1] // kv.num_kv_heads, 1) if rule.shares_decode_lists else 1
        k, v = kv.gather(segment.pages, segment.end)

        def screen(q: Tensor, batch: RaggedBatch, rule: Rule) -> tuple[Tensor, Tensor]:
            """Prefill's scores by block and head, and decode's by step and list."""
            attention = SparseAttention.for_batch(
                q, kv, batch, rule, continues=segment.continues(batch)
            )
            scores = attention.screen(layer.index, q, kv, softmax)
            return scores[Phase.PREFILL], scores[Phase.DECODE].unflatten(1, (-1, group)).amax(2)

        def count(stride: int | None, positions: Tensor, scores: Tensor) -> None:
            """Of the work items that start at `positions`."""
            thin = COUNTED_EVERY if stride and rule.prefill_keys == 1 else rule.span
            scores, step = scores[..., ::thin].float(), 1 if stride else group
            drawn: Tensor | float = 1.0
            if (floor := rule.min_probability(Phase.PREFILL if stride else Phase.DECODE)) < 1:
                heads = torch.arange(layer.heads.start, layer.heads.stop, step, device=q.device)
                drawn = draws(layer.index, heads, positions, scores.shape[2]).clamp_(min=floor)
            kept = kept_entries(scores, drawn).repeat_interleave(step, 0)
            self._tallies[layer, window.length, stride].kept += kept

        def judged(span: range, here: range) -> Tensor:
            """The positions in `here` of those that are spread over `span`."""
            wanted = np.unique(np.linspace(span.start, span.stop - 1, ERROR_ROWS).astype(int))
            return torch.tensor([p for p in wanted.tolist() if p in here], device=q.device)

        def add_errors(stride: int | None, positions: Tensor, scores: Tensor) -> None:
            """`scores` are those of the work item of each query at `positions`."""
            own = positions - segment.start
            norms = None if self._norms is None else self._norms[rows][own]
            queries = Queries(q[own], positions, k, v, softmax, self._gram(layer, q), norms)
            if (floor := rule.min_probability(Phase.PREFILL if stride else Phase.DECODE)) < 1:
                error = queries.sampling_errors(scores, floor)
            elif stride:
                error = queries.squared_errors(scores, rule.prefill_keys)
            else:
                scores = scores.repeat_interleave(group, 1)
                error = queries.squared_errors(scores, rule.decode_keys)
                error = error.unflatten(0, (-1, group)).mean(1).repeat_interleave(group, 0)
            tally = self._tallies[layer, window.length, stride]
            tally.error, tally.rows = tally.error + error.double(), tally.rows + len(own)

        prefill, decode = range(segment.start, segment.middle), range(segment.middle, segment.end)
        span = range(int(window.decode_start * MEASURED_FROM), window.decode_start)
        # A lone prefill token is a decode step, as in serving.
        for variant in self.rules if len(prefill) > 1 else ():
            blocks, stride = screen(q, segment.prefill, variant)[0], variant.query_stride
            count(stride, torch.tensor(prefill[::BLOCK_ROWS], device=q.device), blocks)
            if len(positions := judged(span, prefill)):
                add_errors(stride, positions, blocks[(positions - segment.start) // BLOCK_ROWS])
        if len(positions := judged(range(window.decode_start, window.length), decode)):
            scores = screen(q[positions - segment.start], segment.steps(positions), rule)[1]
            add_errors(None, positions, scores)
        if segment.counted:
            counted, batch = segment.counted
            count(None, segment.start + counted, screen(q[counted], batch, rule)[1])

    def collected(self) -> list[dict[str, Any]]:
        """Hands over the tallies. `kept` and `error` are `[heads][thresholds]`."""
        tallies, self._tallies = self._tallies, defaultdict(Tally)
        return [
            {
                "layer": layer.index,
                "first_head": layer.heads.start,
                "length": length,
                "stride": stride,
                "kept": tally.kept.tolist(),
                "error": (tally.error / tally.rows).tolist(),
            }
            for (layer, length, stride), tally in tallies.items()
            if tally.rows
        ]
