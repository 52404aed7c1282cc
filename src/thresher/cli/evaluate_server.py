"""`thresher eval --url`"""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from thresher.calibration import live
from thresher.calibration.corpus import lengths_up_to
from thresher.calibration.selection import MIN_LENGTH, shortened, whole_prompts
from thresher.calibration.texts import KINDS, Split, builtin_texts
from thresher.cli import output, prompts
from thresher.errors import ThresherError
from thresher.integrations.vllm.client import LISTED_TOKENS, Client
from thresher.policy import checkpoint
from thresher.policy.record import DEFAULT_MAX_KL, Goal, Record
from thresher.report import table

OWN_PROMPTS = 16
BUILTIN_LENGTH = 32768
"""The longest built-in text, unless a flag or a calibration names another length."""

Rows = list[list[list[int]]]
"""The prompts of each row of the result."""


@dataclass(frozen=True)
class Wanted:
    """The flags that choose the prompts. Lengths include the answer, as a server's limit does."""

    path: Path | None
    field: str | None
    lengths: list[int]
    max_len: int | None
    count: int | None
    answer_tokens: int


def _builtin(client: Client, wanted: Wanted, longest: int) -> Rows:
    texts = builtin_texts(client, Split.EVALUATION, longest, wanted.count or len(KINDS))
    lengths = wanted.lengths or lengths_up_to(longest)
    return [[text[: length - wanted.answer_tokens] for text in texts] for length in lengths]


def _own(client: Client, wanted: Wanted, longest: int, record: Record | None) -> Rows:
    """Without `wanted.lengths`, prompts keep their length, and share a row up to a power of 2."""
    read = prompts.read(wanted.path, wanted.field, longest)
    assert read is not None
    seen = record.provenance.text_hashes if record and record.provenance else None
    room, count = longest - wanted.answer_tokens, wanted.count or OWN_PROMPTS
    if not (chosen := whole_prompts(read, client, room, count, seen)):
        raise ThresherError(
            f"{wanted.path} has no prompt of {MIN_LENGTH} tokens or more"
            + " that was not calibrated on" * bool(seen)
        )
    rows = defaultdict[int, list[list[int]]](list)
    for tokens in () if wanted.lengths else chosen:
        rows[(len(tokens) - 1).bit_length()].append(tokens)
    for length in wanted.lengths:
        room = length - wanted.answer_tokens
        rows[length] = [shortened(tokens, room) for tokens in chosen if len(tokens) >= room]
        if not rows[length]:
            raise ThresherError(
                f"the longest prompt has {max(map(len, chosen))} tokens, not {room}"
            )
    return [rows[key] for key in sorted(rows)]


def _prompts(client: Client, wanted: Wanted, record: Record | None) -> Rows:
    if wanted.answer_tokens < 1:
        raise ThresherError("--url compares answers, so --decode-tokens must be 1 or more")
    is_own = bool(wanted.path or wanted.field)
    usual = client.max_len if is_own else BUILTIN_LENGTH
    usual = record.quality[-1].length if record and record.quality else usual
    lengths = wanted.lengths or [wanted.max_len or min(usual, client.max_len)]
    if lengths[-1] > client.max_len:
        raise ThresherError(f"{client.url} takes {client.max_len} tokens, not {lengths[-1]}")
    shortest = lengths[0] if is_own or wanted.lengths else lengths_up_to(lengths[0])[0]
    if shortest - wanted.answer_tokens < MIN_LENGTH:
        raise ThresherError(
            f"a length of {shortest} with {wanted.answer_tokens} tokens of answer is too short to "
            f"skip anything; a prompt needs {MIN_LENGTH}"
        )
    if is_own:
        return _own(client, wanted, lengths[-1], record)
    return _builtin(client, wanted, lengths[-1])


def run(
    client: Client,
    wanted: Wanted,
    calibration: Path | None,
    max_kl: float | None,
    *,
    check: bool,
    as_json: bool,
) -> None:
    record = checkpoint.load(calibration).record if calibration else None
    goal = Goal.if_any(max_kl, None) or (record and record.goal)
    budget = (goal and goal.max_kl) or DEFAULT_MAX_KL
    client.tiles()  # a server without Thresher is refused before any work
    results = [
        live.compare(
            client, output.track(row, f"Both ways at {max(map(len, row))}"), wanted.answer_tokens
        )
        for row in _prompts(client, wanted, record)
    ]
    skipped = any(row.prefill_sparsity or row.decode_sparsity for row in results)
    if as_json:
        rows = [asdict(row) | {"over_budget": ["kl"] * (row.kl > budget)} for row in results]
        output.print_json(
            {"model": client.model, "url": client.url, "max_kl": budget, "quality": rows}
        )
    else:
        print(f"{client.model} at {client.url}, sparse against dense, with a budget of {budget:g}:")
        output.print_table(table.LIVE_HEADERS, (table.live_cells(row, budget) for row in results))
        print(
            f"KL is taken over the {LISTED_TOKENS} likeliest tokens, and ± is one standard error. "
            "Times are medians, of one request at a time."
        )
    idle = "nothing was skipped: the prompts are too short, or the server is switched to dense"
    if not skipped:
        if check:
            raise ThresherError(idle)
        output.note(f"{idle.capitalize()}.")
    if check and (over := [str(row.length) for row in results if row.kl > budget]):
        raise ThresherError(f"KL is over the budget of {budget:g} at {', '.join(over)} tokens")
