"""The process that runs cases, so that a fault costs one case: a line of JSON in, a line out."""

import ctypes
import errno
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from thresher.collect.machine import Machine, detect
from thresher.collect.supervisor import CUDA_FAULT
from thresher.collect.tables import Case, Row
from thresher.collect.work import least_work
from thresher.errors import ThresherError, first_line

Measure = Callable[[str, Case], tuple[list[float], str]]
PR_SET_PDEATHSIG = 1


def _failure(error: Exception) -> Row:
    """`fatal` ends the collection, since it says nothing about the case."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return {"fatal": f"the disk is full ({error}); make room, then pass --resume"}
    text, cause = str(error).lower(), "error"
    if "out of memory" in text or isinstance(error, MemoryError):
        cause = "out of memory"
    elif "cuda error" in text:
        cause = CUDA_FAULT
    message = f"{type(error).__name__}: {first_line(error)}"
    return {"cause": cause, "message": message, "traceback": traceback.format_exc()}


def _outcome(measure: Measure, module: str, case: Case) -> Row:
    try:
        samples, kernel_source = measure(module, case)
    except Exception as error:
        return _failure(error)
    low, median, high = np.percentile(samples, (10, 50, 90))
    timing = {"latency": median, "latency_p10": low, "latency_p90": high, "samples": len(samples)}
    return {"kernel_source": kernel_source} | timing | asdict(least_work(case))


def serve(describe: Callable[[], Machine], measure: Measure) -> None:
    # The kernel ends this process with its parent, even inside a call that never returns.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    try:
        greeting: Row = {"machine": asdict(describe())}
    except ThresherError as error:
        greeting = {"fatal": str(error)}
    print(json.dumps(greeting), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        outcome = _outcome(measure, request["module"], Case(**request["case"]))
        print(json.dumps(outcome), file=replies)


def _measure(module: str, case: Case) -> tuple[list[float], str]:
    from thresher.collect.operators.measure import measure

    return measure(module, case)


if __name__ == "__main__":
    serve(detect, _measure)
