"""The public call, on the CPU."""

import math

import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thresher
from thresher import ThresherError, TileStats
from thresher.bench.cases import paged, planted

SMALL = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "dtype": torch.float32}
RULES = st.sampled_from(["screened", "sampled", "blasst"])
LENGTHS = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 2, 63, 128, 129, 400]), st.integers(0, 900)).map(
        lambda pair: (pair[0], sum(pair))
    ),
    min_size=1,
    max_size=4,
)


def run(problem, **options):
    stats = TileStats()
    return thresher.paged_attention(*problem.tensors, **options, stats=stats), stats


def scores(q_len, key_scores):
    """One head in which every query gives key j the logit `key_scores[j]`, at scale 1."""
    q, rows = torch.zeros(q_len, 1, 16), torch.zeros(len(key_scores), 1, 32)
    q[..., 0], rows[:, 0, 0] = 1, key_scores
    rows[..., 16:] = torch.randn(len(key_scores), 1, 16, generator=torch.Generator().manual_seed(0))
    return paged(q, [rows], [q_len])


@given(LENGTHS, st.sampled_from([16, 48, 1040]), st.booleans(), st.sampled_from([None, 0]))
def test_with_skipping_off_it_is_dense(lengths, page_size, heads_first, threshold):
    problem = planted(lengths, **SMALL, page_size=page_size, heads_first=heads_first)
    out, stats = run(problem, threshold=threshold)
    torch.testing.assert_close(out.double(), oracles.dense(problem), rtol=1e-4, atol=1e-5)
    assert stats.sparsity == 0


@given(LENGTHS, RULES)
def test_a_request_does_not_depend_on_its_batch_mates(lengths, rule):
    problem = planted(lengths, sparsity=0.5, **SMALL)
    options = {"softmax_scale": 1.0, "threshold": 0.9, "rule": rule}
    out, stats = run(problem, **options)
    q, k, v, page_table, _, kv_lens = problem.tensors
    alone = TileStats()
    for number, token, q_len, _ in problem.batch.requests():
        own, rows = slice(number, number + 1), slice(token, token + q_len)
        batch = page_table[own], kv_lens.new_tensor([0, q_len]), kv_lens[own]
        expected = thresher.paged_attention(q[rows], k, v, *batch, **options, stats=alone)
        assert torch.equal(out[rows], expected)
    assert stats.tiles() == alone.tiles()


@given(LENGTHS, st.sampled_from([1e-3, 0.3, 0.9]))
def test_blasst_counts_are_the_papers(lengths, threshold):
    problem = planted(lengths, sparsity=0.4, **SMALL)
    problem.q[..., 1:] *= 3
    _, stats = run(problem, threshold=threshold, rule="blasst")
    assert stats.tiles() == oracles.blasst_counts(problem, threshold)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "tiles"),
    [
        (256, 256, (3, 1)),
        (255, 255, (3, 1)),
        (129, 129, (3, 1)),
        (300, 300, (6, 3)),
        (256, 512, (7, 5)),
    ],
)
def test_padding_rows_do_not_vote(q_len, kv_len, tiles):
    problem = scores(q_len, 20.0 * (torch.arange(kv_len) == 0))
    assert run(problem, softmax_scale=1.0, rule="blasst")[1].tiles() == tiles


@pytest.mark.parametrize(("threshold", "skipped"), [(1e-5, 0), (1e-3, 7), (0.1, 12)])
def test_the_threshold_is_a_weight_relative_to_the_maximum(threshold, skipped):
    # 16 tiles, of which the first and the last three are always kept.
    weights = torch.tensor([1.0] + [1e-2] * 5 + [1e-4] * 10).repeat_interleave(64)
    _, stats = run(scores(1, weights.log()), softmax_scale=1.0, threshold=threshold)
    assert stats.tiles() == (16, skipped)


@pytest.mark.parametrize(("query", "found"), [(511, True), (257, True), (7, True), (6, False)])
def test_a_needle_is_found_by_any_of_the_last_queries_and_by_every_eighth(query, found):
    problem = scores(512, 20.0 * (torch.arange(2048) == 0))
    problem.q[query, 0, 1] = 30
    problem.kv.k[problem.batch.page_table[0, 40], 5, 0, 1] = 1
    out, stats = run(problem, softmax_scale=1.0)
    assert stats.sparsity > 0.7
    assert (oracles.row_error(out, oracles.dense(problem, scale=1.0)) < 1e-4) == found


def test_a_promise_of_one_token_changes_nothing_for_requests_that_keep_it():
    problem = planted([(1, 700), (5, 600), (1, 900)], sparsity=0.6, **SMALL)
    expected, _ = run(problem)
    assert torch.equal(run(problem, max_q_len=5)[0], expected)
    expected[1:6] = 0
    assert torch.equal(run(problem, max_q_len=1)[0], expected)


def test_thresholds_by_head_and_by_phase():
    problem = planted([(300, 2000), (1, 2000)], sparsity=0.75, **SMALL)
    both = run(problem)[1]
    prefill_only = run(problem, decode_threshold=0)[1]
    assert prefill_only.tiles("prefill") == both.tiles("prefill")
    assert prefill_only.sparsity_of("decode") == 0 < both.sparsity_of("decode")
    # A head that may not skip holds back its KV head's other query head, in decode only.
    halves = run(problem, threshold=torch.tensor([1e-3, 0, 1e-3, 0]))[1]
    assert halves.sparsity_of("prefill") == pytest.approx(both.sparsity_of("prefill") / 2)
    assert halves.sparsity_of("decode") == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_rows_of_no_request(dtype):
    problem = planted([(200, 900), (3, 3)], sparsity=0.5, **SMALL | {"dtype": dtype})
    problem.batch.kv_lens[1] = 0
    out, _ = run(problem)
    assert out.dtype == dtype
    assert not out[200:].any()
    assert oracles.row_error(out, oracles.dense(problem)) < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threshold": 1.0}, r"\[0, 1\)"),
        ({"threshold": math.nan}, r"\[0, 1\)"),
        ({"threshold": torch.full((4,), -0.1)}, r"\[0, 1\)"),
        ({"threshold": torch.zeros(3)}, r"shape \[4\]"),
        ({"rule": "quest"}, "'quest'"),
        ({"softmax_scale": 0.0}, "positive"),
        ({"q": torch.zeros(20, 3, 16)}, "not a multiple"),
        ({"q": torch.zeros(20, 4, 8)}, "head_dim"),
        ({"q": torch.zeros(20, 4, 16, dtype=torch.float16)}, "float16"),
        ({"q": torch.zeros(10, 4, 16)}, "at most 10 tokens"),
        ({"kv_lens": torch.tensor([40])}, "int32"),
        ({"kv_lens": torch.tensor([10], dtype=torch.int32)}, "20 new tokens"),
        ({"kv_lens": torch.tensor([49], dtype=torch.int32)}, "48 page slots"),
        ({"page_table": torch.tensor([[1, 2, 9]], dtype=torch.int32)}, "outside the 4 pages"),
        ({"out": torch.zeros(20, 4, 8)}, "q's shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "q", "k_pages", "v_pages", "page_table", "cu_seqlens_q", "kv_lens"
    arguments = dict(zip(names, planted([(20, 40)], **SMALL).tensors, strict=True))
    with pytest.raises(ThresherError, match=message):
        thresher.paged_attention(**arguments | change)
