"""What only a GPU can show about `paged_attention`."""

from importlib.util import find_spec

import oracles
import pytest
import torch

import thresher
from thresher.bench.cases import planted
from thresher.bench.peers import dense_peer, modelopt_peer

pytestmark = pytest.mark.gpu
MIXED = [(1, 5000), (700, 3000), (1, 300), (129, 129)]


@pytest.mark.parametrize("rule", ["screened", "blasst"])
def test_a_graph_replays_with_other_lengths_and_nothing_syncs(rule):
    problem, stats = planted(MIXED, sparsity=0.7, device="cuda"), thresher.TileStats()
    thresher.paged_attention(*problem.tensors, rule=rule, stats=stats)
    torch.cuda.set_sync_debug_mode("error")
    try:
        thresher.paged_attention(*problem.tensors, rule=rule, stats=stats)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = thresher.paged_attention(*problem.tensors, rule=rule, stats=stats)
    problem.batch.kv_lens.copy_(torch.tensor([4001, 2222, 0, 129]))
    problem.batch.cu_seqlens_q.copy_(torch.tensor([0, 400, 401, 402, 500]))
    stats.reset()
    graph.replay()
    assert oracles.row_error(out, oracles.dense(problem)) < 0.012
    assert stats.sparsity > 0.5


def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    thresher.paged_attention(*planted(MIXED, device="cuda").tensors)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call)
    )
    for lengths in ([(1, 17)], [(16, 4096)] * 16, [(2, 33), (1, 70000)], [(1111, 1111)]):
        thresher.paged_attention(*planted(lengths, device="cuda").tensors)
    assert [call["repr"] for call in compiled] == []


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_pages_past_two_to_the_31_elements(offset):
    problem = planted([(300, 1000), (1, 900)], sparsity=0.7, num_kv_heads=2, device="cuda")
    q, k, v, *batch = problem.tensors
    pitch = 2**31 // (len(k) // 2) // 16 * 16
    storage = q.new_empty(len(k) * pitch + 1)
    far_k, far_v = (
        storage.as_strided(k.shape, (pitch, 512, 256, 1), offset + at) for at in (0, 128)
    )
    out = thresher.paged_attention(q, far_k.copy_(k), far_v.copy_(v), *batch)
    assert oracles.row_error(out, oracles.dense(problem)) < 0.012


def test_workspace_at_128k_is_under_a_gibibyte():
    problem = planted([(131072, 131072)], sparsity=0.9, device="cuda")
    out, stats = torch.empty_like(problem.q), thresher.TileStats()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    thresher.paged_attention(*problem.tensors, out=out, stats=stats)
    assert torch.cuda.max_memory_allocated() - before < 300 << 20
    assert stats.sparsity == pytest.approx(0.9, abs=0.02)
    assert oracles.row_error(out[::97], dense_peer(problem, 128**-0.5).run()[::97]) < 0.012


def test_the_gpu_makes_the_cpus_decisions():
    problem = planted(MIXED, num_q_heads=4, num_kv_heads=2, seed=3)
    counts = []
    for device in ("cpu", "cuda"):
        stats = thresher.TileStats()
        thresher.paged_attention(*(t.to(device) for t in problem.tensors), 0.6, 0.5, stats=stats)
        counts.append(stats.tiles("decode"))
    assert counts[0] == counts[1]
    assert counts[0][1] > 0


@pytest.mark.skipif(not find_spec("modelopt"), reason="needs nvidia-modelopt 0.49")
@pytest.mark.parametrize("threshold", [1e-3, 0.5])
@pytest.mark.parametrize(
    ("q_len", "kv_len"),
    [(129, 129), (255, 255), (300, 300), (4097, 4097), (256, 512), (300, 4097), (1, 4097)],
)
def test_blasst_counts_equal_modelopts(q_len, kv_len, threshold):
    problem = planted([(q_len, kv_len)], sparsity=0.7, num_q_heads=16, device="cuda")
    q, k, v, page_table, starts, kv_lens = problem.tensors
    # Each tile of keys gets a size of its own, so that decisions fall on both sides of 0.5.
    sizes = torch.rand(kv_len // 128 + 1, generator=torch.Generator().manual_seed(0)) * 3
    k[page_table[0].long()] *= sizes.repeat_interleave(8)[
        : page_table.shape[1], None, None, None
    ].to(k)
    stats = thresher.TileStats()
    out = thresher.paged_attention(
        q, k, v, page_table, starts, kv_lens, None, threshold, "blasst", stats
    )
    expected = modelopt_peer(problem, threshold, measure_sparsity=True).run()
    assert stats.tiles() == (expected._sparsity_total, expected._sparsity_skipped)
    assert stats.tiles()[1] > 0
    assert oracles.row_error(out, expected) < 0.012
