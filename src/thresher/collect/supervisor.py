"""Keeps a worker process alive, and turns its crashes and hangs into a case's failure."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from thresher.collect.machine import Machine
from thresher.collect.tables import Case, Row
from thresher.errors import ThresherError

COMMAND = [sys.executable, "-m", "thresher.collect.worker"]
START_SECONDS = 600
CUDA_FAULT = "CUDA fault"


class Supervisor:
    """The worker prints to `log`, and keeps its temporary files in `scratch`."""

    def __init__(self, log: Path, scratch: Path) -> None:
        self._log, self._scratch = log, scratch
        self._process: subprocess.Popen[bytes] | None = None
        self._machine: Machine | None = None

    def start(self) -> Machine:
        # Inductor's cache, and Triton's after it, would follow TMPDIR and be lost with `scratch`.
        kernels = Path(tempfile.gettempdir(), f"torchinductor_uid_{os.getuid()}")
        defaults = {"TORCHINDUCTOR_CACHE_DIR": str(kernels), "GLOO_SOCKET_IFNAME": "lo"}
        defaults |= {"VLLM_LOGGING_LEVEL": "WARNING"}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                COMMAND,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=defaults | os.environ | {"TMPDIR": str(self._scratch.absolute())},
                start_new_session=True,
            )
        greeting = self._exchange(b"", START_SECONDS)
        if "cause" in greeting:
            raise ThresherError(f"at its start {greeting['message']}; see {self._log}")
        machine = Machine(**greeting["machine"])
        if self._machine and str(machine) != str(self._machine):
            raise ThresherError(f"the machine changed from {self._machine} to {machine}")
        self._machine = machine
        return machine

    def close(self) -> int:
        """Ends the worker and the compilers it may have started. Returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.returncode

    def _exchange(self, request: bytes, seconds: float) -> Row:
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request)
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self.close()
            return {"cause": "hang", "message": f"the worker gave no answer in {seconds:g} s"}
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)  # its pipe closes a little before it has ended
            status = self.close()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return {"cause": "crash", "message": f"the worker ended ({how})"}
        reply = json.loads(line)
        if "fatal" in reply:
            raise ThresherError(reply["fatal"])
        return reply

    def run(self, module: str, case: Case, seconds: float) -> Row:
        """The measured columns, or the `cause` and `message` of a failure."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self.start()
        request = json.dumps({"module": module, "case": asdict(case)}) + "\n"
        outcome = self._exchange(request.encode(), seconds)
        if outcome.get("cause") == CUDA_FAULT:  # which spoils the context for good
            self.close()
        return outcome
