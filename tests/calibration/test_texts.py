import json
import random

import pytest

from thresher import ThresherError
from thresher.calibration import tasks
from thresher.calibration.corpus import build_corpus, lengths_up_to
from thresher.calibration.texts import Split, builtin_texts, read_prompts
from thresher.integrations.tokenizer import HubTokenizer

CHAT = [{"role": "user", "content": "hi"}]
RECORDS = [
    {"prompt": "one\ntwo"},
    {"Text": "three", "id": 3},
    {"messages": [{"role": " User", "content": "hi"}]},
    {"text": " "},
]


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return HubTokenizer(str(model_folder))


@pytest.mark.parametrize(("opening", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\r\r")])
@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("a.txt", [" one ", "", "two\u2028é"], ["one", "two\u2028é"]),
        ("a.JSONL", list(map(json.dumps, RECORDS)), ["one\ntwo", "three", CHAT]),
        ("a.txt", list(map(json.dumps, RECORDS)), ["one\ntwo", "three", CHAT]),
    ],
    ids=["lines", "jsonl", "jsonl-as-txt"],
)
def test_files_as_people_save_them(name, lines, expected, opening, newline, tmp_path):
    (tmp_path / name).write_bytes((opening + newline.join(lines) + newline).encode())
    assert read_prompts(tmp_path / name) == expected


def test_a_folder_holds_a_prompt_per_visible_file(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {"b.md": "one\n\ntwo\n", "sub/c.json": '{"a": 1}', "empty": "", ".DS_Store": "\0"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path) == ["one\n\ntwo", '{"a": 1}']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "no prompts"),
        ("text".encode("utf-16"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
        (b'{"text": "a"}\n\n{"text": ', "line 3"),
        (b'{"question": "a"}', 'line 1: expected "prompt"'),
        (b'{"messages": [{"role": null}]}', 'line 1: expected "prompt"'),
        (b'{"messages": ["a"]}', 'line 1: expected "prompt"'),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ThresherError, match=message):
        read_prompts(tmp_path / "a.jsonl")


def test_the_three_splits_share_no_text(tokenizer):
    texts = [tuple(t[500:600]) for split in Split for t in builtin_texts(tokenizer, split, 999, 3)]
    assert len(set(texts)) == 9


@pytest.mark.parametrize(
    ("top", "lengths"),
    [(512, [512]), (4096, [1024, 2048, 4096]), (20000, [4096, 8192, 20000])],
)
def test_lengths(top, lengths):
    assert lengths_up_to(top) == lengths


def test_prompts_set_the_longest_length_that_both_sides_reach(tokenizer):
    corpus = build_corpus(tokenizer, ["a" * 3000, "b" * 2100, "c" * 1100, "d" * 99], 4096, 32, 6)
    assert corpus.lengths == [1024, 2048]
    assert [len(s.tokens) for s in corpus.tuning + corpus.held_out] == [2048, 1024, 2048]
    assert build_corpus(tokenizer, ["a" * 1100], 4096, 32, 6).lengths == [512]


@pytest.mark.parametrize("decode_tokens", [0, 1, 1024])
@pytest.mark.parametrize("length", [512, 1536, 4096])
def test_each_answer_was_stated_before_it_is_asked_for(tokenizer, length, decode_tokens):
    for sample in build_corpus(tokenizer, None, length, decode_tokens, 2).tuning:
        assert len(sample.tokens) == length > max(sample.positions) + 1
        for window in sample.windows:
            assert window.answers
            assert bool(window.counted_positions) == bool(decode_tokens)
            for answer in window.answers:
                code = tokenizer.decode([sample.tokens[position + 1] for position in answer])
                assert f"is{code}." in tokenizer.decode(sample.tokens[: answer[0]])


@pytest.mark.parametrize("task", tasks.TASKS.values(), ids=tasks.TASKS)
def test_a_quiz_holds_its_facts_in_order(task, tokenizer):
    prompts, facts = tasks.quiz(
        task, tokenizer.encode("x" * 2048), 2048, tokenizer, random.Random(1)
    )
    for prompt, fact in zip(prompts, facts, strict=True):
        text = tokenizer.decode(prompt)
        places = [text.index(statement) for statement in fact.statements]
        assert places == sorted(places)
        assert len(prompt) == 2048 - task.answer_tokens
        assert text.endswith(fact.question)
        assert fact.answered_by(f" it is {fact.answer}. 7")
        assert not fact.answered_by(f" {fact.answer}1")
