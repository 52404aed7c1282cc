"""`thresher report` on tables."""

import base64
import csv
import re
import shutil
from pathlib import Path

import pytest
from collect import fake_worker

from thresher.cli.main import main
from thresher.collect import checks, supervisor
from thresher.collect.collection import read_collection

GEMM = Path("data/test_gpu/vllm/0.26.0/gemm_perf.txt")


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    out = tmp_path_factory.mktemp("collected")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "COMMAND", fake_worker.COMMAND)
        flags = "--grid small --tables gemm --format txt"
        assert main(["collect", "--out", str(out), *flags.split()]) == 0
    return out


@pytest.fixture
def tables(collected, tmp_path):
    return shutil.copytree(collected, tmp_path / "tables")


def edit(tables, change):
    """`change` alters the rows of 4096 x 4096 in 16 bits, which it is given by their m."""
    rows = list(csv.DictReader((tables / GEMM).read_text().splitlines()))
    shape = {"gemm_dtype": "float16", "n": "4096", "k": "4096"}
    change({int(row["m"]): row for row in rows if shape.items() <= row.items()})
    with (tables / GEMM).open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def scale(row, factor, columns=("latency", "latency_p10", "latency_p90")):
    row.update({column: float(row[column]) * factor for column in columns})


def test_sound_rows_are_not_flagged_and_each_fault_is(thresher, tables):
    assert checks.flags(read_collection(tables)) == []

    def spoil(rows):
        scale(rows[8192], 0.5)  # 819 TFLOP/s is the limit, and it had 560
        scale(rows[16], 2.5)
        scale(rows[1], 1.2, ["latency_p90"])

    edit(tables, spoil)
    status, result, _ = thresher("report tables")
    found = {(flag["key"]["m"], flag["kind"]) for flag in result["flags"]}
    assert (status, found) == (0, {(8192, "too fast"), (128, "not monotonic"), (1, "noisy")})
    page = Path(result["report"]).read_text()
    assert page.count("<img") == 1 and "m=16 takes" in page and "http" not in page


def test_compare_pairs_the_same_cases_across_layouts(thresher, tables):
    thresher("collect --grid small --tables gemm,context_attention --out other")
    edit(tables, lambda rows: scale(rows[1024], 1.5))
    comparison = thresher("report tables --compare other/test_gpu.yaml")[1]["comparison"]
    assert list(comparison) == ["gemm"]
    first, *rest = comparison["gemm"].pop("pairs")
    assert (first["key"]["m"], first["difference"], len(rest)) == (1024, pytest.approx(0.5), 64)
    assert list(comparison["gemm"].values()) == [0, 0, 1]
    assert "+50.0%" in Path("thresher-tables.html").read_text()


def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(tables):
    clean = read_collection(tables).tables
    header, rest = (tables / GEMM).read_text().split("\n", 1)
    text = f"{header.upper()}\n\n \n{rest.replace('float16', ' BFloat16')}{',' * 16}\n".replace(
        "\n", "\r\n"
    )
    (tables / GEMM).write_bytes(text.encode("utf-8-sig"))
    assert read_collection(tables).tables == clean


def test_text_from_a_table_stays_text(thresher, tables):
    markup = r"<script>$\nope$</script>"
    text = (tables / GEMM).read_text().replace("Test GPU", markup).replace(",fp8,", f",{markup},")
    (tables / GEMM).write_text(text)
    assert thresher("report tables --compare tables")[0] == 0
    page = Path("thresher-tables.html").read_text()
    chart = base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]).decode()
    assert "<script" not in page + chart and r"$\nope$" in chart


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (GEMM, ",latency,", ",ms,", "'latency' is missing"),
        (GEMM, ",float16,1,", ",float16,one,", "m must be a number"),
        (GEMM, ",1\n", ",2\n", "reads thresher_format 1 only"),
        (GEMM, ",1\n", "\n", "Expected 17 columns"),
        ("test_gpu.yaml", "mem_bw:", "mem_bw: [", "not valid YAML"),
        ("test_gpu.yaml", "mem_bw: ", "mem_bw: -", "at least 1"),
        ("test_gpu.yaml", "mem_bw: ", "mem_bw: fast", "mem_bw must be a number"),
        ("test_gpu.yaml", "\ngpu:", "\ngpu: 1\nother:", "gpu"),
        ("test_gpu.yaml", "data/test_gpu", "[]", "data_dir"),
        ("test_gpu.yaml", "data/test_gpu", "elsewhere", "holds no table"),
        ("test_gpu.yaml", "data_dir", "other", "has no system file"),
    ],
)
def test_damaged_tables_get_one_line(thresher, tables, file, old, new, message):
    (tables / file).write_text((tables / file).read_text().replace(old, new, 1))
    status, _, error = thresher("report tables")
    assert status == 1 and message in error and len(error.splitlines()) == 1


@pytest.mark.parametrize("file", [GEMM, "journal.jsonl", "test_gpu.yaml"])
def test_the_page_never_replaces_the_collection(thresher, tables, file):
    status, _, error = thresher(f"report tables --out tables/{file}")
    assert status == 1 and "would replace" in error


def test_rows_without_work_or_spread_are_not_passed_off_as_checked(thresher, tables):
    lines = (tables / GEMM).read_text().splitlines()
    (tables / GEMM).write_text("".join(",".join(line.split(",")[:10]) + "\n" for line in lines))
    assert thresher("report tables")[0] == 0
    assert "<td>65</td><td>-</td><td>0</td><td>-</td>" in Path("thresher-tables.html").read_text()
