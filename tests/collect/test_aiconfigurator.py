"""The tables of a real collection, in the real aiconfigurator.

`version-1.jsonl` is the journal of `thresher collect --grid small` on an H200 with vLLM 0.26.0.
Every release must open it unchanged.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet
import pytest

from thresher.collect import checks, journal
from thresher.collect.collection import read_collection
from thresher.collect.export import Format, export
from thresher.collect.tables import TABLES

HERE = Path(__file__).parent
THEIRS = [name for name in TABLES if not name.startswith("thresher")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    shutil.copy(HERE / "version-1.jsonl", folder / journal.NAME)
    export(journal.read(folder), Format.PARQUET, tmp_path_factory.mktemp("scratch"))
    return folder


@pytest.fixture
def run():
    if "THRESHER_TEST_AICONFIGURATOR" not in os.environ:
        pytest.skip("needs THRESHER_TEST_AICONFIGURATOR; see .ci/install-aiconfigurator")

    def output(program, *arguments):
        command = [Path(os.environ["THRESHER_TEST_AICONFIGURATOR"], "bin", program), *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return output


def latency(rows, **key):
    (row,) = (row for row in rows if key.items() <= row.items())
    return row["latency"]


def test_the_stored_journal_gives_every_table_under_the_roofline(root):
    collection = read_collection(root)
    assert set(collection.tables) == set(TABLES) and str(collection) == "NVIDIA H200, vLLM 0.26.0"
    assert checks.Kind.TOO_FAST not in {flag.kind for flag in checks.flags(collection)}
    assert collection.limits.bytes == pytest.approx(4.8e12, rel=0.01)  # as on the data sheet
    gemm = pyarrow.parquet.read_table(next(root.rglob("gemm_perf.parquet")))
    assert " ".join(gemm.column_names).startswith(
        "framework version device op_name kernel_source gemm_dtype m n k latency latency_p10"
    )


def test_aiconfigurator_loads_all_eight_tables_and_returns_our_values(root, run):
    seen = json.loads(run("python", HERE / "in_aiconfigurator.py", root, "nvidia_h200", *THEIRS))
    tables = read_collection(root).tables
    for name in THEIRS:
        assert {ms for _, ms in seen[name]} == {row["latency"] for row in tables[name]}, name
        for row in tables[name]:
            size = row["isl"] + row["step"] if "isl" in row else row[TABLES[name].axes[-1]]
            assert any(ms == row["latency"] and size in sizes for sizes, ms in seen[name])
    assert seen["queries"] == [
        latency(tables["gemm"], gemm_dtype="bfloat16", m=128, n=6144),
        latency(tables["dsa_generation_module"], kv_cache_dtype="fp8", batch_size=16, step=4096),
    ]


def test_aiconfigurator_estimates_a_dense_model_from_our_rows(root, run):
    flags = "--model-path Qwen/Qwen3-8B --backend vllm --system nvidia_h200 --batch-size 1"
    flags += " --isl 1024 --osl 16 --perf-db-version 0.26.0 --systems-paths"
    printed = run("aiconfigurator", "cli", "estimate", *flags.split(), root)
    rows = [r for r in read_collection(root).tables["gemm"] if r["gemm_dtype"] == "bfloat16"]
    # A decode step is mostly the four GEMMs of each of 36 layers, and the head.
    gemms = sum(r["latency"] * (1 if r["n"] > 10**5 else 36) for r in rows if r["m"] == 1)
    assert gemms < float(re.search(r"TPOT: +([\d.]+) ms", printed)[1]) < 1.5 * gemms
