"""A vLLM server in a child process on this machine's loopback, and a client for it."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from thresher.policy.rule import Phase

START_TIMEOUT_S = 1800
REQUEST_TIMEOUT_S = 600
LOG_CHARACTERS = 12000


class Server:
    """Starts on entry without waiting, so that several can start side by side."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        self._environment, self._opener = environment, build_opener(ProxyHandler({}))

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile(prefix="thresher-server-")
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if isinstance(error, HTTPError) and self.answered(error):
            error.add_note(f"The server's log ends:\n{self.log[-LOG_CHARACTERS:]}")
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def answered(self, error: HTTPError) -> bool:
        return error.url.startswith(f"{self.url}/")

    def cause_of(self, error: HTTPError) -> str:
        """The first exception in its log, since a dead engine's reply names none; or the reply."""
        logged = re.search(r"ERROR .*\] (\w*Error\b.*)", self.log)
        return logged[1] if logged else error.read().decode()

    def wait(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise RuntimeError(f"the server did not start; its log ends:\n{self.log[-LOG_CHARACTERS:]}")

    def get(self, path: str) -> str:
        with self._opener.open(self.url + path, timeout=REQUEST_TIMEOUT_S) as response:
            return response.read().decode()

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The open response."""
        headers = {"Content-Type": "application/json"}
        request = Request(self.url + path, json.dumps(body or {}).encode(), headers)
        return self._opener.open(request, timeout=REQUEST_TIMEOUT_S)

    def _completion(self, fields: dict[str, Any]) -> Any:
        """Greedy, to the full length, and sharing no cached prefix, unless `fields` say so."""
        body = {"temperature": 0, "ignore_eos": True, "cache_salt": uuid.uuid4().hex} | fields
        return self.post("/v1/completions", body)

    def complete(self, **fields: Any) -> dict[str, Any]:
        with self._completion(fields) as response:
            return json.load(response)

    def stream(self, **fields: Any) -> Iterator[dict[str, Any]]:
        with self._completion(fields | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def caches_prefixes(self) -> bool:
        """By default, vLLM 0.26 does not for a hybrid model."""
        return 'enable_prefix_caching="True"' in self.get("/metrics")

    def speculates(self) -> bool:
        return "vllm:spec_decode_num_drafts" in self.get("/metrics")

    def tiles(self, phase: Phase) -> tuple[int, int]:
        """(seen, skipped) so far; zeros on a stock server."""
        page, pattern = self.get("/metrics"), r'thresher_tiles_{}_total{{.*phase="{}"}} (\d+)'
        seen, skipped = (
            sum(map(int, re.findall(pattern.format(name, phase), page)))
            for name in ("seen", "skipped")
        )
        return seen, skipped
