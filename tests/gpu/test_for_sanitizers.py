"""The `sampled` CUDA kernels, without the references that a sanitizer slows."""

from dataclasses import replace

import pytest
import torch
from attention_cases import Layer

from thresher.attention.api import with_key_copy
from thresher.attention.stats import TileStats
from thresher.bench.cases import in_fp8, planted
from thresher.gpu.devices import is_hopper
from thresher.policy.routing import Routing
from thresher.policy.rule import SAMPLED, Phase

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("head_dim", "heads", "rows", "screen", "fp8"),
    [
        (128, 4, 1, "int4", False),
        (128, 8, 4, "int4", True),
        (64, 2, 1, "int2", False),
        (256, 1, 2, "int4", True),
    ],
)
def test_sampling_stays_near_dense_attention(head_dim, heads, rows, screen, fp8):
    """The longest lists are cut into parts."""
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    shape = {"num_q_heads": heads, "num_kv_heads": 1, "head_dim": head_dim, "device": "cuda"}
    problem = planted([(300, 6011), (rows, 3001), (1, 50)], sparsity=0.3, **shape)
    problem.kv.v.add_(3)
    problem = in_fp8(problem, *torch.full((2, 1), 0.5, device="cuda")) if fp8 else problem
    rule, stats = SAMPLED.with_settings(decode_screen=screen), TileStats()
    problem = replace(problem, kv=with_key_copy(problem.kv, rule.decode_screen.bits))
    dense, sparse = (
        Layer(problem, "sm90", rule, threshold, routing=Routing(rows)) for threshold in (0.0, 0.03)
    )
    expected = dense.attend(torch.empty_like(problem.q))
    out = sparse.attend(torch.empty_like(problem.q), stats)
    assert dense.space.cuts[0] > 0
    assert min(map(stats.sparsity_of, Phase)) > 0.1
    assert 0 < (out - expected).float().norm() < 0.05 * expected.float().norm()
