"""What is collected is what serving does, and what is allocated and verified holds."""

from dataclasses import replace

import numpy as np
import oracles
import pytest
import torch
from attention_cases import Layer

import thresher
from thresher.attention.rules.draws import draws
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.bench.cases import planted
from thresher.calibration import allocate
from thresher.calibration.calibrate import calibrate, recall_holds
from thresher.calibration.corpus import build_corpus
from thresher.calibration.engine import NO_EXTRAS
from thresher.calibration.search import fit_scale
from thresher.calibration.thresholds import LOG2_GRID, Queries, kept_entries
from thresher.integrations.tokenizer import HubTokenizer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.record import Goal, Record
from thresher.policy.rule import BLASST, SAMPLED, SCREENED, Phase


@pytest.mark.parametrize("rule", [SCREENED, BLASST], ids=str)
def test_one_screen_gives_the_count_and_error_of_every_threshold(rule):
    shape = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "dtype": torch.float32}
    problem, softmax = planted([(400, 1500)], sparsity=0.6, **shape), Softmax(0.05)
    q, kv, batch = problem.q, problem.kv, problem.batch
    scores = Layer(problem, "cpu", rule, softmax=softmax).screen()[Phase.PREFILL]
    rows, (k, v) = torch.arange(400), kv.gather(batch.page_table[0], 1500)
    projection, norms = torch.randn(4, 16, 9), torch.rand(400) + 1
    gram = projection @ projection.mT
    queries = Queries(q, rows + 1100, k, v, softmax, gram, norms)
    errors = queries.squared_errors(scores[rows // 128], rule.prefill_keys)
    kept = kept_entries(scores[..., :: rule.span]).sum(0)
    for step in (-12, -5, -2):
        stats, index = thresher.TileStats(), LOG2_GRID.index(step)
        out = thresher.paged_attention(*problem.tensors, 0.05, 2.0**step, rule.name, stats)
        change = (out - oracles.dense(problem, scale=0.05).float()).transpose(0, 1) / norms[:, None]
        assert stats.tiles() == (kept[0], kept[0] - kept[index])
        expected = (change @ projection).square().sum((1, 2))
        torch.testing.assert_close(errors[:, index], expected, rtol=1e-2, atol=1e-6)
    assert stats.sparsity > 0.3


def test_the_variance_of_sampled_decode_is_its_mean_squared_error():
    shape = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "dtype": torch.float32}
    problem, softmax = planted([(1, 3000)], **shape), Softmax(0.2, sinks=torch.full((4,), 3.0))
    layer, projection = Layer(problem, "cpu", SAMPLED, softmax=softmax), torch.randn(4, 16, 9)
    k, v = problem.kv.gather(problem.batch.page_table[0], 3000)
    queries = Queries(
        problem.q, torch.tensor([2999]), k, v, softmax, projection @ projection.mT, None
    )
    predicted = queries.sampling_errors(layer.screen()[Phase.DECODE][:, ::2], 0.0)
    exact, seen = layer.attend(torch.empty_like(problem.q)), []
    for number in range(600):  # each layer draws anew
        layer.skipping = Skipping(None, Thresholds(torch.full((1, 4), 2.0**-7)), number)
        change = layer.attend(torch.empty_like(exact)) - exact
        seen.append((change.transpose(0, 1) @ projection).square().sum())
    assert predicted[:, LOG2_GRID.index(-7)].sum() == pytest.approx(np.mean(seen), rel=0.15)
    assert not predicted[:, 0].any()


@pytest.mark.parametrize(("step", "drops"), [(-9, False), (-6, False), (-3, True)])
def test_one_screen_gives_the_count_and_mean_error_of_sampled_prefill(step, drops):
    shape = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16, "dtype": torch.float32}
    problem, softmax, rows = planted([(256, 2500)], **shape), Softmax(0.05), torch.arange(128)
    problem.kv.v[problem.batch.page_table[0, 10:120]] += drops  # so that their loss shows
    layer, projection = Layer(problem, "cpu", SAMPLED, softmax=softmax), torch.randn(4, 16, 9)
    scores, norms = layer.screen()[Phase.PREFILL], torch.rand(128) + 1
    k, v = problem.kv.gather(problem.batch.page_table[0], 2500)
    queries = Queries(
        problem.q[rows], rows + 2244, k, v, softmax, projection @ projection.mT, norms
    )
    predicted = queries.sampling_errors(scores[rows // 128], SAMPLED.prefill_floor)
    exact, seen, index = layer.attend(torch.empty_like(problem.q)), [], LOG2_GRID.index(step)
    for number in range(10):
        layer.skipping = Skipping(Thresholds(torch.full((1, 4), 2.0**step)), None, number)
        stats = thresher.TileStats()
        change = (layer.attend(torch.empty_like(exact), stats) - exact)[rows].transpose(0, 1)
        seen.append((change / norms[:, None] @ projection).square().sum())
        drawn = draws(number, torch.arange(4), 2244 + 128 * rows[:2], scores.shape[2])
        kept = kept_entries(scores, drawn.clamp(min=SAMPLED.prefill_floor)).sum(0)
        assert stats.tiles() == (kept[0], kept[0] - kept[index])
    assert predicted[:, index].sum() == pytest.approx(np.mean(seen), rel=0.5 if drops else 0.2)
    assert not predicted[:, 0].any()


def test_heads_that_lose_least_skip_most():
    share = np.linspace(0, 1, len(LOG2_GRID))
    costs = np.array([[1, 4], [16, 1e9]])[..., None]
    table = allocate.Table(np.broadcast_to(1 - share, (2, 2, len(share))), costs * share**2)
    curve = allocate.curve(table, Phase.DECODE)
    assert (np.diff(curve.thresholds_at(0.3).ravel()) < 0).all()
    # At equal marginal error the shares are 0.914, 0.229, 0.057 and 0.
    assert curve.error_at(0.3) == pytest.approx(1.097, rel=0.02)


@pytest.mark.parametrize("logspace", [False, True])
def test_the_fit_recovers_modelopts_coefficients(logspace):
    tables = {}
    for length in (4096, 16384):
        sparsity = np.clip(np.log(2 ** np.array(LOG2_GRID) * length / 3.0) / 7.0, 0, 1)
        tables[length, Phase.DECODE] = allocate.Table(1 - sparsity[None, None], None)
    fit = fit_scale(tables, Phase.DECODE, logspace)
    assert (fit.a, fit.b) == pytest.approx((3.0, 7.0))


def test_thresholds_tighten_until_harder_held_out_text_is_within_budget(model_folder):
    config = load_config(str(model_folder))
    corpus = build_corpus(HubTokenizer(config.name), None, 1024, 16, 2)
    held_out_runs = []

    class Harder(TransformersEngine):
        def run(self, sample, policy=None, extras=NO_EXTRAS):
            (report,) = super().run(sample, policy, extras)
            if policy and sample in corpus.held_out:
                held_out_runs.append(policy.bands[0].chosen[Phase.PREFILL])
                report["kl"] = [3 * kl for kl in report["kl"]]
            return [report]

    policy = calibrate(Harder(config), corpus, Record("tiny", config.attention, Goal(5e-4)))
    assert 0 < policy.record.quality[0].kl_bound <= 5e-4
    assert 0 < policy.bands[0].chosen[Phase.PREFILL] == held_out_runs[-1] < held_out_runs[0]


@pytest.mark.parametrize("faster", [8, 16])
def test_the_stride_that_is_faster_at_the_same_error_is_verified_and_kept(model_folder, faster):
    config = load_config(str(model_folder))
    corpus = build_corpus(HubTokenizer(config.name), None, 1024, 16, 1)
    timed, verified = {}, set()

    class Biased(TransformersEngine):
        def run(self, sample, policy=None, extras=NO_EXTRAS):
            (report,) = super().run(sample, policy, extras)
            if extras.timed:
                assert report["ms"] > 0
                timed[policy.rule.query_stride] = policy.bands[0]
                report["ms"] += 1e6 * (policy.rule.query_stride != faster)
            elif policy and sample in corpus.held_out:
                verified.add(policy.rule.query_stride)
            return [report]

    record = Record("tiny", config.attention, Goal(5e-4))
    policy = calibrate(Biased(config), corpus, record, strides=(8, 16), rounds=2)
    assert verified == {faster}
    assert checkpoint.parse(policy.to_json(), "it").rule.query_stride == faster
    assert timed[16].error == pytest.approx(timed[8].error)
    assert timed[16].chosen[Phase.PREFILL] != timed[8].chosen[Phase.PREFILL]


@pytest.mark.parametrize(("lost", "gained", "holds"), [(2, 0, True), (9, 6, True), (6, 0, False)])
def test_recall_may_fall_by_noise_only(calibration_file, lost, gained, holds):
    row = checkpoint.load(calibration_file).record.quality[0]
    assert recall_holds(replace(row, questions=48, recall_lost=lost, recall_gained=gained)) == holds


def test_shifted_texts_add_to_the_counts_alone(model_folder):
    config = load_config(str(model_folder))
    corpus = build_corpus(HubTokenizer(config.name), None, 1024, 16, 2, shifts=2)
    assert [len(sample.tokens) for sample in corpus.held_out] == [1024] * 4
    record = Record("tiny", config.attention, Goal(None, 0.3))
    (row,) = calibrate(TransformersEngine(config), corpus, record).record.quality
    assert row.texts == 2
    assert (row.prefill_sparsity, row.decode_sparsity) == pytest.approx((0.3, 0.3), abs=0.02)
