"""Runs in an engine's worker: replays a sample's phases and compares logits with dense ones."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from thresher.attention.api import SparseAttention
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Calibrated
from thresher.calibration import references
from thresher.calibration.collector import Collector
from thresher.calibration.engine import Extras
from thresher.calibration.replay import Layer, Segment, segments
from thresher.calibration.samples import Sample
from thresher.gpu.stopwatch import Stopwatch
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen, Phase, find_rule

COMPARED_ROWS = 256
"""Logits are kept and compared in pieces of this many positions, to bound temporary memory."""


class Recorder:
    """A dense pass over a sample stores its predictions, and one with a policy is compared."""

    def __init__(self, decode_screen: DecodeScreen) -> None:
        self.active, self.collector, self._decode_screen = False, Collector(), decode_screen
        self._references: dict[int, list[references.Reference]] = {}

    def begin(self, sample: Sample, policy: Policy | None, extras: Extras) -> None:
        self.active = True
        if extras.collect:
            rule = find_rule(extras.collect).with_settings(decode_screen=self._decode_screen)
            self.collector.rules = [rule.with_settings(n) for n in extras.strides] or [rule]
        self._stopwatch = Stopwatch() if extras.timed else None
        self._thresholds: dict[Layer, Calibrated] = {}
        self._sample, self._policy = sample, policy
        self._skips = policy is not None and any(policy.min_length(phase) for phase in Phase)
        self._positions = torch.tensor(sample.positions, dtype=torch.long)
        self._stats = {w.length: {phase: TileStats() for phase in Phase} for w in sample.windows}
        self._segments: dict[tuple[int, int], list[Segment]] = {}
        self._key, self._kept_logits = hash(tuple(sample.tokens)), extras.kept_logits
        self._targets = torch.tensor(sample.tokens)[self._positions + 1]  # those yet to come
        self._figures: list[Tensor] = []
        self._leads = True  # of the ranks that share a layer, the first alone keeps logits
        if policy is None:
            self._references[self._key] = []

    def attend(
        self,
        layer: Layer,
        q: Tensor,
        kv: PagedKV,
        pages: Tensor,
        start: int,
        softmax: Softmax,
        out: Tensor,
    ) -> bool:
        """Takes the sample's queries from position `start` on, whose keys are in `pages`.

        Returns whether it wrote `out`; if not, the engine must run its dense attention.
        """
        self._leads = layer.heads.start == 0
        if not self._skips and not self.collector.rules:
            return False
        if (key := (start, pages.data_ptr())) not in self._segments:
            self._segments[key] = list(segments(self._sample, start, start + len(q), pages))
        parts = [(s, slice(s.start - start, s.end - start)) for s in self._segments[key]]
        if self._policy is None:
            for segment, rows in parts:
                self.collector.measure(layer, segment, rows, q[rows], kv, softmax)
            return False
        if layer not in self._thresholds:
            where = layer.heads, len(self._sample.tokens), q.device, {layer.index: layer.name}
            self._thresholds[layer] = Calibrated(self._policy, *where).load()
        rule, thresholds = self._policy.rule, self._thresholds[layer]

        def run(q: Tensor, batch: RaggedBatch, out: Tensor, stats: TileStats | None) -> None:
            continues = segment.continues(batch)
            attention = SparseAttention.for_batch(
                q, kv, batch, rule, thresholds, continues=continues
            )
            attention.attend(layer.index, q, kv, out, softmax, stats)

        for segment, rows in parts:
            stats = self._stats[segment.window.length]
            calls = segment.calls  # their first use copies from the host, which is not to be timed
            with self._stopwatch.running(q.device) if self._stopwatch else nullcontext():
                for own, batch in calls:
                    is_first = not own.start and segment.start < segment.middle
                    run(
                        q[rows][own],
                        batch,
                        out[rows][own],
                        stats[Phase.PREFILL] if is_first else None,
                    )
            if segment.counted:
                steps = q[rows][segment.counted[0]]
                run(steps, segment.counted[1], torch.empty_like(steps), stats[Phase.DECODE])
        return True

    def wanted(self, start: int, end: int) -> Tensor:
        """The rows of the chunk from `start` to `end` whose logits `record` must be given."""
        return self._positions[(self._positions >= start) & (self._positions < end)] - start

    def record(self, logits: Tensor) -> None:
        """Passes over one sample must cut it into the same chunks."""
        for rows in logits.split(COMPARED_ROWS) if self._leads else ():
            targets = self._targets[: len(rows)].to(rows.device)
            self._targets, dense = self._targets[len(rows) :], self._references[self._key]
            if self._policy is None:
                dense.append(references.keep(rows, targets, self._kept_logits))
            else:
                self._figures.append(references.compare(dense[len(self._figures)], rows, targets))

    def finish(self) -> dict[str, Any]:
        """Tiles by window and phase, and after a pass with a policy, figures by position."""
        self.active, self.collector.rules = False, ()
        tiles = [[stats[phase].tiles(phase) for phase in Phase] for stats in self._stats.values()]
        report: dict[str, Any] = {"tiles": tiles}
        if self._stopwatch:
            report["ms"] = self._stopwatch.ms()
        if self._figures:  # only one rank has any
            report |= zip(references.FIGURES, torch.cat(self._figures, 1).tolist(), strict=True)
        return report

    def forget(self) -> None:
        """Frees the stored dense predictions."""
        self._references.clear()
