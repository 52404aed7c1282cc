"""An engine's FP8 query, as the kernels get it."""

import pytest
import torch
from attention_cases import DEVICE

from thresher.attention.backends.cpu import backend as cpu

kernel = pytest.importorskip("thresher.attention.backends.triton.widen")


@pytest.mark.parametrize(("heads", "head_dim"), [(6, 64), (40, 128)])
@pytest.mark.parametrize("scales", [[0.3], [0.25, 3.1]], ids=["shared", "by-head"])
def test_it_is_the_stored_value_times_its_kv_head_s_scale(heads, head_dim, scales):
    torch.manual_seed(0)
    fused = (torch.randn(5, heads + 4, head_dim, device=DEVICE) * 20).to(torch.float8_e4m3fn)
    query, scales = fused[:, :heads], torch.tensor(scales, device=DEVICE).expand(2)
    expected = (query.float() * scales.repeat_interleave(heads // 2)[:, None]).half()
    for widen in cpu.widen, kernel.widen:
        assert torch.equal(widen(query, scales, torch.float16), expected)
