"""Reading users' files."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from thresher import ThresherError
from thresher.calibration.prompts import reading, rows
from thresher.calibration.prompts.prompt import TokenIds

CASES = Path(__file__).with_name("prompts")
EXPECTED = json.loads((CASES / "expected.json").read_text())

CHAT = [{"role": "user", "content": "hi"}]
RECORDS = [
    {"prompt": "one\ntwo"},
    {"Text": "three", "id": 3},
    {"messages": [{"role": " User", "content": "hi"}]},
    {"text": " "},
]
READ = ["one\ntwo", "three", CHAT]


def read_prompts(path, field=None):
    return [entry.prompt for entry in reading.read(path, field).entries]


def read(path, **options):
    notes = []
    entries = reading.read(path, note=notes.append, **options).entries
    return [entry.prompt for entry in entries], notes


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("name", [name for name in EXPECTED if isinstance(EXPECTED[name], list)])
def test_public_data_sets(name):
    assert read(CASES / name) == (EXPECTED[name], [])


def test_the_cases_that_have_no_plain_reading():
    assert read_prompts(CASES / "cut_emoji.jsonl") == ["The ferry \ufffd"]
    with pytest.raises(ThresherError, match=r'line 1: a message of the user has no "content"'):
        read_prompts(CASES / "no_content.jsonl")
    (chat,) = read_prompts(CASES / "tool_calls.jsonl")
    assert chat.options["tools"][0]["function"]["name"] == "timetable"
    assert chat[1]["tool_calls"][0]["function"]["arguments"] == {"pier": "north"}


@pytest.mark.parametrize("zipped", ["", ".gz"])
@pytest.mark.parametrize(("opening", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\r")])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", " one \n\ntwo\u2028é", ["one", "two\u2028é"]),
        *(
            (name, "\n\n".join(map(json.dumps, RECORDS)), READ)
            for name in ("a.JSONL", "a.txt", "a.json")
        ),
        *((name, json.dumps(RECORDS, indent=1), READ) for name in ("a.json", "a.jsonl")),
        ("a.json", json.dumps(RECORDS[2], indent=1), [CHAT]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.csv", 'id,Prompt\n1,"one,\n""two"""\n,\n2,three', ['one,\n"two"', "three"]),
        ("a.csv", 'Export of May\n\nid; prompt\n1;a, b\n2; "c;d"', ["a, b", "c;d"]),
        ("a.tsv", f"id\tmessages\n1\t{json.dumps(CHAT)}", [CHAT]),
    ],
)
def test_files_as_people_save_them(name, text, expected, opening, newline, zipped, tmp_path):
    content = f"{opening}{text}\n".replace("\n", newline)
    assert read(saved(tmp_path, name + zipped, content)) == (expected, [])


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), min_size=1))
def test_every_format_gives_the_same_prompts(tmp_path_factory, texts):
    texts, folder = [f"<{text}>" for text in texts], tmp_path_factory.mktemp("formats")
    records = [{"id": number, "prompt": text} for number, text in enumerate(texts)]
    csv.writer(table := io.StringIO()).writerows([("id", "prompt"), *enumerate(texts)])
    files = {
        "a.csv": table.getvalue(),
        "b.json": json.dumps(records),
        "c.jsonl.gz": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "d.parquet": as_parquet(records),
    }
    for name, content in files.items():
        assert read_prompts(saved(folder, name, content)) == texts
    assert read_prompts(folder) == texts * len(files)


CALL = {"id": "c", "function": {"arguments": {"a": 1}, "name": "f"}, "type": "function"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"model": "m", "prompt": ["a", "b"]}, ["a", "b"]),
        ({"prompt": [[1, 2], [3]]}, [TokenIds([1, 2]), TokenIds([3])]),
        ({"prompt_token_ids": [1, 2], "prompt": None}, [TokenIds([1, 2])]),
        ({"request": json.dumps({"messages": CHAT}), "status": 200}, [CHAT]),
        ({"context": "long", "question": "why?", "choice_A": "so"}, ["long\n\nwhy?"]),
        ({"input": "long", "answer_prefix": " It is"}, ["long It is"]),
        ({"model": "m", "input": "hi"}, [CHAT]),
        (
            {
                "instructions": "be brief",
                "input": [
                    {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
                    {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
                    {"type": "function_call_output", "call_id": "c", "output": "2"},
                ],
            },
            [
                [
                    {"role": "system", "content": "be brief"},
                    *CHAT,
                    {"role": "assistant", "content": "", "tool_calls": [CALL]},
                    {"role": "tool", "content": "2", "tool_call_id": "c"},
                ]
            ],
        ),
    ],
)
def test_requests(record, expected, tmp_path):
    prompts = read_prompts(saved(tmp_path, "a.jsonl", json.dumps(record)))
    assert prompts == expected
    assert [isinstance(p, TokenIds) for p in prompts] == [isinstance(p, TokenIds) for p in expected]


def test_parquet_leaves_nulls_where_messages_differ(tmp_path):
    messages = [CHAT[0] | {"name": None}, {"role": "user", "content": "ho", "name": "n"}]
    path = saved(tmp_path, "a.parquet", as_parquet([{"messages": messages, "prompt": None}]))
    assert read_prompts(path) == [[*CHAT, messages[1]]]


def test_any_field_can_be_named(tmp_path):
    record = {"prompt": "no", "Article": "a", "log": {"chat": CHAT}}
    path = saved(tmp_path, "a.jsonl", json.dumps(record))
    assert read_prompts(path, "article") == ["a"]
    assert read_prompts(path, "log.chat") == [CHAT]
    assert read_prompts(saved(tmp_path, "a.csv", "text,Article\nno,a"), "article") == ["a"]
    with pytest.raises(
        ThresherError, match="line 1: it has no field 'story', only prompt, article"
    ):
        read_prompts(path, "story")


def test_a_folder_holds_documents_and_records(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "b.md": "one\n\ntwo\n",
        "empty": "",
        ".DS_Store": "\0",
        "logo.png": b"\x89PNG\r\n\x1a\n\0",
        "sub/c.json": '{"a": 1}',
        "sub/d.csv": "prompt\nthree\nfour",
    }
    for name, content in files.items():
        saved(tmp_path, name, content)
    notes = []
    entries = reading.read(tmp_path, note=notes.append).entries
    assert [(entry.prompt, entry.kind) for entry in entries] == [
        ("one\n\ntwo", "b.md"),
        ('{"a": 1}', "sub"),
        ("three", "sub"),
        ("four", "sub"),
    ]
    assert len(notes) == 2
    assert "logo.png is not UTF-8 text, and was skipped" in notes[0]
    assert "c.json has no known field of prompts, so it was read as one document" in notes[1]


IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "\xc3', "line 3 is cut short"),
        ("a.csv", 'text\na\n"b', "line 3 opens a quote that is never closed"),
        ("a.jsonl", f'{json.dumps(IMAGE)}\n{{"text": "a"}}', "line 1: it has a part of type image"),
    ],
)
def test_what_is_skipped_is_said(name, content, notice, tmp_path):
    prompts, (note,) = read(saved(tmp_path, name, content))
    assert prompts == ["a"]
    assert notice in note


def test_a_last_line_may_be_cut_anywhere(tmp_path):
    line = json.dumps({"messages": CHAT, "stream": True, "top_p": -0.5e-3, "user": "é\n"})
    for end in range(1, len(line)):
        prompts, (note,) = read(saved(tmp_path, "a.jsonl", f"{line}\n{line[:end]}"))
        assert (prompts, "line 2 is cut short" in note) == ([CHAT], True)


def test_a_cut_archive_is_read_as_far_as_it_goes(tmp_path):
    lines = "".join(json.dumps({"text": str(number**9)}) + "\n" for number in range(5000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode())[:-2000])
    prompts, (note,) = read(tmp_path / "a.jsonl.gz")
    assert 4000 < len(prompts) < 5000
    assert prompts == [str(number**9) for number in range(len(prompts))]
    assert "is cut short" in note


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", " \n", "no prompts"),
        ("a.json", "", "no prompts"),
        ("a.jsonl", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2 is not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n{"text": "a"}', "line 3: JSON Lines needs"),
        ("a.jsonl", '{"text": "a"}\n{"text": "a",}', "line 2: JSON Lines needs"),
        ("a.jsonl", '{"question": "a"}', 'line 1: expected "prompt".* --prompt-field'),
        ("a.jsonl", '{"messages": [{"role": null}]}', 'line 1: expected "prompt"'),
        ("a.jsonl", '{"messages": ["a"]}', 'line 1: expected "prompt"'),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .*got 'usr'"),
        ("a.jsonl", '{"prompt": 3}', 'line 1: "prompt" must be text'),
        ("a.jsonl", json.dumps({"messages": CHAT, "tools": [3]}), "line 1: a field has the wrong"),
        ("a.jsonl", json.dumps(IMAGE), "line 1: .*only text can be read"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: JSON is malformed"),
        ("a.json", '[{"text": "a"}, {"body": 3}]', "item 2: expected"),
        ("a.csv", "id,story\n1,a", "line 1: no column is named prompt"),
        ("a.csv", "prompt\na\nb, c", "line 3 has more cells"),
        ("a.parquet", "text", "as Parquet"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    with pytest.raises(ThresherError, match=f"{name}.*{message}"):
        read_prompts(saved(tmp_path, name, content))


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECORD", 1 << 20)
    with pytest.raises(ThresherError, match="line 2: a line may have 1 MiB at most"):
        read_prompts(saved(tmp_path, "a.txt", "a\n" + "b" * (2 << 20)))


def test_a_large_file_gives_a_seeded_sample_of_its_long_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "SAMPLE_ROWS", 20)
    lines = [f"{number} {'x' * (number % 100)}" for number in range(1000)]
    path = saved(tmp_path, "a.txt", "\n".join(lines))
    sample = reading.read(path, enough=60)
    numbers = [int(entry.prompt.split()[0]) for entry in sample.entries]
    assert (sample.records, len(numbers)) == (1000, 20)
    assert all(len(lines[number]) >= 60 for number in numbers)
    assert min(numbers) < 300 < 700 < max(numbers)
    assert reading.read(path, enough=60) == sample
