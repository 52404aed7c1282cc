"""Two processes on one GPU, over gloo, as NCCL takes a GPU only once. As a script, one rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dsa_cases import make_case

from thresher.bench.dsa_cases import IndexerCase
from thresher.dsa import Shard
from thresher.dsa.operations import Indexer
from thresher.dsa.rows import Deal, Link, Ranks
from thresher.dsa.synthetic import Source

WORLD, K = 2, 2048
LENGTHS = [(1, 20000), (3, 9000), (1, 1), (1100, 12001), (2, 5000)]


@pytest.mark.gpu
def test_two_ranks_give_one_rank_s_result(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    commands = ([sys.executable, __file__, str(n), tmp_path / "store"] for n in range(WORLD))
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(180) for rank in ranks] == [0] * WORLD
    finally:
        for rank in ranks:
            rank.kill()


class ThroughTheHost(Shard):
    def gather(self, own):
        return [part.to(own.device) for part in super().gather(own.cpu())]


def dealt(ranks, q, weights, cache, batch):
    indices = batch.kv_lens.new_empty((len(q), K))
    indexer = Indexer(len(q), q.shape[1], q.device, Shard())
    Deal(indexer, batch, len(q), 64 * batch.page_table.shape[1], ranks).select(
        q, weights, cache, indices
    )
    return indices


def run_rank(rank, store, device):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD)
    ranks = Ranks(rank, WORLD, lambda own: torch.cat(ThroughTheHost(rank, WORLD).gather(own)))
    assert Link.measure(ranks, K, device).latency > 0

    def tied(shard=None):
        case = make_case(LENGTHS, padding=1, shard=shard, heads=64).to(device)
        case.mla_q = case.mla_q.bfloat16()
        return case

    whole = tied()
    expected = whole.select(K)
    assert torch.equal(
        dealt(ranks, whole.q, whole.weights, whole.index_cache, whole.batch), expected
    )
    for interleave in 1, 64:
        shard = ThroughTheHost(rank, WORLD, interleave)
        own = tied(shard)
        assert torch.equal(own.select(K, shard=shard), expected)
        results = own.attend(expected, shard=shard), whole.attend(expected)
        torch.testing.assert_close(*results, atol=0.03, rtol=0.02)
    # With real numbers, a token's rounding must not depend on which others share its work.
    real = IndexerCase.of(Source(2, 500, 30000, device))
    assert torch.equal(dealt(ranks, real.q, real.weights, real.cache, real.batch), real.run())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2], torch.device("cuda:0"))
