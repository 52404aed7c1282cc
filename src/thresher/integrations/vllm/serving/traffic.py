"""What a step's requests are to our plan, and counts of where all tokens went."""

from collections.abc import Container
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thresher.integrations.vllm import canary
from thresher.policy.routing import LONGEST, Routing, route
from thresher.policy.rule import BLOCK_ROWS

TAKEN = "taken"
REASONS = ASKED, SHORT_CONTEXT, SHORT_CHUNK, NO_GAIN, UNSUPPORTED = (
    "asked",
    "short_context",
    "short_chunk",
    "no_gain",
    "unsupported",
)
FOLDED_STEPS = 128
"""Steps are counted many at a time, which costs the host least."""


def _on(device: torch.device, host: np.ndarray) -> Tensor:
    """Without waiting for the device."""
    staged = torch.from_numpy(host)
    staged = staged.pin_memory() if device.type == "cuda" else staged
    return staged.to(device, non_blocking=True)


class Traffic:
    """The host counts, from its own lengths. Speculation can leave those a few tokens too high."""

    def __init__(self) -> None:
        self._dense_ids: set[str] = set()
        self._rows: list[int] = []  # of the batch, those that asked
        self._mask: tuple[object, np.ndarray, Tensor] | None = None
        self._prompt_lens: dict[str, int] = {}  # of the prompts that are cut into chunks
        self._chunked: list[tuple[str, int]] = []  # those in the batch, with their rows
        self._unseen = 0  # this step's tokens, until a builder has seen them
        self._counts = dict.fromkeys((TAKEN, *REASONS), 0)
        self._steps: list[tuple[np.ndarray, np.ndarray, list[int]]] = []
        self._routing = Routing()

    def begin(self, scheduled: Any, batch: list[str], known: Container[str]) -> None:
        """See `compat.after_inputs`."""
        self._counts[UNSUPPORTED] += self._unseen
        self._unseen = scheduled.total_num_scheduled_tokens
        for request in scheduled.scheduled_new_reqs:
            length, name = len(request.prompt_token_ids or ()), request.req_id
            self._prompt_lens.pop(name, None)
            if request.num_computed_tokens + scheduled.num_scheduled_tokens[name] < length:
                self._prompt_lens[name] = length
            if canary.marked_dense(request):
                self._dense_ids.add(request.req_id)
            else:
                self._dense_ids.discard(request.req_id)
        if self._dense_ids or self._rows:
            self._dense_ids = {name for name in self._dense_ids if name in known}
            self._rows = [row for row, name in enumerate(batch) if name in self._dense_ids]
        if self._prompt_lens or self._chunked:
            lengths = self._prompt_lens = {k: n for k, n in self._prompt_lens.items() if k in known}
            self._chunked = [(name, row) for row, name in enumerate(batch) if name in lengths]

    def continues(self, common: Any, device: torch.device) -> Tensor | None:
        """As `SparseAttention.plan` takes it, or None if it holds for no request."""
        if not self._chunked or common.seq_lens_cpu_upper_bound is None:
            return None
        host, kv_lens = np.zeros(common.num_reqs, bool), common.seq_lens_cpu_upper_bound.numpy()
        for name, row in self._chunked:
            if row < len(host) and kv_lens[row] + BLOCK_ROWS <= self._prompt_lens.get(name, 0):
                host[row] = True
            else:
                self._prompt_lens.pop(name, None)
        return _on(device, host) if host.any() else None

    def dense(self, count: int, device: torch.device) -> tuple[np.ndarray, Tensor] | None:
        """Bool `[count]` on the host and on the device, or None if no request asked."""
        if not self._rows:
            return None
        if self._mask is None or self._mask[0] != (self._rows, count):
            host = np.isin(np.arange(count), self._rows)
            self._mask = (self._rows, count), host, _on(device, host)
        return self._mask[1:]

    def see(self, common: Any, routing: Routing) -> None:
        """Counts the step once, however many builders see it. Dummy runs are no steps."""
        if not self._unseen or common.seq_lens_cpu_upper_bound is None:
            return
        if len(self._steps) == FOLDED_STEPS or routing is not self._routing:
            self._fold()
        self._unseen, self._routing = 0, routing
        starts = common.query_start_loc_cpu.numpy()[: common.num_reqs + 1]
        lengths = common.seq_lens_cpu_upper_bound.numpy()[: common.num_reqs]
        self._steps.append((starts[1:] - starts[:-1], lengths.copy(), self._rows))

    def _fold(self) -> None:
        if not self._steps:
            return
        new, whole, rows = zip(*self._steps, strict=True)
        self._steps.clear()
        q_lens, kv_lens, routing = np.concatenate(new), np.concatenate(whole), self._routing
        asked, firsts = np.zeros(len(q_lens), bool), accumulate(map(len, new), initial=0)
        asked[[first + row for own, first in zip(rows, firsts, strict=False) for row in own]] = True

        def taken(q_lens: Any, kv_lens: Any) -> np.ndarray:
            return np.logical_or(*route(q_lens, kv_lens, routing.limits))

        chunk = q_lens > routing.max_decode_rows
        cases = {
            ASKED: asked,
            TAKEN: taken(q_lens, kv_lens),
            SHORT_CONTEXT: taken(q_lens, LONGEST),
            SHORT_CHUNK: chunk & taken(LONGEST, LONGEST),
            NO_GAIN: True,
        }
        for name, holds in cases.items():  # the first that holds
            self._counts[name] += int((q_lens * holds).sum())
            q_lens = np.where(holds, 0, q_lens)

    def counts(self) -> dict[str, int]:
        """Tokens that we took, and those that passed through by reason."""
        self._fold()
        return self._counts | {UNSUPPORTED: self._counts[UNSUPPORTED] + self._unseen}

    def reset(self) -> None:
        self._steps.clear()
        self._unseen, self._counts = 0, dict.fromkeys(self._counts, 0)
