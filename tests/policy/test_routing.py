import pytest
from hypothesis import given
from hypothesis import strategies as st

from thresher.policy import checkpoint
from thresher.policy.routing import NEVER, BreakEven, Routing
from thresher.policy.rule import MAX_DECODE_ROWS, SAMPLED, SCREENED


def test_requests_are_taken_only_where_skipping_pays(calibration_file):
    policy = checkpoint.load(calibration_file)

    def choose(prefill=0.15, decode=0.15, heads=32, drafts=0, max_len=4096):
        routing = Routing.for_engine(SCREENED, 4, drafts).unraced(heads)
        return routing.where_it_pays(policy, BreakEven(prefill, decode), max_len)

    assert choose().min_prefill_len == 768
    assert choose(prefill=0.6).min_prefill_len == 1025
    assert choose(decode=1).min_decode_len == NEVER
    assert choose(max_len=512).min_prefill_len == NEVER
    assert choose(heads=4).min_prefill_rows == 2048
    assert choose(drafts=3).max_decode_rows == 4
    assert choose(drafts=4).max_decode_rows == 1


@given(st.integers(1, 64), st.integers(0, 15))
def test_sampled_decode_takes_any_group_with_its_drafts_in_the_fewest_teams(group, drafts):
    rows = Routing.for_decode(SAMPLED, group, drafts).max_decode_rows
    heads = SAMPLED.team_heads(group, rows)
    assert rows == 1 + drafts
    assert group % heads == 0 and heads * rows <= MAX_DECODE_ROWS
    assert all(group % more for more in range(heads + 1, MAX_DECODE_ROWS // rows + 1))


def test_more_teams_need_more_sparsity_until_their_screens_alone_cost_dense_attention():
    needed = [BreakEven(0.15, 0.5).with_teams(teams).decode for teams in (1, 2, 4, 5, 16)]
    assert needed == pytest.approx([0.5, 0.8125, 0.96875, 1, 1])
    assert BreakEven(0.15, 1).with_teams(2) == (0.15, 1)


LIMITS = st.sampled_from([0, 2, 5, 9, NEVER])


@given(st.integers(1, 4), LIMITS, LIMITS, LIMITS, st.integers(1, 12), st.integers(1, 12))
def test_bounds_name_exactly_the_phases_that_a_request_within_them_can_have(
    rows, min_rows, prefill_len, decode_len, max_q_len, max_kv_len
):
    routing = Routing(rows, min_rows, prefill_len, decode_len)
    within = [(q, kv) for q in range(max_q_len + 1) for kv in range(max_kv_len + 1)]
    assert {*routing.phases(max_q_len, max_kv_len), None} == {routing.phase(*r) for r in within}
