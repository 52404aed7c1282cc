"""Runs the real vLLM on the CPU, from the folder that `.ci/install-engines` fills."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from gpu import vllm_plugins

from thresher.bench.server import Server
from thresher.integrations.vllm import compat


class Installation:
    """One version of vLLM beside our package, entry point included."""

    def __init__(self, root, version, plugin_metadata):
        self.version, self.python = version, str(root / "venv/bin/python")
        here = Path(__file__).parent  # the environment may have been made from another checkout
        paths = root / f"vllm-{version}", here, plugin_metadata, here.parents[1] / "src"
        self.environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.settings = {
            "block_size": 32,
            "max_num_batched_tokens": 768,
            "kv_cache_memory_bytes": 64 << 20,
            "gpu_memory_utilization": 0.05,
            "compilation_config": {"custom_ops": ["none"]},
        }

    def command(self, *arguments):
        return [self.python, "-m", "thresher", *map(str, arguments)]

    def plain_server(self, model, *flags, **variables):
        """`vllm serve`, with these variables."""
        command = self.python, *compat.SERVE_COMMAND[1:], model, *flags
        return Server(list(map(str, command)), self.environment | variables)

    def thresher(self, *arguments, **settings):
        """The JSON result of a command that starts an engine."""
        more = "--engine", "vllm", "--dtype", "float32"
        engine = "--engine_kwargs", json.dumps(self.settings | settings)
        return self.json_of(*arguments, *more, *engine)

    def json_of(self, *arguments):
        return json.loads(self.output_of("-m", "thresher", *arguments, "--json"))

    def output_of(self, *arguments, timeout=400, **variables):
        """Of its Python, which must succeed."""
        command, environment = [self.python, *map(str, arguments)], self.environment | variables
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout

    def server_flags(self, **settings):
        settings = self.settings | settings
        pairs = ((f"--{name}", json.dumps(value)) for name, value in settings.items())
        return ["--enforce-eager", "--dtype", "float32", *(part for pair in pairs for part in pair)]


@pytest.fixture(scope="session", params=["0.26.0", "0.35.0"])
def vllm(request, tmp_path_factory):
    if "THRESHER_TEST_ENGINES" not in os.environ:
        pytest.skip("needs THRESHER_TEST_ENGINES; see .ci/install-engines")
    folder = tmp_path_factory.mktemp("plugin")
    vllm_plugins.declare(
        folder, "cpu_vllm", platform={"cpu_vllm": "platform"}, general={"cpu_vllm": "register"}
    )
    return Installation(Path(os.environ["THRESHER_TEST_ENGINES"]).absolute(), request.param, folder)
