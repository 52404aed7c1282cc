"""Predicts starts of vLLM, makes them with dummy weights on a GPU, and compares the two.

    python tests/planner/record_starts.py tests/planner/starts.json new.json --jobs 5

Each start gives a `config`, vLLM's `options` and perhaps a `draft`'s config or a processor's
`files`. Options under `also` are for vLLM alone. One whose config holds a calibration runs on
Thresher's backend. All are predicted before the first is made. The exit status is 1 if one does not
start, or is over 1% off in tokens.

Under vLLM 0.26 a start ends as soon as the cache has its size. vLLM 0.35 sizes it after warm-up, so
there each start runs whole. One marked `alone` has the GPU to itself. The others share it, so their
reading of free memory is replaced by the driver's account of their own process.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
import vllm
from start_files import lay_out
from vllm import LLM
from vllm.model_executor.models import registry
from vllm.utils.import_utils import import_pynvml
from vllm.v1.engine import core

from thresher.integrations.vllm.options import Options
from thresher.planner import EngineSettings, plan
from thresher.planner.releases import find_release

TOLERANCE = 0.01
MEASURES = find_release(vllm.__version__).measures
FORK = multiprocessing.get_context("fork")
CONTEXT_LOCK = FORK.Lock()


class Sized(BaseException):
    """Carries the figures out through vLLM's own exception handlers."""


def count_only_this_process():
    nvml = import_pynvml()

    def usage():
        nvml.nvmlInit()
        listed = nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByIndex(0))
        return {process.pid: process.usedGpuMemory for process in listed}

    with CONTEXT_LOCK:  # in a container, the driver knows us by another number
        before = usage()
        total = torch.cuda.mem_get_info()[1]
        new = usage().keys() - before.keys()
    (ours,) = [os.getpid()] if os.getpid() in new else new
    torch.accelerator.get_memory_info = lambda device=None: (total - usage()[ours], total)


def tune_briefly():
    """Mamba's kernels take minutes to tune. Two candidates need the same memory as all."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:2]


def size_cache(engine, config):
    from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config

    worker = engine.model_executor.driver_worker.worker
    core.register_all_kvcache_specs(config)
    specs = engine.model_executor.get_kv_cache_specs()
    budget = engine.model_executor.determine_available_memory()
    cache = generate_scheduler_kv_cache_config(core.get_kv_cache_configs(config, specs, budget))
    raise Sized(
        {
            "vllm": vllm.__version__,
            "gpu": torch.cuda.get_device_name(),
            "total_bytes": worker.init_snapshot.total_memory,
            "weights_bytes": int(worker.model_runner.model_memory_usage),
            "activation_bytes": worker.peak_activation_memory,
            "non_torch_bytes": worker.non_torch_memory,
            "graph_bytes": worker.cudagraph_memory_estimate,
            "kv_cache_bytes": budget[0],
            "block_size": config.cache_config.block_size,
            "gpu_blocks": cache.num_blocks,
            "kv_tokens": core.get_kv_cache_capacity(config, cache)[0],
        }
    )


def after_warm_up(llm):
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

    engine = llm.llm_engine.engine_core.engine_core
    worker, cache = engine.model_executor.driver_worker.worker, engine.scheduler.kv_cache_config
    return {
        "vllm": vllm.__version__,
        "gpu": torch.cuda.get_device_name(),
        "total_bytes": worker.init_snapshot.total_memory,
        "weights_bytes": int(worker.model_runner.model_memory_usage),
        "gpu_blocks": cache.num_blocks,
        "kv_tokens": get_kv_cache_capacity(engine.vllm_config, cache)[0],
    }


def predict(start, gpu):
    with tempfile.TemporaryDirectory() as folder:
        settings = EngineSettings(**lay_out(start, Path(folder)))
        result = plan(folder, settings, gpu=gpu, vllm_version=vllm.__version__).to_json()
    parts = "weights", "activations", "overhead", "graphs", "workspace", "kv_cache"
    return {key: result[key] for key in (*(f"{part}_bytes" for part in parts), "kv_tokens")}


def run(start, folder):
    """In a process of its own. Leaves result.json in `folder`, or a traceback in its log."""
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        options = lay_out(start, folder) | {"skip_tokenizer_init": "files" not in start}
        options |= start.get("also", {})
        if start["predicted"]["workspace_bytes"]:
            os.environ.update(Options().environment())
            options["attention_backend"] = "CUSTOM"
        if not start.get("alone"):
            count_only_this_process()
        tune_briefly()
        raise Sized(after_warm_up(LLM(str(folder), load_format="dummy", **options)))
    except Sized as sized:
        (folder / "result.json").write_text(json.dumps(sized.args[0]))
    except Exception:
        traceback.print_exc()
    os._exit(0)


def run_all(starts, root, jobs, seconds):
    waiting, running, deadline = list(starts), {}, time.monotonic() + seconds
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < jobs:
            start = waiting.pop(0)
            (root / start["name"]).mkdir(parents=True)
            process = FORK.Process(target=run, args=(start, root / start["name"]))
            process.start()
            running[process.sentinel] = process
        for ended in wait(running, deadline - time.monotonic()):
            running.pop(ended).join()
    for process in running.values():
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="starts that share the GPU")
    parser.add_argument("--seconds", type=float, nargs=2, default=(3600, 3600), help="per kind")
    parser.add_argument("--logs", type=Path, help="a new folder for vLLM's logs")
    parser.add_argument("--gpu", help="the GPU to predict for; by default the local one")
    arguments = parser.parse_args()
    starts = json.loads(arguments.starts.read_text())["starts"]
    root = arguments.logs or Path(tempfile.mkdtemp())

    for start in starts:
        start["predicted"] = predict(start, arguments.gpu)
        print(f"{start['name']}: {start['predicted']['kv_tokens']:,} tokens predicted", flush=True)

    if not MEASURES:
        core.EngineCore._initialize_kv_caches = size_cache
    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM again
    gc.freeze()  # vLLM collects garbage a dozen times in a start
    shared = [start for start in starts if not start.get("alone")]
    run_all(shared, root, arguments.jobs, arguments.seconds[0])
    run_all([start for start in starts if start not in shared], root, 1, arguments.seconds[1])

    lines, agreeing = [], 0
    for start in starts:
        result = root / start["name"] / "result.json"
        if not result.exists():
            print(f"{start['name']} did not start; see {result.with_name('log')}", file=sys.stderr)
            continue
        measured = json.loads(result.read_text())
        error = start["predicted"]["kv_tokens"] / measured["kv_tokens"] - 1
        print(f"{start['name']}: {measured['kv_tokens']:,} tokens; the plan is off by {error:+.2%}")
        agreeing += abs(error) <= TOLERANCE
        lines.append(json.dumps(start | {"measured": measured}))
    arguments.out.write_text('{"version": 1, "starts": [\n' + ",\n".join(lines) + "\n]}\n")
    return agreeing != len(starts)


if __name__ == "__main__":
    sys.exit(main())
