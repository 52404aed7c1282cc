"""Runs a `Problem` through one backend of `SparseAttention`."""

import oracles
import pytest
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

    def __init__(
        self,
        problem,
        backend,
        rule=SCREENED,
        skipping=None,
        softmax=None,
        routing=None,
        continues=None,
    ):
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
            continues,
        )
        self.continues = continues

    @property
    def space(self):
        return self.attention._kernels.space

    @property
    def reference(self):
        return Layer(
            self.problem,
            "cpu",
            self.rule,
            self.skipping,
            self.softmax,
            self.routing,
            self.continues,
        )

    def attend(self, out, stats=None):
        self.attention.attend(0, self.problem.q, self.problem.kv, out, self.softmax, stats)
        return out

    def screen(self):
        return self.attention.screen(0, self.problem.q, self.problem.kv, self.softmax)

    def assert_matches_reference(self, reference=None, roundings=1.5):
        """Returns the output and the counts. Rows that no kernel owns must stay untouched."""
        out, stats, counted = torch.full_like(self.problem.q, 7.0), TileStats(), TileStats()
        expected = (reference or self.reference).attend(out.float(), counted)
        assert (
            oracles.row_error(self.attend(out, stats), expected)
            < roundings * torch.finfo(out.dtype).eps
        )
        assert [stats.tiles(p) for p in Phase] == [counted.tiles(p) for p in Phase]
        return out, stats


# Chunks that start and end off every boundary, decode rows, and requests that only pad.
MIXED = [(1, 1100), (300, 811), (0, 0), (1, 1), (129, 129), (1, 577), (7, 700)]
LONG = [(1, 9000), (1531, 9777), (1, 130), (4097, 4097), (255, 5000), (0, 0)]


def shape(q_heads, kv_heads, head_dim, page_size, dtype, lengths, *, gpu=True, **more):
    options = {"num_q_heads": q_heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    options |= {"page_size": page_size, "dtype": dtype, "lengths": lengths, **more}
    name = f"{q_heads}q-{kv_heads}kv-d{head_dim}-page{page_size}-{str(dtype)[6:]}"
    return pytest.param(options, id=name, marks=[pytest.mark.gpu] * gpu)


SHAPES = [
    shape(3, 1, 64, 48, torch.float16, MIXED, gpu=False),
    shape(2, 2, 128, 16, torch.float16, MIXED[:4], gpu=False, heads_first=True),
    shape(32, 8, 128, 16, torch.bfloat16, LONG),
    shape(16, 4, 64, 1040, torch.bfloat16, LONG, heads_first=True),
    shape(8, 1, 256, 32, torch.bfloat16, LONG),
    shape(40, 2, 64, 16, torch.float16, MIXED),
]
SMALL = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 64, "dtype": torch.float16}
