"""Tensor-parallel ranks that share the indexer's rows, on a GPU if there is one."""

import numpy as np
import pytest
import torch
from dsa_cases import RAGGED, expected_indices, make_case
from hypothesis import given
from hypothesis import strategies as st

from thresher.dsa import Shard
from thresher.dsa.operations import Indexer
from thresher.dsa.rows import TURN, Deal, Link, Ranks, Share

DEVICE, K = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), 24
BATCHES = st.one_of(
    st.sampled_from(list(RAGGED.values())),
    st.tuples(
        st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), min_size=1, max_size=4),
        st.integers(1, 3),
    ),
)


def selected(kind, case, *more, pick=slice(None)):
    case, count = case.to(DEVICE), len(case.q)
    indexer, max_len = Indexer(count, 64, DEVICE, Shard()), 64 * case.page_table.shape[1]
    indices = case.page_table.new_full((count + 1, K), -7)
    q = case.q.view(torch.uint8)[pick].view(case.q.dtype)
    kind(indexer, case.batch, count, max_len, *more).select(
        q, case.weights[pick], case.index_cache, indices
    )
    return indices.tolist()


@given(BATCHES, st.sampled_from([0, 0.5, 0.9]), st.booleans())
def test_any_share_of_the_tokens_gets_their_own_indices(batch, share, picked):
    case = make_case(*batch, heads=64)
    tokens = np.flatnonzero(np.random.default_rng(0).random(len(case.q)) < share)
    rows = selected(Share, case, tokens, picked, pick=tokens if picked else slice(None))
    whole = expected_indices(case, batch[0], K)
    assert rows == [whole[token] for token in tokens] + [[-7] * K] * (len(rows) - len(tokens))


@given(BATCHES, st.sampled_from([2, 3, 8]))
def test_dealt_rows_come_back_as_one_rank_s_ties_included(batch, world):
    case, parts = make_case(*batch, heads=64), []
    case.weights[::3] = 0

    def keep(own):
        parts.append(own)
        return own.repeat(world, 1)

    for rank in range(world):
        selected(Deal, case, Ranks(rank, world, keep))
    rows = selected(Deal, case, Ranks(world - 1, world, lambda _: torch.cat(parts)))
    assert rows == [*expected_indices(case, batch[0], K), [-7] * K]
    assert len(parts[0]) < len(case.q) / world + TURN


@pytest.mark.parametrize(
    ("gigabytes", "tokens", "keys", "pays"),
    [
        (300, 4096, 131072, True),
        (300, 4096, 8192, True),
        (10, 4096, 8192, False),
        (300, 64, 8192, False),
        (300, TURN, 1 << 24, False),  # one rank would take them all
    ],
)
def test_rows_are_dealt_only_where_that_saves_more_than_it_costs(gigabytes, tokens, keys, pays):
    link = Link(8, 30e-6, 7 * 4 * 2048 / (gigabytes * 1e9))
    assert link.pays(tokens, tokens * keys * 64) is pays
