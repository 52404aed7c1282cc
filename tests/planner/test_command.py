import json
import subprocess
import sys

import pytest
from planner.examples import GIB, LLAMA_8B, LLAMA_70B, MLA, MXFP4_120B, save

from thresher.cli.main import main
from thresher.cli.plan import byte_count
from thresher.models.gpus import MEMORY_GIB, find_gpu
from thresher.planner import EngineSettings, plan


@pytest.fixture
def run(capsys, tmp_path):
    def run(flags, config=LLAMA_8B):
        status = main(["plan", str(save(tmp_path / "model", config)), *flags.split()])
        return status, *capsys.readouterr()

    return run


def test_the_json_is_the_python_result(run, tmp_path):
    flags = "--gpu h200 -tp 2 --Max_Model_Len 128k --kv-cache-dtype FP8 --vllm-version v0.26.0"
    settings = EngineSettings(tensor_parallel_size=2, max_model_len=128_000, kv_cache_dtype="fp8")
    printed = json.loads(run(f"{flags} --json")[1])
    assert printed == plan(tmp_path / "model", settings, gpu="H200", vllm_version="0.26").to_json()
    assert printed["kv_bytes_per_token"] == 32 * 4 * 2 * 128


def test_a_given_budget_needs_no_gpu_and_its_counts_are_exact(run):
    result = json.loads(run("--kv-cache-memory-bytes 32G --vllm-version 0.26 --json")[1])
    assert (result["fits"], result["gpu"], result["kv_cache_bytes"]) == (True, None, 32 * GIB)
    assert (result["gpu_blocks"], result["kv_tokens"]) == (16384, 262144)
    assert not result["ranges"].keys() & {"gpu_blocks", "kv_tokens", "longest_context"}


def test_the_bar_spans_the_gpu_and_runs_past_it_when_the_model_is_too_large(run):
    status, out, _ = run("--gpu H100")
    bar = next(line for line in out.splitlines() if line.startswith("["))
    assert (status, len(bar), bar[-1]) == (0, 62, "]")
    assert bar.count("█") == round(60 * 15 / 79.18)
    assert all(text in out for text in ("per GPU", "exact", " GiB to ", "Fits: vllm serve"))

    status, out, _ = run("--gpu H100", LLAMA_70B)
    assert status == 0 and "█]█" in out and "Does not fit: each GPU lacks" in out


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("", LLAMA_8B, "finds no GPU"),
        ("--gpu H1000", LLAMA_8B, "no GPU named 'H1000'"),
        ("--gpu-memory -80GiB", LLAMA_8B, "'-80GiB' is not a size"),
        ("--gpu-memory 81559", LLAMA_8B, "needs a unit"),
        ("--kv-cache-memory-bytes 0", LLAMA_8B, "--kv-cache-memory-bytes must be"),
        ("--gpu L4 -tp 3", LLAMA_8B, "attention heads (32) cannot be divided among 3"),
        ("--gpu L4 -tp -2", LLAMA_8B, "--tensor-parallel-size must be"),
        ("--gpu L4 -pp 33", LLAMA_8B, "32 layers cannot fill 33"),
        ("--gpu L4 -tp 4 -dcp 3", MLA, "must divide --tensor-parallel-size 4"),
        ("--gpu L4 -tp 8 -dcp 2", LLAMA_8B, "needs --tensor-parallel-size 16"),
        ("--gpu L4 -tp 16 -dcp 2", MXFP4_120B, "sliding-window"),
        ("--gpu L4 -ep", LLAMA_8B, "needs experts"),
        ("--gpu L4 --block-size 24", LLAMA_8B, "multiple of 16"),
        ("--gpu L4 --gpu-memory-utilization 90", LLAMA_8B, "from 0 to 1"),
        ("--gpu L4 --gpu-memory-utilization nan", LLAMA_8B, "from 0 to 1"),
        ("--gpu L4 --gpu-memory-utilization 0", LLAMA_8B, "above 0"),
        ("--gpu L4 --kv-cache-dtype int3", LLAMA_8B, "must be one of auto"),
        ("--gpu L4 --kv-cache-dtype fp8_ds_mla", LLAMA_8B, "Sparse Attention only"),
        ("--gpu L4 --max-num-seqs 4096", LLAMA_8B, "(2048) is less than --max-num-seqs"),
        ("--gpu L4 --no-enable-chunked-prefill --max-num-batched-tokens 4K", LLAMA_8B, "reach"),
        ("--gpu L4 --vllm-version latest", LLAMA_8B, "not a version"),
        ("--gpu L4 --want-concurrency 0", LLAMA_8B, "--want-concurrency must be"),
        ("--gpu L4 --measured weight=1GiB", LLAMA_8B, "--measured takes weights,"),
        ("--gpu L4 --host-memory 1TiB", LLAMA_8B, "needs --host-memory-share"),
        ("--gpu L4 --host-memory-share .2 --kv-offloading-size 4", LLAMA_8B, "not both"),
    ],
)
def test_bad_input_gets_one_line(run, flags, config, message):
    status, out, err = run(flags, config)
    assert status and not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("known", "spellings"),
    [
        ("H100 80GB", ["h100", "H100-SXM", "h100_pcie", "NVIDIA H100 80GB HBM3", "H100 80 GiB"]),
        ("A100 40GB", ["a100-40g", "A100_40", "NVIDIA A100-SXM4-40GB"]),
        ("A100 80GB", ["A100", "NVIDIA A100 80GB PCIe"]),
        ("H100 NVL 94GB", ["h100nvl"]),
        ("RTX 4090", ["4090", "rtx4090", "NVIDIA GeForce RTX 4090", "RTX 4090 24GB"]),
        ("RTX PRO 6000", ["NVIDIA RTX PRO 6000 Blackwell Server Edition"]),
        ("A10G", ["a10g"]),
        ("GH200 96GB", ["NVIDIA GH200", "NVIDIA GH200 480GB"]),
        ("GH200 144GB", ["NVIDIA GH200 144G HBM3e"]),
        ("H200 NVL 141GB", ["NVIDIA H200 NVL"]),
        ("H20 141GB", ["NVIDIA H20-3e", "h20_3e"]),
        ("H20 96GB", ["NVIDIA H20"]),
        ("GB300", ["NVIDIA GB300"]),
        ("B300", ["NVIDIA B300 SXM6 AC"]),
        ("GB10", ["NVIDIA GB10", "DGX Spark", "dgx-spark"]),
        ("RTX PRO 6000", ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"]),
        ("RTX 4090 D", ["NVIDIA GeForce RTX 4090 D", "4090d"]),
        ("RTX 3090 Ti", ["NVIDIA GeForce RTX 3090 Ti"]),
        ("RTX 5060 Ti 16GB", ["NVIDIA GeForce RTX 5060 Ti", "5060ti-16g"]),
        ("RTX 5060 Ti 8GB", ["RTX 5060 Ti 8GB"]),
    ],
)
def test_a_gpu_is_found_in_any_spelling(known, spellings):
    assert {find_gpu(name).name for name in spellings} == {known}


def test_every_gpu_is_found_by_its_own_name():
    assert [find_gpu(name).name for name in MEMORY_GIB] == list(MEMORY_GIB)


def test_the_local_gpu_is_the_smallest_that_nvidia_smi_lists(run, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA H200, 143771, 615'\necho 'NVIDIA L4, 23034, 470'\n")
    tool.chmod(0o755)
    result = json.loads(run("--json")[1])
    assert (result["gpu"], result["gpu_memory_bytes"]) == ("NVIDIA L4", 22564 << 20)
    assert result["max_num_batched_tokens"] == 2048


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (80 * GIB, ["80GiB", "80 gib", "80G", "80Gi", "80", "81920MiB", " 85899345920 "]),
        (1_500_000_000, ["1.5GB", "1.5 gb", "1.5g", "1500MB", "1.5e9", "1500000000B"]),
    ],
)
def test_a_size_is_read_in_any_spelling(size, spellings):
    assert set(map(byte_count, spellings)) == {size}


@pytest.mark.parametrize(
    ("flags", "config", "blocks"),
    [
        ("", LLAMA_8B, 0),
        ("--kv-offloading-size 4", LLAMA_8B, 2048),
        ("--kv-offloading-size 4GiB -tp 4", LLAMA_8B, 2048),
        ("--host-memory 64GiB --host-memory-share 0.25 -dp 2", LLAMA_8B, 4096),
        ("--kv-offloading-size 64 -tp 8", MLA, 64 * GIB // (8 * 16 * 70272)),
        ("--kv-offloading-size 64 -tp 8 --vllm-version 0.35", MLA, 64 * GIB // (64 * 70272)),
    ],
)
def test_cpu_blocks(run, flags, config, blocks):
    out = run(f"--vllm-version 0.26 --gpu H200 --json {flags}", config)[1]
    assert json.loads(out)["cpu_blocks"] == blocks


@pytest.mark.parametrize(
    ("version", "gpu", "defaults"),
    [
        ("0.11", "H100", (0.9, 16, 8192, 1024)),
        ("0.26", "A100", (0.92, 16, 2048, 256)),
        ("0.26", "B200", (0.92, 16, 8192, 1024)),
        ("0.28", "B200", (0.92, 16, 16384, 1024)),
        ("0.34", "H100", (1.0, 64, 8192, 1024)),
        ("0.35", "B200", (1.0, 64, 16384, 1024)),
        ("0.35", "GB10", (1.0, 64, 2048, 256)),
    ],
)
def test_defaults_follow_the_version_and_the_gpu(planned, version, gpu, defaults):
    result = planned(LLAMA_8B, vllm_version=version, gpu=gpu)
    batch = result.max_num_batched_tokens, result.max_num_seqs
    assert (result.gpu_memory_utilization, result.block_size, *batch) == defaults


def test_planning_imports_no_torch(tmp_path):
    script = "import sys, thresher.cli.main as m; m.main(); sys.exit('torch' in sys.modules)"
    words = "plan", save(tmp_path, LLAMA_8B), "--gpu", "H100"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 0 and "Fits" in done.stdout
