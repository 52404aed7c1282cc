"""Runs a `thresher` command as on a slow host: every vLLM engine that it starts runs in cProfile.

    python tests/gpu/slow_host.py [--no-check] bench MODEL --serve ...

With `--no-check`, a server also takes the steps that would wait for the host.
"""

import argparse
import cProfile
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import vllm_plugins
from wrapt import when_imported, wrap_function_wrapper

PROFILE = cProfile.Profile()


def slow_down():
    def load(method, _, args, kwargs):
        method(*args, **kwargs)
        PROFILE.enable()

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module.Worker, "load_model", load)


def drop_check():
    @when_imported("thresher.policy.pace")
    def _(module):
        wrap_function_wrapper(module.Pace, "waits", lambda *_: False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-check", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    plugins = ["slow_down", "drop_check"] if args.no_check else ["slow_down"]
    with TemporaryDirectory() as folder:
        vllm_plugins.declare(folder, "slow_host", general={name: name for name in plugins})
        paths = folder, str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "VLLM_CACHE_ROOT": folder,  # so the race is run anew, and no real server reads it
        }
        return subprocess.call([sys.executable, "-m", "thresher", *args.command], env=environment)


if __name__ == "__main__":
    sys.exit(main())
