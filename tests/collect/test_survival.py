"""A collection through crashes, hangs, kills and a full disk."""

import json
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml
from collect import fake_worker

from thresher.collect import journal
from thresher.collect.collection import read_collection
from thresher.collect.tables import TABLES, Case

OUT = Path("thresher-tables")
COLLECT = "collect --grid small --tables gemm,attention"
CASES = 65 + 10 + 18
FAULTS = {
    "bfloat16 m=1 n=6144": "memory",
    "bfloat16 m=16 n=6144": "error",
    "bfloat16 m=128 n=6144": "fault",
    "bfloat16 m=1024 n=6144": "crash",
    "bfloat16 m=8192 n=6144": "hang",
}


def rows():
    tables = read_collection(OUT).tables
    return [(str(Case(name, row)), row) for name, table in tables.items() for row in table]


def begun():
    """Without a last line that the worker is still writing."""
    return [json.loads(line) for line in Path("calls").read_text().split("\n")[:-1]]


def assert_whole():
    """Each case is there exactly once, with its own latency, and nothing temporary is."""
    cases = journal.read(OUT).cases
    assert len(cases) == CASES
    assert sorted(name for name, _ in rows()) == sorted(cases)
    assert all(row["latency"] == fake_worker.latency(cases[name]) for name, row in rows())
    assert not list(OUT.rglob(".*"))


def status_of(family):
    meta = OUT / "data/test_gpu" / family / "vllm/0.26.0/collection_meta.yaml"
    return [table["status"] for table in yaml.safe_load(meta.read_text())["tables"].values()]


def start(arguments, preexec_fn=None, **fake):
    return subprocess.Popen(
        [*fake_worker.COMMAND, *arguments.split()],
        env=os.environ | {"FAKE": json.dumps(fake)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=preexec_fn,
    )


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def lines(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0


def test_each_fault_costs_one_case_and_is_recorded_with_its_cause(thresher):
    status, result, error = thresher(f"{COLLECT} --case-timeout 2", faults=FAULTS, calls="calls")
    causes = {
        fault: next(f["cause"] for f in result["failures"] if part in f["case"])
        for part, fault in FAULTS.items()
    }
    assert list(causes.values()) == ["out of memory", "error", "CUDA fault", "crash", "hang"]
    assert status == 1 and "5 failed" in error and len(rows()) == CASES - 5
    assert "Segmentation fault" in str(result["failures"])
    assert len({pid for pid, _, _ in begun()}) == 4  # only the last three need a new process
    assert (status_of("gemm"), status_of("attention")) == (["partial"], ["complete"] * 2)
    assert not list(OUT.rglob(".*"))

    assert thresher("collect --resume", calls="calls")[0] == 1
    assert len(begun()) == CASES
    assert thresher("collect --retry-failed", calls="calls")[0] == 0
    assert len(begun()) == CASES + 5 and status_of("gemm") == ["complete"]
    assert_whole()


def test_an_empty_table_is_an_error_and_has_no_file(thresher):
    status, _, error = thresher(COLLECT, faults={"context_attention": "error"})
    assert status == 1 and "no row in context_attention" in error
    assert not list(OUT.rglob("context*"))


def test_kills_at_random_points_lose_and_repeat_nothing(thresher):
    rng, recorded = random.Random(0), OUT / journal.NAME
    points = [0, 1, *sorted(rng.sample(range(2, CASES), 4)), CASES + 1]  # the last: while exporting
    for point in points:
        with start(f"{COLLECT} --resume", seconds=0.004, calls="calls") as process:
            wait_for(lambda point=point: recorded.exists() and lines(recorded) >= point)
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
    assert thresher(f"{COLLECT} --resume", calls="calls")[0] == 0
    assert_whole()
    assert lines(recorded) == 1 + CASES and len(begun()) <= CASES + len(points)


def test_a_journal_cut_at_any_byte_resumes(thresher):
    thresher(COLLECT)
    whole = (OUT / journal.NAME).read_bytes()
    plan = whole.index(b"\n")
    for size in (
        plan,
        plan + 1,
        *random.Random(0).sample(range(plan, len(whole)), 2),
        len(whole) - 1,
    ):
        (OUT / journal.NAME).write_bytes(whole[:size])
        assert thresher(f"{COLLECT} --resume")[0] == 0
        assert (OUT / journal.NAME).read_bytes() == whole
    assert_whole()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_hanging_worker_ends_with_the_command(thresher, sent):
    with start(COLLECT, faults={"m=16 ": "hang"}, calls="calls") as process:
        wait_for(lambda: lines("calls") and "m=16 " in begun()[-1][2])
        status, _, error = thresher(f"{COLLECT} --resume")
        assert status == 1 and "another collection is writing" in error
        worker = psutil.Process(begun()[-1][0])
        process.send_signal(sent)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    if sent == signal.SIGTERM:
        assert process.returncode == 130 and len(rows()) == len(begun()) - 1
    assert thresher("collect --resume")[0] == 0
    assert_whole()


def test_a_full_disk_ends_the_run_with_one_line_and_blames_no_case(thresher):
    status, _, error = thresher(COLLECT, faults={"m=16 ": "disk"})
    assert status == 1 and "the disk is full" in error.splitlines()[-1]

    limit = (OUT / journal.NAME).stat().st_size + 2000  # in the middle of a line
    with start(
        "collect --resume", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    ) as process:
        error = process.stderr.read()
    assert process.returncode == 1 and "Traceback" not in error
    assert error.splitlines()[-1] == f"thresher: cannot write to {OUT}: File too large"
    assert (OUT / journal.NAME).stat().st_size == limit and 0 < len(rows()) < CASES

    assert thresher("collect --resume")[0] == 0
    assert_whole()


def test_a_short_budget_touches_every_table_and_resume_does_the_rest(thresher):
    status, result, _ = thresher("collect --grid small --time-budget 1.5s", seconds=0.015)
    assert status == 0 and set(result["tables"]) == set(TABLES)
    assert all(counts["measured"] and counts["pending"] for counts in result["tables"].values())
    pending = sum(counts["pending"] for counts in result["tables"].values())
    assert len(thresher("collect --resume --dry-run")[1]["cases"]) == pending


@pytest.mark.parametrize(
    "change",
    [
        {"device": "Test GPU 2"},
        {"multiprocessors": 50},
        {"versions": fake_worker.MACHINE["versions"] | {"vllm": "0.26.1"}},
    ],
)
def test_resume_refuses_another_gpu_or_version(thresher, change):
    thresher(COLLECT, faults={"m=16 ": "disk"})
    before = (OUT / journal.NAME).read_bytes()
    status, _, error = thresher("collect --resume", machine=change)
    assert status == 1 and "was collected on Test GPU (100 multiprocessors), vllm 0.26.0" in error
    assert (OUT / journal.NAME).read_bytes() == before


def test_nothing_that_exists_is_overwritten(thresher):
    thresher(COLLECT)
    assert "pass --resume" in thresher(COLLECT)[2]
    Path("theirs/data").mkdir(parents=True)
    assert "not a collection's" in thresher(f"{COLLECT} --out theirs")[2]
    assert [path.name for path in Path("theirs").iterdir()] == ["data"]
    edited = (OUT / "test_gpu.yaml").read_text().replace("per_node: 8", "per_node: 4")
    (OUT / "test_gpu.yaml").write_text(edited)
    thresher("collect --resume")
    assert (OUT / "test_gpu.yaml").read_text() == edited


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "reads version 1"),
        ('"outcome": {', '"outcome": ', "line 2 of"),
        ('"latency": ', '"other": ', "line 2 of"),
        ('"latency": ', '"latency": "slow", "other": ', "latency"),
        ('"case": "gemm', '"case": "other', "no earlier line plans"),
        ('"k": ', '"other": ', "'k' is missing"),
        ('"sm_version": ', '"other": ', "sm_version"),
        ('"vllm": ', '"other": ', "'vllm' is missing"),
        ('"table": "gemm"', '"table": "other"', "line 1 of"),
    ],
)
def test_a_damaged_journal_is_named_and_kept(thresher, old, new, message):
    thresher(COLLECT, faults={"m=16 ": "disk"})
    damaged = (OUT / journal.NAME).read_text().replace(old, new, 1)
    (OUT / journal.NAME).write_text(damaged)
    status, _, error = thresher("collect --resume")
    assert status == 1 and message in error and (OUT / journal.NAME).read_text() == damaged
