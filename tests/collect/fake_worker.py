"""The real worker loop around made-up operators, and the real command around that.

    fake_worker.py collect ...   runs `thresher collect ...` on this worker
    fake_worker.py               is the worker

FAKE is JSON: `machine` overrides fields, `faults` maps a part of a case's name to what happens in
that case, `seconds` is how long each takes, and `calls` is a file that lists the cases begun.
"""

import errno
import json
import os
import signal
import sys
import tempfile
import time

from thresher.collect import supervisor, worker
from thresher.collect.machine import Machine
from thresher.collect.work import least_work

COMMAND = [sys.executable, __file__]
MACHINE = {
    "device": "Test GPU",
    "versions": {"vllm": "0.26.0", "torch": "2.11.0", "thresher": "0.1.0"},
    "sm_version": 90,
    "multiprocessors": 100,
    "clock_hz": 2 * 10**9,
    "memory_bytes": 80 << 30,
    "memory_bytes_per_s": 4 * 10**12,
    "l2_bytes": 50 << 20,
}
ERRORS = {
    "memory": RuntimeError("CUDA out of memory. Tried to allocate 2.00 TiB"),
    "fault": RuntimeError("CUDA error: an illegal memory access was encountered\nmore lines"),
    "error": TypeError("forward() takes 3 arguments"),
    "disk": OSError(errno.ENOSPC, "No space left on device"),
}
spoiled = False


def latency(case):
    """Above the roofline of MACHINE, and growing with the work."""
    work = least_work(case)
    return 0.005 + (work.bf16_flops + work.fp8_flops / 2) / 6e11 + work.bytes / 3e9


def measure(module, case):
    global spoiled
    fake = json.loads(os.environ.get("FAKE", "{}"))
    print("a library prints to standard output")
    if "calls" in fake:
        with open(fake["calls"], "a") as calls:  # noqa: PTH123
            print(json.dumps([os.getpid(), module, str(case)]), file=calls)
    time.sleep(fake.get("seconds", 0))
    fault = next((f for part, f in fake.get("faults", {}).items() if part in f"{case} "), None)
    spoiled |= fault == "fault"
    if fault:
        tempfile.mkdtemp()
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "hang":
        time.sleep(600)
    if fault or spoiled:
        raise ERRORS[fault or "fault"]
    return [latency(case) * factor for factor in (0.99, 1, 1.01)], "made up"


if __name__ == "__main__" and sys.argv[1:]:
    from thresher.cli.main import main

    supervisor.COMMAND = COMMAND
    sys.exit(main(sys.argv[1:]))
elif __name__ == "__main__":
    changes = json.loads(os.environ.get("FAKE", "{}")).get("machine", {})
    worker.serve(lambda: Machine(**MACHINE | changes), measure)
