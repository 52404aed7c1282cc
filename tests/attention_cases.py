"""Runs a `Problem` through one backend of `SparseAttention`."""

import oracles
import torch

from thresher.attention.api import SparseAttention
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.policy.routing import Routing
from thresher.policy.rule import SCREENED, DecodeScreen, Phase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INT4 = SCREENED.with_settings(decode_screen=DecodeScreen.INT4)


def skipping_at(heads, value=1e-3, device=DEVICE):
    thresholds = Thresholds(torch.full((1, heads), value, device=device))
    return Skipping(thresholds, thresholds)


class Layer:
    """A planned problem. `skipping` is a `Skipping`, or one threshold for all heads."""

    def __init__(self, problem, backend, rule=SCREENED, skipping=None, softmax=None, routing=None):
        heads, head_dim = problem.q.shape[1:]
        skipping = (
            skipping_at(heads, skipping, problem.q.device)
            if isinstance(skipping, float)
            else skipping
        )
        self.problem, self.rule, self.skipping = problem, rule, skipping or Skipping()
        self.softmax, self.routing = softmax or Softmax(head_dim**-0.5), routing or Routing()
        self.attention = SparseAttention.for_batch(
            problem.q,
            problem.kv,
            problem.batch,
            rule,
            lambda _: self.skipping,
            self.routing,
            backend,
        )

    @property
    def space(self):
        return self.attention._kernels.space

    @property
    def reference(self):
        return Layer(self.problem, "cpu", self.rule, self.skipping, self.softmax, self.routing)

    def attend(self, out, stats=None):
        self.attention.attend(0, self.problem.q, self.problem.kv, out, self.softmax, stats)
        return out

    def screen(self):
        return self.attention.screen(0, self.problem.q, self.problem.kv, self.softmax)

    def assert_matches_reference(self):
        """Returns the output and the counts. Rows that no kernel owns must stay untouched."""
        out, stats, counted = torch.full_like(self.problem.q, 7.0), TileStats(), TileStats()
        expected = self.reference.attend(out.float(), counted)
        assert (
            oracles.row_error(self.attend(out, stats), expected) < 1.5 * torch.finfo(out.dtype).eps
        )
        assert [stats.tiles(p) for p in Phase] == [counted.tiles(p) for p in Phase]
        return out, stats
