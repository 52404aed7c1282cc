"""The built-in texts, and how texts become samples that hold nothing in common."""

import random
from itertools import combinations

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from thresher import ThresherError
from thresher.calibration.chat import converse
from thresher.calibration.corpus import build_corpus, lengths_up_to
from thresher.calibration.evaluate import own_texts
from thresher.calibration.prompts.reading import Entry, Prompts
from thresher.calibration.repeats import RUN, Seen, sample_hashes
from thresher.calibration.selection import select
from thresher.calibration.texts import KINDS, Chat, Split, builtin, builtin_texts
from thresher.integrations.tokenizer import HubTokenizer


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return HubTokenizer(str(model_folder))


def words(size, seed):
    return "".join(random.Random(seed).choices("abcdefgh ", k=size))


def selection(prompts, tokenizer, max_len=4096, wanted=6, earlier=None):
    entries = [Entry(prompt, f"line {number}") for number, prompt in enumerate(prompts)]
    return select(Prompts(entries, len(entries)), tokenizer, max_len, wanted, earlier)


def judged_runs(samples):
    """The run of tokens up to each position of running text that is judged."""
    return {
        tuple(sample.tokens[position + 1 - RUN : position + 1])
        for sample in samples
        for window in sample.windows
        for position in window.prefill_positions + window.decode_positions
    }


def all_runs(texts):
    return {tuple(text[end - RUN : end]) for text in texts for end in range(RUN, len(text) + 1)}


class Bytes:
    """Four bytes to a token, which is what real tokenizers get."""

    prefix = ()

    def encode(self, text):
        data = text.encode()
        return [hash(data[start : start + 4]) for start in range(0, len(data), 4)]


def test_every_kind_reaches_128k_and_the_splits_share_nothing():
    by_split = [builtin(Bytes(), split, 1 << 17, len(KINDS)) for split in Split]
    for texts in by_split:
        assert [(text.kind, len(text.tokens)) for text in texts] == [(k, 1 << 17) for k in KINDS]
    for one, other in combinations(by_split, 2):
        for own, theirs in zip(one, other, strict=True):
            (seen := Seen()).add(own.tokens)
            # Some of Python's modules start with the same licence.
            assert seen.fresh(theirs.tokens)[RUN:].mean() >= (0.99 if own.kind == "python" else 1)


def test_built_in_texts_are_the_same_every_time_and_differ_from_each_other(tokenizer):
    texts = builtin_texts(tokenizer, Split.TUNING, 999, 12)
    assert texts == builtin_texts(tokenizer, Split.TUNING, 999, 12)
    assert len({tuple(text[500:600]) for text in texts}) == 12


def test_a_texts_own_questions_name_something_in_their_passage(tokenizer):
    for text in builtin(tokenizer, Split.HELD_OUT, 20_000, len(KINDS))[1:]:
        assert text.questions
        for span, question in text.questions.items():
            passage = tokenizer.decode(text.tokens[span.start : span.stop])
            assert not set("[]<>{}|").intersection(question)
            if text.kind in ("records", "prose", "dialogue"):
                assert any(
                    w.strip("?.,").removesuffix("'s") in passage
                    for w in question.split()[2:]
                    if len(w) > 3
                )


@pytest.mark.parametrize(
    ("top", "lengths"),
    [(512, [512]), (4096, [1024, 2048, 4096]), (20000, [4096, 8192, 20000])],
)
def test_lengths(top, lengths):
    assert lengths_up_to(top) == lengths


@pytest.mark.parametrize("decode_tokens", [0, 1, 1024])
@pytest.mark.parametrize("length", [512, 1536, 4096])
def test_each_code_was_stated_before_it_is_asked_for(tokenizer, length, decode_tokens):
    for sample in build_corpus(tokenizer, None, length, decode_tokens, 2).tuning:
        assert len(sample.tokens) == length > max(sample.positions) + 1
        for window in sample.windows:
            assert window.prefill_positions
            assert window.answers or window.length == 1536  # too close to the length before
            assert bool(window.counted_positions) == bool(decode_tokens)
            assert bool(window.decode_positions) == bool(decode_tokens)
            for answer in window.answers:
                code = tokenizer.decode([sample.tokens[position + 1] for position in answer])
                assert f"is{code}." in tokenizer.decode(sample.tokens[: answer[0]])


def test_answers_are_written_into_the_text_as_a_chat(tokenizer):
    (draft,) = build_corpus(tokenizer, None, 4096, 32, 1).tuning
    answers = [tokenizer.encode(f" answer {number}") for number in range(len(draft.tree.branches))]
    sample = draft.answered(answers, tokenizer.chat)
    text = tokenizer.decode(sample.tokens)
    assert text.startswith("[user] ")
    assert len(sample.tokens) == 4096
    assert tokenizer.decode(draft.tree.trunk).count("secret code") == 3 < text.count("secret code")
    assert [len(window.replies) for window in sample.windows][-1] >= 4
    for reply in (reply for window in sample.windows for reply in window.replies):
        assert tokenizer.decode(sample.tokens[: reply[0] + 1]).endswith("\n[assistant]")
        assert " answer ".startswith(tokenizer.decode(sample.tokens[reply[1] : reply[-1] + 1])[:8])
        assert tokenizer.decode(sample.tokens[reply[-1] + 1 :]).startswith("\n[user] ")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9))), st.integers(1, 60))
def test_a_chat_fits_its_room_and_only_answers_are_decoded(sizes, room):
    questions, answers = ([[token] * pair[token] for pair in sizes] for token in (0, 1))
    turns = converse(questions, answers, Chat([], [], [2, 2], []), range(5, 5 + room))
    decoded = set(range(5, 5 + room)).difference(*(range(*span) for span in turns.prompts))
    assert len(turns.tokens) <= room
    assert decoded == {5 + place for place, token in enumerate(turns.tokens) if token == 1}
    assert decoded == {position for reply in turns.replies for position in reply[1:]}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["", "\nAnswer:", "\n\n"]),
        (
            "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
            "assistant:{% if enable_thinking is not false %}<think>{% endif %}",
            ["user:", "<end>assistant:", "<end>user:"],
        ),
    ],
)
def test_a_chat_is_read_off_the_template(template, expected, tmp_path):
    (inner := tiny.byte_tokenizer()).chat_template = template
    inner.save_pretrained(tmp_path)
    chat = HubTokenizer(str(tmp_path)).chat
    assert list(map(inner.decode, (chat.opening, chat.to_answer, chat.to_user))) == expected
    assert chat.stops == [256]


def test_prompts_set_the_longest_length_that_both_sides_reach(tokenizer):
    prompts = [words(size, size) for size in (3000, 2100, 1200, 1100, 99)]
    corpus = build_corpus(tokenizer, prompts, 4096, 32, 6)
    assert corpus.lengths == [1024, 2048]
    assert [len(s.tokens) for s in corpus.tuning + corpus.held_out] == [2048, 1024, 2048]
    assert build_corpus(tokenizer, [words(1100, 0)], 4096, 32, 6).lengths == [512]


def conversation(seed, turns, system=""):
    roles = ["user", "assistant"] * turns
    messages = [{"role": r, "content": words(300, f"{seed} {n}")} for n, r in enumerate(roles)]
    return [{"role": "system", "content": system}] * bool(system) + messages[:-1]


LOGS = {
    "every turn": [conversation(seed, turns) for turns in range(1, 6) for seed in range(6)],
    "one system prompt": [conversation(seed, 1, words(2500, "s")) for seed in range(9)],
    "a system prompt past the length": [conversation(n, 1, words(6000, "s")) for n in range(9)],
    "one preamble": [words(2500, "s") + words(300, seed) for seed in range(9)],
    "copies": [words(2200, seed % 3) for seed in range(9)],
}


@pytest.mark.parametrize("log", LOGS.values(), ids=LOGS)
def test_what_is_verified_or_evaluated_was_not_seen_before(log, tokenizer):
    corpus = build_corpus(tokenizer, selection(log, tokenizer), 4096, 32, 2)
    assert corpus.lengths[-1] >= 2048
    assert len(held_out := judged_runs(corpus.held_out)) > 100
    tuned = all_runs(sample.tokens for sample in corpus.tuning)
    assert not held_out & tuned
    for length in corpus.lengths:
        windows = [w for sample in corpus.held_out for w in sample.windows if w.length == length]
        assert any(window.prefill_positions and window.decode_positions for window in windows)

    later = selection(log, tokenizer, earlier=corpus.hashes)
    texts = own_texts(later, 2048, 2, tokenizer, 32)
    ends = {
        tuple(t.tokens[p + 1 - RUN : p + 1]) for t in texts for p in np.flatnonzero(t.fresh)[RUN:]
    }
    assert len(ends) > 100
    assert not ends & (tuned | held_out)


def test_the_model_answers_a_logged_request_itself(tokenizer):
    log = LOGS["every turn"]
    (sample, _) = build_corpus(tokenizer, log, 2048, 32, 2).held_out
    branch = sample.tree.branches[-len(sample.windows[-1].questions)]
    prompt = tokenizer.decode(sample.tree.trunk[: branch.at] + branch.tokens)
    assert any(tokenizer.render(request).endswith(prompt[-32:]) for request in log)
    assert prompt.endswith("[assistant]")


@pytest.mark.parametrize(
    "log",
    [
        [words(900, 0)] * 5,
        [words(900, 0) + f" {number}?" for number in range(5)],
        ["the same again " * 300] * 2,
    ],
    ids=["copies", "short endings", "a loop"],
)
def test_prompts_with_no_distinct_text_are_refused(log, tokenizer):
    with pytest.raises(ThresherError, match="no distinct text is left"):
        build_corpus(tokenizer, log, 4096, 32, 2)


def test_only_what_is_needed_is_tokenized(tokenizer):
    chosen = selection([words(size % 900, size) for size in range(3000)], tokenizer, 512, 6)
    assert chosen.prompt_tokens == pytest.approx([898] * 6, abs=1)
    assert selection([words(1 << 20, 0)], tokenizer, 512, 1).prompt_tokens == [1 << 18]


@given(st.integers(0, 2000), st.integers(2 * RUN, 900))
def test_stored_hashes_find_any_long_stretch_again(start, size):
    known, new = tiny.tokens(3000), tiny.tokens(600, seed=1)
    fresh = Seen(sample_hashes([known])).fresh(new[:300] + known[start : start + size] + new[300:])
    assert not fresh[300 + RUN : 300 + size].any()
    assert fresh[:150].all()
    assert fresh[-200:].all()


def test_stored_hashes_never_change():
    assert sample_hashes([list(range(130))]).hashes == (2778127568, 3656235393)
