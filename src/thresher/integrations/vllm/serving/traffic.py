"""What a step's requests are to our plan, and counts of where all tokens went."""

from collections.abc import Container
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thresher.integrations.vllm import canary
from thresher.policy.lead import Lead
from thresher.policy.pace import Pace
from thresher.policy.routing import LONGEST, NEVER, Routing, route
from thresher.policy.rule import BLOCK_ROWS, Phase

TAKEN = "taken"
REASONS = ASKED, SHORT_CONTEXT, SHORT_CHUNK, SMALL_BATCH, NO_GAIN, UNSUPPORTED = (
    "asked",
    "short_context",
    "short_chunk",
    "small_batch",
    "no_gain",
    "unsupported",
)
FOLDED_STEPS = 128
"""Steps are counted many at a time, which costs the host least."""

DRAFT_SLACK = 256
"""With drafts, the host's lengths can be too high by fewer tokens than this."""


class Share(NamedTuple):
    """What of a step is ours."""

    any_ours: bool
    all_ours: bool  # surely
    left: np.ndarray | None = None  # bool `[requests]`, those to keep from a plan of the others
    idle: tuple[Phase, ...] = ()  # in which surely no request is ours
    pattern: object = None  # of a decode step; another's is equal if it is shared out alike


NONE_OURS, ONE_CHUNK = Share(False, False), Share(True, True, idle=(Phase.DECODE,))


def _on(device: torch.device, host: np.ndarray) -> Tensor:
    """Without waiting for the device."""
    staged = torch.from_numpy(host)
    staged = staged.pin_memory() if device.type == "cuda" else staged
    return staged.to(device, non_blocking=True)


def _is_sure(lengths: Any, routing: Routing, drafts: int) -> bool:
    """That decoding requests of these lengths are ours. With drafts, the device may find one
    shorter, or give it more of them."""
    if not (drafts and len(lengths)):
        return True
    return drafts < routing.max_decode_rows and min(lengths) >= routing.min_decode_len + DRAFT_SLACK


class Traffic:
    """The host counts, from its own lengths. Speculation can leave those a few tokens too high."""

    def __init__(self) -> None:
        self.begun = 0  # steps, of which dummy runs are none
        self.arrivals = 0  # steps that brought new requests
        self._modes: dict[str, str] = {}  # of the requests that name one
        self._rows: dict[str, list[int]] = {mode: [] for mode in canary.MODES}  # of the batch
        self._all_sparse = False  # whether all its rows name that mode
        self._mask: tuple[bytes, Tensor] | None = None
        self._prompt_lens: dict[str, int] = {}  # of the prompts that are cut into chunks
        self._batch: list[str] = []  # this step's requests, by row
        self._unseen = 0  # this step's tokens, until a builder has seen them
        self._counts = dict.fromkeys((TAKEN, *REASONS), 0)
        self._steps: list[tuple[np.ndarray, ...]] = []
        self._routing = Routing()

    def begin(self, scheduled: Any, batch: list[str], known: Container[str]) -> None:
        """See `compat.after_inputs`."""
        self.begun += 1
        self._counts[UNSUPPORTED] += self._unseen
        self._unseen = scheduled.total_num_scheduled_tokens
        self._batch = batch
        if scheduled.scheduled_new_reqs:
            self.arrivals += 1
            self._prompt_lens = {k: n for k, n in self._prompt_lens.items() if k in known}
        for request in scheduled.scheduled_new_reqs:
            length, name = len(request.prompt_token_ids or ()), request.req_id
            self._prompt_lens.pop(name, None)
            if request.num_computed_tokens + scheduled.num_scheduled_tokens[name] < length:
                self._prompt_lens[name] = length
            self._modes.pop(name, None)
            if mode := canary.mode_of(request):
                self._modes[name] = mode
        if self._modes or any(self._rows.values()):
            modes = self._modes = {k: mode for k, mode in self._modes.items() if k in known}
            for mode in canary.MODES:
                self._rows[mode] = [row for row, k in enumerate(batch) if modes.get(k) == mode]
            self._all_sparse = len(self._rows[canary.SPARSE]) == len(batch)

    def continues(self, common: Any, device: torch.device) -> Tensor | None:
        """As `SparseAttention.plan` takes it, or None if it holds for no request."""
        lengths = self._prompt_lens
        chunked = lengths and [(k, row) for row, k in enumerate(self._batch) if k in lengths]
        if not chunked or common.seq_lens_cpu_upper_bound is None:
            return None
        host, kv_lens = np.zeros(common.num_reqs, bool), common.seq_lens_cpu_upper_bound.numpy()
        for name, row in chunked:
            if row < len(host) and kv_lens[row] + BLOCK_ROWS <= lengths[name]:
                host[row] = True
            else:
                del lengths[name]
        return _on(device, host) if host.any() else None

    def mask(self, host: np.ndarray, device: torch.device) -> Tensor:
        if self._mask is None or self._mask[0] != host.tobytes():
            self._mask = host.tobytes(), _on(device, host)
        return self._mask[1]

    def _naming(self, mode: str, count: int) -> np.ndarray:
        named = np.zeros(count, bool)
        if rows := self._rows[mode]:
            named[[row for row in rows if row < count]] = True
        return named

    def share(
        self,
        common: Any,
        routing: Routing,
        lead: Lead | None,
        drafts: int,
        pace: Pace | None = None,
    ) -> Share:
        """Also counts the step, once however many builders ask. Dummy runs are no steps."""
        count, bounds = common.num_reqs, common.seq_lens_cpu_upper_bound
        if common.max_query_len <= routing.max_decode_rows and bounds is not None:
            if not any(self._rows.values()):
                return self._share_decode(common, routing, lead, drafts)
            if self._all_sparse:
                return self._share_decode(common, routing, None, drafts)
        if count == 1 and lead and bounds is not None and not any(self._rows.values()):
            rows, length = common.query_start_loc_cpu.tolist()[1], bounds.tolist()[0]
            if routing.phase(rows, length) is Phase.PREFILL:
                waits = pace and pace.waits([rows], [length])
                return self._share_chunk(not waits and lead.wins_alone(rows, length))
        asked = self._naming(canary.DENSE, count)
        if bounds is None:
            return Share(True, False, asked if asked.any() else None)
        starts = common.query_start_loc_cpu.numpy()[: count + 1]
        q_lens, kv_lens = starts[1:] - starts[:-1], bounds.numpy()[:count]
        if not routing.phases(common.max_query_len, common.max_seq_len):
            self._count(routing, q_lens, kv_lens, asked, ~asked)
            return NONE_OURS
        prefill, decode = route(q_lens, kv_lens, routing.limits)
        ours, lost = prefill | decode, np.zeros(count, bool)
        real = np.count_nonzero(q_lens | kv_lens)
        if self._rows[canary.DENSE]:
            prefill, decode, ours = prefill & ~asked, decode & ~asked, ours & ~asked
        if lead and (wanted := np.count_nonzero(ours)):
            has_chunk = q_lens.max() > routing.max_decode_rows
            if pace and has_chunk and pace.waits(q_lens.tolist(), kv_lens.tolist()):
                lost = ours.copy()
            else:
                lost = lead.loses(q_lens, kv_lens, prefill, decode, bool(wanted < real))
            if self._rows[canary.SPARSE]:
                lost &= ~self._naming(canary.SPARSE, count)
        self._count(routing, q_lens, kv_lens, asked, lost)
        if not (taken := np.count_nonzero(ours ^ lost)):
            return NONE_OURS
        is_sure = _is_sure(kv_lens[decode], routing, drafts)
        left = asked | lost
        has_work = np.count_nonzero(prefill & ~lost), drafts or np.count_nonzero(decode & ~lost)
        idle = tuple(phase for phase, has in zip(Phase, has_work, strict=True) if not has)
        all_ours = bool(taken == real and is_sure)
        return Share(True, all_ours, left if np.count_nonzero(left) else None, idle)

    def _share_chunk(self, wins: bool) -> Share:
        """Of a step's only request, as in a conversation's next turn. The GPU idles meanwhile."""
        self._counts[TAKEN if wins else SHORT_CHUNK] += self._unseen
        self._unseen = 0
        return ONE_CHUNK if wins else NONE_OURS

    def _share_decode(self, common: Any, routing: Routing, lead: Lead | None, drafts: int) -> Share:
        """As the rest of `share` would, but without NumPy, whose code has left the CPU's caches by
        now. A small model's steps wait for the host."""
        share, shortest, long_tokens = NONE_OURS, routing.min_decode_len, 0
        if common.max_seq_len >= shortest:
            starts = common.query_start_loc_cpu.tolist()[: common.num_reqs + 1]
            requests = zip(pairwise(starts), common.seq_lens_cpu_upper_bound.tolist(), strict=False)
            ours, lengths, others = [], [], False
            for (start, end), length in requests:
                ours.append(is_long := 0 < end - start <= length >= shortest)
                if is_long:
                    lengths.append(length)
                    long_tokens += end - start
                elif length or end > start:
                    others = True
            if lengths and (lead is None or lead.wins_decode(lengths, others)):
                all_ours = not others and _is_sure(lengths, routing, drafts)
                share = Share(True, all_ours, pattern=(self.arrivals, starts, ours))
        if self._unseen:
            self._counts[TAKEN if share.any_ours else SMALL_BATCH] += long_tokens
            reason = NO_GAIN if shortest == NEVER else SHORT_CONTEXT
            self._counts[reason] += self._unseen - long_tokens
            self._unseen = 0
        return share

    def _count(self, routing: Routing, q_lens: Any, kv_lens: Any, asked: Any, lost: Any) -> None:
        """`lost` marks the requests that the race declined, and may mark any that are not ours."""
        if self._unseen:
            if len(self._steps) == FOLDED_STEPS or routing is not self._routing:
                self._fold()
            self._unseen, self._routing = 0, routing
            self._steps.append((q_lens, kv_lens.copy(), asked, lost))

    def _fold(self) -> None:
        if not self._steps:
            return
        q_lens, kv_lens, asked, lost = map(np.concatenate, zip(*self._steps, strict=True))
        self._steps.clear()
        routing = self._routing

        def taken(q_lens: Any, kv_lens: Any) -> np.ndarray:
            return np.logical_or(*route(q_lens, kv_lens, routing.limits))

        chunk, ours = q_lens > routing.max_decode_rows, taken(q_lens, kv_lens)
        lost &= ours
        cases = {
            ASKED: asked,
            SMALL_BATCH: lost & ~chunk,
            TAKEN: ~lost & ours,
            SHORT_CONTEXT: ~lost & taken(q_lens, LONGEST),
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
