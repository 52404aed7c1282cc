"""Dense against sparse on a running server, which answers each prompt both ways.

A server cannot be made to decode given tokens. So both sides answer greedily, and where the sparse
answer leaves the dense one, it is asked to go on from the dense one's next token.
"""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from thresher.calibration.measure import mean, standard_error
from thresher.policy.rule import Phase

MAX_RESTARTS = 8
"""Each may cost a prefill, where the server caches no prefixes."""

MIN_TIMED_TOKENS = 4
"""A shorter answer does not tell the time of an output token."""

LEAST_SHARE = 1e-7
"""Rounding leaves about so much doubt about the probability of the tokens that are not listed."""


class Token(NamedTuple):
    id: int
    log_probs: Mapping[int, float]  # of the likeliest tokens in its place
    ms: float  # from the request's start to its arrival


class Server(Protocol):
    def answer(self, prompt: list[int], max_tokens: int, salt: str, *, dense: bool) -> list[Token]:
        """Greedy, and never empty. Only requests with one `salt` share a cached prefix."""

    def tiles(self) -> dict[Phase, tuple[int, int]]:
        """(seen, skipped) so far, for all its requests."""


def listed_kl(dense: Mapping[int, float], sparse: Mapping[int, float]) -> float:
    """Over the tokens that both list, and all others as one outcome. The whole KL is no less."""
    both = dense.keys() & sparse.keys()
    p, q = (max(1 - sum(math.exp(own[t]) for t in both), LEAST_SHARE) for own in (dense, sparse))
    terms = sum(math.exp(dense[token]) * (dense[token] - sparse[token]) for token in both)
    return max(terms + p * math.log(p / q), 0.0)


def _along(
    server: Server, prompt: list[int], dense: list[Token], sparse: list[Token], salt: str
) -> list[Token]:
    """The sparse side's token at each place of the dense answer, as far as the restarts reach."""
    ids, followed = [token.id for token in dense], list[Token]()
    for restart in range(MAX_RESTARTS + 1):
        left = ids[len(followed) :]
        if restart and left:
            sparse = server.answer(prompt + ids[: len(followed)], len(left), salt, dense=False)
        for token, wanted in zip(sparse, left, strict=False):
            followed.append(token)
            if token.id != wanted:
                break
    return followed


def _output_ms(answer: Sequence[Token]) -> float | None:
    later = [token for token in answer if token.ms > answer[0].ms]  # several may arrive as one
    return (later[-1].ms - answer[0].ms) / len(later) if len(later) >= MIN_TIMED_TOKENS else None


def _timing(pairs: Sequence[tuple[float | None, float | None]]) -> dict[str, float] | None:
    """Medians, which a request that waited behind others hardly moves."""
    if not (known := [(ms, dense_ms) for ms, dense_ms in pairs if ms and dense_ms]):
        return None
    columns = np.median([(ms, dense_ms, dense_ms / ms) for ms, dense_ms in known], 0).tolist()
    return dict(zip(("ms", "dense_ms", "speedup"), columns, strict=True))


@dataclass(frozen=True)
class Comparison:
    """Of prompts of up to `length` tokens. The fields are the keys of `eval --url --json`."""

    length: int
    texts: int
    prefill_sparsity: float
    decode_sparsity: float
    kl: float
    errors: dict[str, float]
    answer_tokens: int
    top1_agreement: float
    same_answers: int
    first_token: dict[str, float] | None
    output_token: dict[str, float] | None


def compare(server: Server, prompts: Iterable[list[int]], max_tokens: int) -> Comparison:
    """The sides take turns to go first, and neither finds its prompt cached."""
    before, lengths, kls, agreed = server.tiles(), [], [], []
    times: dict[str, list[Any]] = {"first": [], "output": []}
    for number, prompt in enumerate(prompts):
        salt, order = uuid.uuid4().hex, (False, True) if number % 2 else (True, False)
        answers = {side: server.answer(prompt, max_tokens, salt, dense=side) for side in order}
        dense, sparse = answers[True], answers[False]
        pairs = list(zip(dense, _along(server, prompt, dense, sparse, salt), strict=False))
        lengths.append(len(prompt))
        kls.append([listed_kl(theirs.log_probs, ours.log_probs) for theirs, ours in pairs])
        agreed.append([theirs.id == ours.id for theirs, ours in pairs])
        times["first"].append((sparse[0].ms, dense[0].ms))
        times["output"].append((_output_ms(sparse), _output_ms(dense)))
    after = server.tiles()
    counts = (np.subtract(after[phase], before[phase]).tolist() for phase in Phase)
    prefill, decode = (skipped / seen if 0 <= skipped < seen else 0.0 for seen, skipped in counts)
    return Comparison(
        length=max(lengths),
        texts=len(lengths),
        prefill_sparsity=prefill,
        decode_sparsity=decode,
        kl=mean([kl for answer in kls for kl in answer]),
        errors={"kl": standard_error(kls)},
        answer_tokens=sum(map(len, kls)),
        top1_agreement=mean([same for answer in agreed for same in answer]),
        same_answers=sum(map(all, agreed)),
        first_token=_timing(times["first"]),
        output_token=_timing(times["output"]),
    )
