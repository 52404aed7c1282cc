import pytest
import torch
from dsa_cases import expected_indices, make_case

from thresher.dsa import Shard, dispatch
from thresher.dsa.dispatch import DECODE_LOGITS, DEEP_GEMM, FLASH_ATTENTION, FLASH_MLA, OWN

VARIANT = dispatch.Variant(dispatch.MLA, 128, False, 90)
ALL = OWN, FLASH_MLA, FLASH_ATTENTION


@pytest.fixture(autouse=True)
def calls_that_name_their_times(monkeypatch):
    monkeypatch.setattr(dispatch, "slowdowns", {})
    monkeypatch.setattr(dispatch, "_milliseconds", lambda run: float(run()))


def measure(*trials):
    """Each is tokens, and the milliseconds of `ALL`. A negative time is a wrong result."""
    runs = [
        (
            tokens,
            {name: lambda ms=ms: torch.tensor(ms) for name, ms in zip(ALL, times, strict=False)},
        )
        for tokens, *times in trials
    ]
    dispatch.measure(VARIANT, runs, lambda peer, _: peer > 0)


def chosen(*sizes, among=ALL):
    return [dispatch.choose(VARIANT, tokens, among) for tokens in sizes]


def test_each_size_goes_to_its_fastest_kernel_among_those_that_take_the_call():
    assert chosen(64) == [OWN]
    measure((64, 1.14, 1.0, 1.1), (2, 1.0, 1.2, 1.3), (512, 1.2, 1.1, 1.0))
    assert chosen(1, 2, 64, 512, 9000) == [OWN, OWN, FLASH_MLA, FLASH_ATTENTION, FLASH_ATTENTION]
    assert chosen(512, among=ALL[:2]) + chosen(512, among=ALL[:1]) == [FLASH_MLA, OWN]
    assert dispatch.describe(VARIANT).endswith(
        "from 2, FlashMLA from 64, FlashAttention 3 from 512"
    )


def test_between_two_sizes_and_over_two_lengths_the_worst_loss_decides():
    measure((16, 1.0, 1.02), (64, 1.3, 1.0), (128, 1.0, 1.5), (256, 1.0, 1.01), (256, 1.07, 1.0))
    assert chosen(16, 17, 65, 256) == [OWN, FLASH_MLA, OWN, FLASH_MLA]


@pytest.mark.parametrize("fault", [-0.5, "raises, as it is no number"])
def test_a_peer_that_is_wrong_or_fails_at_one_size_gets_none(fault, caplog):
    measure((1, 1.0, 0.5, 0.9), (8, 1.0, fault, 0.9), (64, 1.0, 0.5, 0.9))
    assert chosen(1, 8, 64) == [FLASH_ATTENTION] * 3
    assert ["will not go to FlashMLA" in line for line in caplog.messages] == [True]


def test_deep_gemm_s_schedule_stays_where_a_graph_reads_it(monkeypatch):
    pytest.importorskip("triton")
    from thresher.dsa import device, peers
    from thresher.dsa.backends.triton.plan import Plan
    from thresher.dsa.scorer import Scorer, own_logits

    where = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    scorer, read = Scorer(Plan(8, 8, Shard(), 1 << 20, where)), []

    def paged_logits(q, weights, cache, pages, visible, schedule, width):
        read.append(schedule)
        return own_logits(q, weights, cache, scorer.plan, range(len(pages)))

    monkeypatch.setattr(peers, "paged_schedule", lambda visible: visible.sum())
    monkeypatch.setattr(peers, "paged_logits", paged_logits)
    dispatch.slowdowns[scorer.variant(DECODE_LOGITS)] = {2: {OWN: 1.1, DEEP_GEMM: 1.0}}
    for lengths, total in ([(1, 90), (1, 70)], 160), ([(1, 5), (1, 6)], 11), ([(2, 9)], 17):
        case = make_case(lengths)
        own, indices = case.to(where), torch.empty(2, 16, dtype=torch.int32, device=where)
        scorer.plan.fill(own.batch, 2, 128)
        scorer.prepare((), one_each=len(lengths) == 2)
        device.select(own.q, own.weights, own.index_cache, scorer, indices)
        assert indices.tolist() == expected_indices(case, lengths, 16)
        assert read[0] == total
    assert len(read) == 2
