"""Compiles the kernels for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
from thresher.skip.hopper import launch, runtime

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, False), (torch.float16, True)])
def test_hopper_kernels_fit_and_keep_their_products_asynchronous(head_dim, dtype, softcap):
    for name, build in launch.builds(head_dim, dtype, softcap).items():
        _, log = runtime.compile_cubin(name, build.defines)
        assert build.shared_bytes <= SHARED_BYTES[90]
        assert "Performance Loss" not in log
        assert "setmaxnreg" not in log


@pytest.mark.parametrize(("capability", "head_dim"), [(80, 128), (90, 64), (120, 128), (120, 256)])
def test_triton_kernels_fit_shared_memory(capability, head_dim):
    script = Path(__file__).with_name("compile_for.py")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = sys.executable, script, str(capability), str(head_dim)
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert len({kernel["name"] for kernel in kernels}) == 7
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
