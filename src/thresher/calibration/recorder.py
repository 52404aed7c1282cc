"""Runs in an engine's worker: replays a sample's phases and compares logits with dense ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thresher.calibration.collect import LOG2_GRID, Tally, kept_tiles, squared_errors
from thresher.calibration.samples import Sample, Window
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.calibration import MEASURED_FROM
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import BLOCK_ROWS, Phase, Rule
from thresher.skip import attention
from thresher.skip.options import Routing, Scoring, Skipping
from thresher.skip.stats import TileStats

ERROR_ROWS = 128
"""Queries per text, length and phase whose error is measured."""

PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
"""What models call their attention's output projection."""


@dataclass(frozen=True)
class Layer:
    """An attention layer, of which this rank holds the query `heads`."""

    index: int
    name: str
    heads: range


@dataclass(frozen=True)
class Segment:
    """The part of a chunk inside one window: prefill from `start`, decode from `middle`."""

    window: Window
    start: int
    middle: int
    end: int

    def batch(self, pages: Tensor) -> RaggedBatch:
        """The prefill as one request and each decode step as its own, all on the same `pages`."""
        ends = np.arange(self.middle, self.end + 1)
        kv_lens = np.concatenate([[self.middle * (self.middle > self.start)], ends[1:]])
        starts = np.concatenate([[0], ends - self.start])
        table = pages.expand(len(kv_lens), -1)
        return RaggedBatch(table, pages.new_tensor(starts), pages.new_tensor(kv_lens))


class Recorder:
    """A dense pass over a sample stores its logits; a pass with a policy is compared with them."""

    def __init__(self) -> None:
        self.active = False
        self._references: dict[int, Tensor] = {}
        self._tallies: dict[tuple[Layer, int, Phase], Tally] = {}
        self._projections: dict[int, Callable[[Tensor], Tensor]] = {}
        self._grams: dict[int, Tensor] = {}
        self._norms: Tensor | None = None
        self._collect: Rule | None = None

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
        decoder_layer.register_forward_pre_hook(self._note_residual, with_kwargs=True)

    def _note_residual(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._collect is None:
            return
        # vLLM passes the stream as two addends, transformers as one.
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

    def begin(self, sample: Sample, policy: Policy | None, collect: Rule | None) -> None:
        self.active = True
        self._sample, self._policy, self._collect = sample, policy, collect
        self._skips = policy is not None and any(policy.min_length(phase) for phase in Phase)
        self._positions = torch.tensor(sample.positions)
        self._stats = {window.length: TileStats() for window in sample.windows}
        self._batches: dict[tuple[int, int, int], RaggedBatch] = {}
        self._logits: list[Tensor] = []

    def _segments(self, start: int, end: int) -> Iterator[Segment]:
        previous = 0
        for window in self._sample.windows:
            low, high = max(start, previous), min(end, window.length)
            if low < high:
                yield Segment(window, low, min(max(window.decode_start, low), high), high)
            previous = window.length

    def attend(
        self,
        layer: Layer,
        q: Tensor,
        kv: PagedKV,
        pages: Tensor,
        start: int,
        scoring: Scoring,
        out: Tensor,
    ) -> bool:
        """Takes the sample's queries from position `start` on, whose keys are in `pages`.

        Returns whether it wrote `out`; if not, the engine must run its dense attention.
        """
        if not self._skips and self._collect is None:
            return False
        skipping = Skipping()
        if self._policy:
            length = len(self._sample.tokens)
            skipping = Skipping.from_policy(
                self._policy, layer.index, layer.name, layer.heads, length, q.device
            )
        for segment in self._segments(start, start + len(q)):
            rows = slice(segment.start - start, segment.end - start)
            key = segment.start, segment.end, pages.data_ptr()
            if key not in self._batches:
                self._batches[key] = segment.batch(pages)
            batch = self._batches[key]
            if self._collect:
                norms = None if self._norms is None else self._norms[rows]
                self._measure(layer, segment, q[rows], kv, batch, scoring, norms)
            else:
                attention.attend(
                    q[rows],
                    kv,
                    batch,
                    out[rows],
                    skipping=skipping,
                    scoring=scoring,
                    routing=Routing(),
                    stats=self._stats[segment.window.length],
                )
        return self._collect is None

    def _measure(
        self,
        layer: Layer,
        segment: Segment,
        q: Tensor,
        kv: PagedKV,
        batch: RaggedBatch,
        scoring: Scoring,
        norms: Tensor | None,
    ) -> None:
        rule, window = self._collect or Rule.SCREENED, segment.window
        weights = attention.screen(q, kv, batch, rule=rule, scoring=scoring, routing=Routing())
        k, v = kv.gather(batch.page_table[0], segment.end)
        # A lone prefill token is screened as a decode step, as in serving; it is passed over here.
        first = segment.start if len(weights[Phase.PREFILL]) else segment.middle
        spans = {
            Phase.PREFILL: (
                int(window.decode_start * MEASURED_FROM),
                window.decode_start,
                first,
                segment.middle,
            ),
            Phase.DECODE: (window.decode_start, window.length, segment.middle, segment.end),
        }
        for phase, (low, high, begin, end) in spans.items():
            if begin == end:
                continue
            wanted = np.unique(np.linspace(low, high - 1, ERROR_ROWS).astype(int))
            positions = torch.tensor(wanted[(wanted >= begin) & (wanted < end)], device=q.device)
            rows, blocks = positions - segment.start, weights[phase]
            # Under the `screened` rule a KV head's decode queries vote together.
            voters = q.shape[1] // len(k) if (phase, rule) == (Phase.DECODE, Rule.SCREENED) else 1
            if phase is Phase.DECODE:
                blocks = blocks[1:].unflatten(1, (-1, voters)).amax(2).repeat_interleave(voters, 1)
            own = blocks[(positions - begin) // (BLOCK_ROWS if phase is Phase.PREFILL else 1)]
            zeros = q.new_zeros((q.shape[1], len(LOG2_GRID)), dtype=torch.float64)
            tally = self._tallies.setdefault((layer, window.length, phase), Tally(zeros, zeros))
            tally.kept = tally.kept + kept_tiles(blocks[..., :: rule.tile_span])
            if len(rows):
                gram, own_norms = self._gram(layer, q), None if norms is None else norms[rows]
                error = squared_errors(q[rows], positions, own, k, v, scoring, gram, own_norms)
                error = error.unflatten(0, (-1, voters)).mean(1).repeat_interleave(voters, 0)
                tally.error, tally.rows = tally.error + error, tally.rows + len(rows)

    def wanted(self, start: int, end: int) -> Tensor:
        """The rows of the chunk from `start` to `end` whose logits `record` must be given."""
        return self._positions[(self._positions >= start) & (self._positions < end)] - start

    def record(self, logits: Tensor) -> None:
        self._logits.append(logits)

    def finish(self) -> dict[str, Any]:
        """Tiles by window and phase, and after a pass with a policy, figures by position."""
        self.active, self._collect = False, None
        tiles = [[stats.tiles(phase) for phase in Phase] for stats in self._stats.values()]
        report: dict[str, Any] = {"tiles": tiles}
        if self._logits:  # only some ranks have any
            logits, key = torch.cat(self._logits), hash(tuple(self._sample.tokens))
            self._logits = []
            if self._policy is None:
                self._references[key] = logits.cpu()
            else:
                targets = torch.tensor(self._sample.tokens)[self._positions + 1]
                report |= _compare(self._references[key], logits, targets)
        return report

    def collected(self) -> list[dict[str, Any]]:
        """Hands over the tallies. `kept` and `error` are `[heads][thresholds]`."""
        tallies, self._tallies = self._tallies, {}
        return [
            {
                "layer": layer.index,
                "first_head": layer.heads.start,
                "length": length,
                "phase": phase.value,
                "kept": tally.kept.tolist(),
                "error": (tally.error / max(tally.rows, 1)).tolist(),
            }
            for (layer, length, phase), tally in tallies.items()
        ]

    def forget(self) -> None:
        """Frees the stored dense logits."""
        self._references.clear()


def _compare(dense: Tensor, sparse: Tensor, targets: Tensor) -> dict[str, list[float]]:
    parts = []
    for p, q, target in zip(dense.split(256), sparse.split(256), targets.split(256), strict=True):
        p, q = p.to(q.device).float().log_softmax(-1), q.float().log_softmax(-1)
        target, p_top, q_top = target.to(q.device), p.argmax(-1), q.argmax(-1)
        kl = torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(-1).clamp(min=0)
        nlls = [-x.gather(1, target[:, None])[:, 0] for x in (q, p)]
        parts.append(torch.stack([kl, *nlls, p_top == q_top, q_top == target, p_top == target]))
    names = "kl", "nll", "dense_nll", "agree", "hit", "dense_hit"
    return dict(zip(names, torch.cat(parts, 1).tolist(), strict=True))
