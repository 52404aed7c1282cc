"""Real processes over gloo. Run as a script, this file is one rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dsa_cases import expected_indices, make_case
from hypothesis import given
from hypothesis import strategies as st

from thresher.dsa import Shard, operations

# In the second batch all but the first rank hold no keys.
BATCHES = [[(3, 700), (1, 1), (2, 70), (0, 0), (4, 259)], [(1, 1)]]
INTERLEAVES, K = (1, 4, 64), 48


def cases(shard=None):
    for lengths in BATCHES:
        case = make_case(lengths, padding=1, shard=shard)
        case.weights[0] = 0  # every score ties
        yield lengths, case


@given(st.integers(1, 5), st.sampled_from([1, 3, 64]), st.integers(0, 700))
def test_every_position_has_one_owner(world, interleave, length):
    positions, found = torch.arange(length), []
    for rank in range(world):
        shard = Shard(rank, world, interleave)
        local = shard.to_local(positions)
        local = local[local >= 0]
        assert local.tolist() == list(range(shard.local_length(torch.tensor(length))))
        found += shard.to_global(local).tolist()
    assert sorted(found) == positions.tolist()


def test_lengths_are_localised_token_by_token():
    assert Shard(1, 2).local_length(torch.tensor([8, 9, 10])).tolist() == [4, 4, 5]


@pytest.mark.parametrize("world", [2, 4])
def test_every_rank_gets_the_single_rank_result(world, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    commands = (
        [sys.executable, __file__, str(n), str(world), tmp_path / "store"] for n in range(world)
    )
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


def run_rank(rank, world, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    operations.MERGE_BYTES = 3 * 16 * world * K  # three tokens at a time
    for interleave in INTERLEAVES:
        shard = Shard(rank, world, interleave)
        for (lengths, whole), (_, own) in zip(cases(), cases(shard), strict=True):
            positions = own.select(K, shard=shard)
            assert positions.tolist() == expected_indices(whole, lengths, K)
            torch.testing.assert_close(own.attend(positions, shard=shard), whole.attend(positions))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
