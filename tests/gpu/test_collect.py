"""The real worker on a GPU, through faults that only a GPU has."""

import sys
from contextlib import closing

import pytest

from thresher.collect import supervisor
from thresher.collect.tables import Case

pytestmark = pytest.mark.gpu

FAULTY_WORKER = """
import torch
from thresher.collect import machine, worker
from thresher.collect.operators.measure import measure

def faulty(module, case):
    if case.key["m"] == 13:
        torch.zeros(4, device="cuda")[torch.tensor([99], device="cuda")].tolist()
    before = torch.cuda.get_rng_state()
    result = measure(module, case)
    assert torch.cuda.get_rng_state().equal(before), "set-up drew from the CUDA generator"
    return result

worker.serve(machine.detect, faulty)
"""


def gemm(m, n):
    return Case("gemm", {"gemm_dtype": "bfloat16", "m": m, "n": n, "k": n})


def test_a_case_is_measured_after_running_out_of_memory_and_after_a_fault(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", FAULTY_WORKER])
    cases = gemm(16, 1 << 20), gemm(16, 4096), gemm(13, 4096), gemm(16, 4096)
    with closing(supervisor.Supervisor(tmp_path / "log", tmp_path)) as worker:
        outcomes = [worker.run("gemm", case, 120) for case in cases]
    assert [o.get("cause") for o in outcomes] == ["out of memory", None, "CUDA fault", None]
    assert all(outcome["latency"] > 0 for outcome in outcomes[1::2])
