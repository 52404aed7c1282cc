import os
import subprocess
from pathlib import Path

import tiny

from thresher.integrations.vllm.options import Options


def test_vllm_s_dsa_calls_reach_our_plugin(vllm, tmp_path):
    tiny.save_deepseek(tmp_path)
    environment = vllm.environment | Options(dsa=True).environment()
    environment["PYTHONPATH"] += os.pathsep + str(Path(tiny.__file__).parent)
    command = vllm.python, Path(__file__).with_name("dsa_layers.py"), tmp_path
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "Thresher serves DeepSeek Sparse Attention" in done.stdout
    assert "could not prewarm" not in done.stdout
