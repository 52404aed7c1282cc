"""In a graph, the key copy's store and sampled decode start before the last kernel has ended."""

from dataclasses import replace

import pytest
import torch
from attention_cases import Layer

from thresher.attention import backends
from thresher.attention.api import with_key_copy
from thresher.bench.cases import planted
from thresher.gpu.devices import is_hopper
from thresher.gpu.switches import Switch, SwitchedGraph
from thresher.policy.rule import SAMPLED

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("between", ["on", "disabled", "pruned"])
def test_each_layer_sees_what_the_one_before_it_wrote(between):
    """A layer's query, newest key and value all come from the last one's output. Another kernel
    lies between the store and decode, as vLLM's own attention does."""
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    problem = planted([(1, 5001)] * 2, sparsity=0.5, num_q_heads=4, num_kv_heads=4, device="cuda")
    problem = replace(problem, kv=with_key_copy(problem.kv, 4))
    layer = Layer(problem, "sm90", SAMPLED.with_settings(decode_screen="int4"), 0.03)
    q, out, spare = problem.q, torch.empty_like(problem.q), torch.zeros(1, device="cuda")
    slots = problem.batch.page_table[:, 5000 // 16].long() * 16 + 5000 % 16
    start, dense, ours = torch.randn_like(q), Switch("dense"), Switch("ours")
    weights = (torch.randn(512, 512, device="cuda") / 512**0.5).to(q)
    dense.prunes = ours.prunes = between == "pruned"

    def model():
        out.copy_(start)
        for _ in range(8):
            torch.mm(out.flatten(1), weights, out=q.view(2, -1))
            backends.writer(q.device)(problem.kv, slots, q, q)
            dense.run(spare.add_, 1)
            ours.run(layer.attend, out)

    model()
    with torch.cuda.graph(graph := SwitchedGraph()):
        model()
    dense.on = between == "on"
    assert len(graph._pruned) == 2 * (between == "pruned")
    for _ in range(50):
        start.normal_(std=2)
        graph.replay()
        replayed = out.clone()
        model()
        assert torch.equal(replayed, out)
    assert spare.item() == 8 * (1 + 100 * dense.on)
