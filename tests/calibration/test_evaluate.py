"""The tasks, the engine's answers, and the figures that `eval` makes of them."""

import math
import re
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from thresher import ThresherError
from thresher.calibration import references
from thresher.calibration.chat import Branch, Decoding, Tree
from thresher.calibration.engine import NO_EXTRAS
from thresher.calibration.evaluate import NOTHING_SKIPPED, difference_error, evaluate
from thresher.calibration.measure import standard_error
from thresher.calibration.quizzes import set_quizzes
from thresher.calibration.replay import MAX_REQUESTS, segments
from thresher.calibration.samples import Sample, Window
from thresher.calibration.tasks import LONG_GENERATION, TASKS, UNMARKED, parse_tasks
from thresher.calibration.texts import Split, Text, builtin
from thresher.integrations import transformers_engine
from thresher.integrations.tokenizer import HubTokenizer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.rule import Phase

MARKED = [task for task in TASKS if task not in UNMARKED]


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return HubTokenizer(str(model_folder))


@pytest.fixture(scope="module")
def engine(model_folder):
    return TransformersEngine(load_config(str(model_folder)))


@pytest.fixture(scope="module")
def policy(calibration_file):
    return checkpoint.load(calibration_file)


@pytest.mark.parametrize("length", [512, 2048, 16384])
@pytest.mark.parametrize("task", MARKED)
def test_a_task_can_be_solved_from_its_prompt(task, length, tokenizer):
    quizzes = set_quizzes([task], 8, [tokenizer.encode("x" * length)], length, tokenizer)
    assert sum(len(item.puzzle.checks) for quiz in quizzes for item in quiz.items) == 8
    for quiz in quizzes:
        tree, answers = quiz.tree, [tokenizer.encode(item.puzzle.answer) for item in quiz.items]
        assert max(b.at + len(b.tokens) + b.max_tokens for b in tree.branches) == length
        sample = quiz.sample(answers)
        assert len(sample.tokens) == length > max(sample.positions) + 1
        for text in map(tokenizer.decode, (tree.trunk, sample.tokens)):
            for puzzle in (item.puzzle for item in quiz.items):
                for chain in puzzle.facts:
                    places = [text.index(fact) for fact in chain]
                    assert places == sorted(places)
                assert (puzzle.question in text[:400]) == puzzle.asked_first or length == 512
        for puzzle in (item.puzzle for item in quiz.items):
            assert all(check(f"It is {puzzle.answer.upper()}.") for check in puzzle.checks)
            garbled = re.sub(r"(\w+)", r"\g<1>1", puzzle.answer)
            assert not any(check(reply) for check in puzzle.checks for reply in ("", garbled))


@pytest.mark.parametrize("task", ["common_words", "frequent_words"])
def test_the_words_asked_for_are_the_most_frequent(task, tokenizer):
    for quiz in set_quizzes([task], 8, [], 4096, tokenizer):
        wanted = quiz.items[0].puzzle.answer.split("\n1. ")
        counts = Counter(tokenizer.decode(quiz.tree.trunk).split()).most_common(len(wanted) + 1)
        assert {word for word, _ in counts[:-1]} == set(wanted)
        assert counts[-2][1] > counts[-1][1]


def test_400_questions_take_few_prefills(tokenizer):
    length = 1 << 16  # the tasks take four times their usual room with this tokenizer
    quizzes = set_quizzes(list(TASKS), 400, [tokenizer.encode("x" * length)], length, tokenizer)
    assert sum(len(item.puzzle.checks) for quiz in quizzes for item in quiz.items) == 400
    assert len(quizzes) <= 26


def test_the_tasks_take_turns(tokenizer):
    quizzes = set_quizzes(list(TASKS), 17, [tokenizer.encode("x" * 2048)], 2048, tokenizer)
    counts = Counter(item.task for quiz in quizzes for item in quiz.items)
    assert counts == {"single_key": 8, "multi_key": 8, "variable_tracking": 8}


def test_tasks_are_named_loosely():
    assert parse_tasks("Quote, two-hop,quote") == ["quote", "two_hop"]
    assert parse_tasks("all") == [*TASKS, LONG_GENERATION]
    with pytest.raises(ThresherError, match="no 'needle'; choose from"):
        parse_tasks("quote,needle")


def test_error_bars():
    assert standard_error([[1], [2], [6]]) == pytest.approx(math.sqrt(7 / 3))
    assert standard_error([[1, 5]]) == standard_error([]) == 0
    lost, same = (False, True), (True, True)
    assert difference_error([[lost]] * 4 + [[same]] * 4) == pytest.approx(math.sqrt(2 / 7 / 8))
    assert difference_error([[lost] * 4, [same] * 4]) == pytest.approx(0.5)


@given(st.integers(1, 60), st.integers(0, 99))
def test_kl_from_the_likeliest_tokens_grows_to_the_whole(kept, seed):
    dense, noise = torch.randn(2, 5, 50, generator=torch.Generator().manual_seed(seed))
    sparse, targets = 3 * dense + noise, dense.argmax(-1)
    p, q = (3 * dense).log_softmax(-1), sparse.log_softmax(-1)
    kl, nll, _, _, _, dense_hit = references.compare(
        references.keep(3 * dense, targets, kept), sparse, targets
    )
    whole = (p.exp() * (p - q)).sum(-1)
    assert (kl <= whole + 1e-5).all()
    assert kept < 49 or torch.allclose(kl, whole, atol=1e-5)
    torch.testing.assert_close(
        nll, torch.nn.functional.cross_entropy(sparse, targets, reduction="none")
    )
    assert dense_hit.all()


def trees():
    return [
        Tree(
            tiny.tokens(300, seed),
            [Branch(at, tiny.tokens(size, at), most) for at, size, most in shapes],
        )
        for seed, shapes in enumerate(
            [[(128, 0, 3), (128, 70, 5), (300, 9, 12), (300, 2, 7)], [], [(40, 5, 6)]]
        )
    ]


@pytest.mark.parametrize(
    ("kind", "first", "more"),
    [
        ("gemma2", "full_attention", {"attn_logit_softcapping": 5.0}),
        ("gpt_oss", "full_attention", {"num_local_experts": 4}),  # has sinks
        ("gemma2", "sliding_attention", {}),
    ],
)
def test_branches_are_answered_as_they_would_be_alone(kind, first, more, tmp_path, monkeypatch):
    settings = {"sliding_window": 64, "layer_types": [first, "full_attention"]} | more
    engine = TransformersEngine(load_config(str(tiny.save_model(tmp_path, kind, **settings))))
    assert engine.shares_pages == (first == "full_attention")
    answers = engine.generate(trees(), Decoding(), None, iter)
    for tree, own in zip(trees(), answers, strict=True):
        for branch, answer in zip(tree.branches, own, strict=True):
            tokens = tree.trunk[: branch.at] + branch.tokens + answer[:-1]
            logits = engine.tap(tokens, lambda *_: False, branch.max_tokens)
            assert answer == logits.argmax(-1).tolist()

    assert engine.generate(trees(), Decoding(), NOTHING_SKIPPED, iter) == answers

    monkeypatch.setattr(transformers_engine, "CPU_CACHE_BYTES", 1)
    stop = answers[0][2][-1]
    assert engine.generate(trees(), Decoding([stop]), None, iter) == [
        [answer[: [*answer, stop].index(stop)] for answer in own] for own in answers
    ]


def test_sparse_answers_are_those_that_a_replay_predicts(engine, policy, tokenizer):
    """Skipping as much as it can, so that they are not dense's."""
    harsh = policy.at_sparsity(0.95)
    texts = [tiny.tokens(2048)]
    quizzes = set_quizzes(["common_words", "frequent_words"], 16, texts, 2048, tokenizer)
    sparse, dense = (
        engine.generate([quiz.tree for quiz in quizzes], Decoding(), side, iter)
        for side in (harsh, None)
    )
    assert sparse != dense
    hits, dense_hits = [], []
    for quiz, answers in zip(quizzes, sparse, strict=True):
        tree, sample = quiz.tree, quiz.sample(answers)
        assert sample.tokens[:1000] == tree.trunk[:1000]
        engine.run(sample)
        (report,) = engine.run(sample, harsh)
        hits += report["hit"][:-1]
        dense_hits += report["dense_hit"][:-1]
    assert sum(hits) > max(0.8 * len(hits), sum(dense_hits))


def test_a_replay_at_the_same_positions_makes_the_same_draws(model_folder, sampled_file):
    """Prefill stays dense, since its draws follow the blocks, which a replay cuts elsewhere."""
    policy, chosen = checkpoint.load(sampled_file), {Phase.PREFILL: 0, Phase.DECODE: 0.9}
    policy = replace(policy, bands=tuple(replace(band, chosen=chosen) for band in policy.bands))
    engine = TransformersEngine(
        load_config(str(model_folder)), decode_screen=policy.rule.decode_screen
    )
    text = tiny.tokens(1900)
    tree = Tree(text, [Branch(1890, text[1890:], 40)])
    ((answer,),) = engine.generate([tree], Decoding(), policy, iter)
    window = Window(1940, 1900, [], [], [], [], replies=[list(range(1899, 1939))])
    engine.run(sample := Sample(text + answer, [window]))
    (report,) = engine.run(sample, policy)
    assert sum(report["hit"]) == 40 > sum(report["dense_hit"])


@given(st.integers(0, 1500), st.integers(1, 1500))
def test_a_replay_runs_questions_as_prefill_and_all_else_step_by_step(start, size):
    window = Window(1500, 100, [], [], [], [], prompts=[[700, 730], [735, 735], [740, 1500 - 9]])
    for segment in segments(Sample([], [window]), start, start + size, torch.zeros(1).int()):
        ends = [segment.start]
        for rows, batch in segment.calls:
            assert (rows.start, batch.num_requests <= MAX_REQUESTS) == (ends[-1] - start, True)
            for request in batch.requests():
                assert request.kv_len - request.q_len == ends[-1]
                ends.append(request.kv_len)
            assert rows.stop == ends[-1] - start
        expected = {*range(100, 701), *range(730, 741), *range(1491, 1501), start, segment.end}
        assert ends == sorted(end for end in expected if start <= end <= segment.end)


def test_an_endless_answer_is_sampled_alike_each_time_and_never_stops(engine):
    tree, decoding = Tree(tiny.tokens(70), [Branch(70, [1, 2], 40)]), Decoding(range(300), True)
    ((answer,),) = engine.generate([tree], decoding, None, iter)
    assert len(answer) == 40
    assert min(answer) >= 300 < len(set(answer)) * 60
    assert engine.generate([tree], decoding, None, iter) == [[answer]]


def test_scores_are_paired_by_question(model_folder, policy, tokenizer):
    class Reader(TransformersEngine):
        """Finds every code, but when it skips, only those in the first half of a text."""

        def generate(self, trees, decoding, side, progress):
            def answer(tree, branch):
                text = tokenizer.decode(tree.trunk)
                key = re.search(r"for (\w+)\?", tokenizer.decode(branch.tokens))[1]
                found = re.search(rf"for {key} is (\d+)", text)
                missed = side is policy and found.start() > len(text) / 2
                lost.extend([key] * missed)
                return tokenizer.encode("none" if missed else found[1])

            return [[answer(tree, branch) for branch in tree.branches] for tree in trees]

        def run(self, sample, policy=None, extras=NO_EXTRAS):
            passes.append(policy)
            return super().run(sample, policy, extras)

    lost, passes, texts = [], [], builtin(tokenizer, Split.EVALUATION, 4096, 1)
    result = evaluate(
        Reader(load_config(str(model_folder))),
        policy,
        tokenizer,
        texts,
        4096,
        decode_tokens=8,
        questions=16,
        tasks=["multi_key"],
        floor=True,
    ).to_json()
    share = len(lost) / 16
    assert 0 < share < 1
    assert (result["dense_recall"], result["recall_lost"]) == (1, len(lost))
    assert (
        result["recall_difference"] == result["tasks"]["multi_key"]["recall_difference"] == -share
    )
    assert result["errors"]["recall_difference"] == pytest.approx(
        math.sqrt(share * (1 - share) / 15)
    )
    assert result["answer_tokens"] == 16 * 7
    floor = result["floor"]
    assert (floor["questions"], floor["recall"], floor["prefill_sparsity"]) == (8, 1, 0)
    assert floor["kl"] < 1e-5 < result["answer_kl"] <= result["kl"]
    assert len(passes) == 3 + 3 + 2  # the text and two rounds, of which the second has no floor


def test_a_long_generation_is_judged_at_both_ends(engine, policy, tokenizer):
    texts = builtin(tokenizer, Split.EVALUATION, 2048, 2)
    sizes = {"decode_tokens": 8, "questions": 0, "generated_tokens": 128}
    result = evaluate(engine, policy, tokenizer, texts, 2048, tasks=[LONG_GENERATION], **sizes)
    figures = result.generation
    assert (figures["texts"], figures["tokens"], figures["judged_tokens"]) == (2, 128, 16)
    assert 0 < figures["first_kl"] != figures["last_kl"] > 0
    assert list(result.by_kind) == ["python", "records"]
    assert result.over(1e-9) == ["kl", "kinds.python", "kinds.records", "generation.last_kl"]
    assert result.over(1.0) == result.over(None) == []


@pytest.mark.parametrize(("high", "floors"), [(1.0, 2), (-1.0, 4)])
def test_a_high_floor_is_measured_on_all_texts(
    high, floors, model_folder, policy, tokenizer, monkeypatch
):
    monkeypatch.setattr("thresher.calibration.evaluate.HIGH_FLOOR", high)
    texts = [Text(tiny.tokens(1024, seed), f"kind {seed}") for seed in range(4)]
    engine = TransformersEngine(load_config(str(model_folder)))
    result = evaluate(
        engine, policy, tokenizer, texts, 1024, decode_tokens=8, questions=0, floor=True
    )
    assert (len(result.by_kind), len(result.floor.by_kind)) == (4, floors)
