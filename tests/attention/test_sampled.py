"""The `sampled` rule: what it promises, and its kernels against its reference."""

from dataclasses import replace
from types import SimpleNamespace

import oracles
import pytest
import torch
from attention_cases import DEVICE, SHAPES, SMALL, Layer, skipping_at
from hypothesis import given
from hypothesis import strategies as st

import thresher
from thresher.attention.api import with_key_copy
from thresher.attention.rules import sampled
from thresher.attention.rules.draws import draws, factors
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Skipping
from thresher.bench.cases import Problem, in_fp8, planted
from thresher.paging.cache import PagedKV
from thresher.policy import workspace
from thresher.policy.routing import Routing
from thresher.policy.rule import SAMPLED, Phase

TINY = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "dtype": torch.float32}


@given(st.integers(0, 200), st.integers(0, 200), st.integers(0, 1 << 23), st.floats(0.01, 0.99))
def test_draws_are_spread_evenly_along_the_keys(layer, head, position, share):
    own = draws(layer, torch.tensor([head]), torch.tensor([position]), 4000)[0, 0]
    assert 0 < own.min() <= own.max() < 1
    assert ((own < share).view(-1, 500).sum(1) - 500 * share).abs().max() < 6


def test_an_entry_counts_once_on_average_whichever_of_layer_head_and_position_varies():
    scores, many, one = torch.tensor([0.05, 0.3, 0.9, 4.0]), torch.arange(4000), torch.tensor([7])
    by_layer = torch.cat([draws(layer, one, one, 4) for layer in range(4000)])
    for own in by_layer, draws(3, many, one, 4), draws(3, one, 128 * many, 4):
        times = factors(scores, torch.tensor(1.0), own).flatten(0, 1)
        assert times.mean(0).tolist() == pytest.approx([1] * 4, abs=0.2)
        assert (times > 0).float().mean(0).tolist() == pytest.approx([0.05, 0.3, 0.9, 1], abs=0.03)


@pytest.mark.parametrize("q_len", [1, 640])
def test_light_keys_that_hold_half_the_mass_still_count(q_len):
    """One key holds half of each row's sum and has value 0. All others have value 1."""
    problem, stats = planted([(q_len, 8192)], **TINY), TileStats()
    (q, k, v), first = problem.tensors[:3], problem.batch.page_table[0, 0]
    q.zero_()[..., 0], k[..., 0], v[:] = 1, 0, 1
    k[first, 0, :, 0], v[first, 0] = torch.tensor(8192.0).log(), 0
    threshold = 8 / 8192 ** (SAMPLED.prefill_power if q_len > 1 else 1)
    out = thresher.paged_attention(*problem.tensors, 1.0, threshold, "sampled", stats)
    dropped = thresher.paged_attention(*problem.tensors, 1.0, 0.01)
    assert stats.sparsity > 0.6
    assert (out - oracles.dense(problem, scale=1.0)).abs().max() < 0.01
    assert dropped.max() < 0.1


@pytest.mark.parametrize("query", [0, 6, 77, 255, 511])
def test_any_query_that_looks_for_something_of_its_own_finds_it(query):
    problem, stats = planted([(512, 4096)], **TINY | {"num_q_heads": 2}), TileStats()
    (q, k, _), table = problem.tensors[:3], problem.batch.page_table[0]
    q.mul_(0.1)[..., 0], k[..., :2] = 1, 0
    k[table[0], 0, :, 0], k[table[100], 5, :, 1], q[query, :, 1] = 20, 1, 30
    out = thresher.paged_attention(*problem.tensors, 1.0, 1e-3, "sampled", stats)
    assert stats.sparsity > 0.6
    assert oracles.row_error(out, oracles.dense(problem, scale=1.0)) < 1e-3


def test_two_ranks_draw_as_one_does():
    problem = planted([(400, 1500), (1, 2000)], **TINY)
    whole = Layer(problem, "cpu", SAMPLED, 0.2)
    expected = whole.attend(torch.empty_like(problem.q))
    assert oracles.row_error(expected, oracles.dense(problem)) > 0.1
    half = Problem(
        problem.q[:, 2:], PagedKV(problem.kv.k[:, :, 1:], problem.kv.v[:, :, 1:]), problem.batch
    )
    for first_head, same in (2, True), (0, False):
        skipping = replace(skipping_at(2, 0.2, "cpu"), first_head=first_head)
        out = Layer(half, "cpu", SAMPLED, skipping).attend(torch.empty_like(half.q))
        assert torch.allclose(out, expected[:, 2:], atol=1e-5) == same


def test_a_prompt_in_chunks_that_say_they_continue_is_attended_to_as_a_whole_one():
    problem = planted([(1100, 1100)], **TINY)
    whole = Layer(problem, "cpu", SAMPLED, 0.02).attend(torch.empty_like(problem.q))
    starts, lengths = (problem.batch.kv_lens.new_tensor(x) for x in ([0, 384], [768]))
    batch = replace(problem.batch, cu_seqlens_q=starts, kv_lens=lengths)
    chunk = Problem(problem.q[384:768], problem.kv, batch)
    for continues in True, False:
        layer = Layer(chunk, "cpu", SAMPLED, 0.02, continues=torch.tensor([continues]))
        assert torch.equal(layer.attend(torch.empty_like(chunk.q)), whole[384:768]) == continues


def check_kernels(layer):
    """Scores must agree but for rounding, which may also move a query to another cluster. That
    would flip a few draws, so the reference then lists by the kernels' scores."""
    scores = {phase: own.float() for phase, own in layer.screen().items()}
    reference = layer.reference
    for phase, expected in reference.screen().items():
        close = torch.isclose(scores[phase], expected, rtol=0.04, atol=3e-10).all(-1)
        assert close.all() or (phase is Phase.PREFILL and close.float().mean() > 0.95)
        assert torch.equal(scores[phase].isinf(), expected.isinf())
    blocks = iter(scores[Phase.PREFILL])

    def screen(q, run, softmax):
        decode = scores[Phase.DECODE][[item.request.number for item in run.items]]
        own = next(blocks)[None] if run.phase is Phase.PREFILL else decode
        return own[..., : run.entries(SAMPLED.entry_keys(run.phase))[0].shape[1]]

    reference.attention._kernels._reference = SimpleNamespace(screen=screen, select=sampled.select)
    out, stats = layer.assert_matches_reference(reference, roundings=2.5)
    assert torch.equal(layer.attend(torch.full_like(out, 7.0)), out)
    return stats


def skipping_of(heads, **more):
    prefill, decode = (skipping_at(heads, value).prefill for value in (0.07, 0.1))
    prefill.table[:, ::2] /= 2
    decode.table[:, 1::2] /= 2
    return Skipping(prefill, decode, **{"layer": 5, "first_head": 64} | more)


def with_copy(problem, bits=SAMPLED.decode_screen.bits):
    return replace(problem, kv=with_key_copy(problem.kv, bits))


@pytest.mark.parametrize(("stride", "screen"), [(16, "int4"), (32, "int2"), (32, "exact")])
@pytest.mark.parametrize("options", SHAPES)
def test_kernels_match_the_reference(options, stride, screen, backend):
    problem = planted(**options, sparsity=0.3, device=DEVICE)
    rule, skipping = SAMPLED.with_settings(stride, screen), skipping_of(problem.q.shape[1])
    problem = with_copy(problem, rule.decode_screen.bits)
    stats = check_kernels(Layer(problem, backend, rule, skipping))
    assert 0.05 < stats.sparsity_of("prefill") < 0.95
    assert 0.3 < stats.sparsity_of("decode") < 0.99


@pytest.mark.parametrize("options", SHAPES)
def test_with_skipping_off_they_are_dense_and_count_the_same_tiles(options, backend):
    problem = with_copy(planted(**options, device=DEVICE))
    _, off = Layer(problem, backend, SAMPLED).assert_matches_reference()
    out, zero = Layer(problem, backend, SAMPLED, 0.0).assert_matches_reference()
    assert off.tiles() == zero.tiles() == (off.tiles()[0], 0)
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.parametrize("rows", [3, 7])
def test_drafts_soft_cap_and_sinks(rows, backend):
    lengths = [(rows, 1400), (2, 130), (300, 900), (1, 65), (rows, 577)]
    problem = with_copy(planted(lengths, **SMALL, device=DEVICE))
    softmax = Softmax(0.2, 30.0, torch.tensor([-3.0, 0.0, 5.0, 8.0], device=DEVICE))
    stats = check_kernels(Layer(problem, backend, SAMPLED, skipping_of(4), softmax, Routing(rows)))
    assert stats.sparsity_of("decode") > 0.3


@pytest.mark.parametrize(
    ("heads", "rows"),
    [(16, 4), *(pytest.param(*n, marks=pytest.mark.gpu) for n in [(14, 8), (48, 1)])],
)
def test_a_group_with_too_many_rows_decodes_in_teams(heads, rows, backend):
    lengths = [(rows, 900), (1, 65), (max(rows - 1, 1), 577)]
    problem = with_copy(planted(lengths, **SMALL | {"num_q_heads": heads}, device=DEVICE))
    layer = Layer(problem, backend, SAMPLED, skipping_of(heads), routing=Routing(rows))
    assert layer.space.sizes.teams > 2
    assert check_kernels(layer).sparsity_of("decode") > 0.3
    out, _ = Layer(problem, backend, SAMPLED, routing=Routing(rows)).assert_matches_reference()
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.parametrize("softcap", [0.0, pytest.param(30.0, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [SHAPES[0], *SHAPES[2:5]])
def test_kernels_match_the_reference_over_fp8(options, softcap, backend):
    """Keys have a scale for each head, and values one for all, as vLLM mostly has."""
    problem, heads = planted(**options, sparsity=0.3, device=DEVICE), options["num_kv_heads"]
    k_scale = torch.linspace(0.07, 3, heads, device=DEVICE)
    problem = with_copy(in_fp8(problem, k_scale, k_scale.new_tensor(40.0).expand(heads)))
    softmax, skipping = (
        Softmax(options["head_dim"] ** -0.5, softcap),
        skipping_of(problem.q.shape[1]),
    )
    stats = check_kernels(Layer(problem, backend, SAMPLED, skipping, softmax))
    assert min(map(stats.sparsity_of, Phase)) > 0.05
    out, _ = Layer(problem, backend, SAMPLED, 0.0).assert_matches_reference()
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


def test_an_fp8_cache_without_a_copy_is_sampled_by_its_own_keys(backend):
    scales = torch.tensor([[0.5, 0.1], [0.03, 2.0]], device=DEVICE)
    problem = in_fp8(planted([(300, 900), (1, 700)], **SMALL, device=DEVICE), *scales)
    assert check_kernels(Layer(problem, backend, SAMPLED, skipping_of(4))).sparsity > 0.1
    Layer(problem, backend, SAMPLED).assert_matches_reference()


def test_passes_and_one_page_of_any_size(monkeypatch, backend):
    monkeypatch.setattr(workspace, "PREFILL_SCRATCH_BYTES", 24000)
    monkeypatch.setattr("thresher.attention.backends.triton.backend._sizes", workspace.Sizes)
    problem = planted([(390, 777), (1, 777), (300, 700)], **SMALL, page_size=777, device=DEVICE)
    continues = torch.tensor([True, True, False], device=DEVICE)
    layer = Layer(with_copy(problem), backend, SAMPLED, skipping_of(4), continues=continues)
    assert layer.space.sizes.pass_blocks == 2
    assert check_kernels(layer).sparsity > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[140_000], [70_000, 1, 64, 3000], range(1, 6000, 19)], ids=len)
def test_requests_of_very_uneven_length_list_as_they_would_alone(lengths, backend):
    problem = with_copy(planted([(1, n) for n in lengths], **SMALL, device=DEVICE))
    layer = Layer(problem, backend, SAMPLED, skipping_of(4))
    assert check_kernels(layer).sparsity > 0.5
    together = layer.screen()[Phase.DECODE][0]
    problem.batch.kv_lens[1:] = 0
    assert torch.equal(Layer(problem, backend, SAMPLED).screen()[Phase.DECODE][0], together)


@pytest.mark.gpu
@pytest.mark.parametrize("wide_lists", [0, 2])
def test_long_lists_are_cut_into_parts_that_add_up(wide_lists, backend, monkeypatch):
    """With either of Hopper's list kernels."""
    monkeypatch.setattr("thresher.attention.backends.sm90.launch.WIDE_LISTS", wide_lists)
    problem = planted([(300, 20011), (1, 50), (140, 9000)], **SMALL, device=DEVICE)
    softmax = Softmax(0.125, sinks=torch.tensor([-3.0, 0.0, 9.0, 12.0], device=DEVICE))
    layer = Layer(problem, backend, SAMPLED, skipping_of(4), softmax)
    check_kernels(layer)
    assert layer.space.cuts[0] >= 16 * (backend == "sm90")
