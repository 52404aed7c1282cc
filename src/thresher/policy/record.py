"""What a calibration says about its making: the model, the goal and what was measured."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec

from thresher import __version__
from thresher.errors import ThresherError
from thresher.policy.provenance import Provenance
from thresher.policy.speed import Speed
from thresher.validation import Amount, Count, Tally, convert

FORMAT, VERSION = "thresher-calibration", 2
DEFAULT_MAX_KL = 0.01


@dataclass(frozen=True)
class AttentionShape:
    num_layers: Count
    num_q_heads: Count
    num_kv_heads: Count
    head_dim: Count

    def __str__(self) -> str:
        return (
            f"{self.num_layers} layers with {self.num_q_heads} query and {self.num_kv_heads} KV "
            f"heads of {self.head_dim}"
        )


@dataclass(frozen=True)
class Goal:
    """A budget of KL(dense || sparse) in nats per token, or a share of tiles to skip."""

    max_kl: float | None = None
    target_sparse_ratio: float | None = None

    def __post_init__(self) -> None:
        kl, ratio = self.max_kl, self.target_sparse_ratio
        if (kl is None) == (ratio is None):
            raise ThresherError("give either --max-kl or --target-sparse-ratio, not both")
        if kl is not None and not 0 < kl < math.inf:
            raise ThresherError(f"--max-kl must be a positive number, such as 0.01; got {kl}")
        if ratio is not None and not 0 <= ratio < 1:
            raise ThresherError(
                f"--target-sparse-ratio must lie in [0, 1), such as 0.5; got {ratio}"
            )

    @classmethod
    def if_any(cls, max_kl: float | None, target_sparse_ratio: float | None) -> Self | None:
        if max_kl is None and target_sparse_ratio is None:
            return None
        return cls(max_kl, target_sparse_ratio)

    def __str__(self) -> str:
        if self.max_kl is not None:
            return f"KL at most {self.max_kl:g}"
        return f"{self.target_sparse_ratio:.0%} of tiles skipped"


@dataclass(frozen=True)
class Quality:
    """Sparse against dense on prompts of one length. Decode follows a sparse prefill.

    `kl` is the largest of the means of the two phases and of the model's own answers, and
    `kl_bound` that of mean plus standard error over texts. `recall_lost` and `recall_gained` count
    the questions that only one side answered. `kinds` has the KL of each kind of running text.
    """

    length: Tally
    texts: Tally
    prefill_sparsity: Amount
    decode_sparsity: Amount
    kl: Amount
    kl_bound: Amount
    prefill_kl: Amount
    decode_kl: Amount
    top1_agreement: Amount
    perplexity: Amount
    dense_perplexity: Amount
    questions: Tally
    recall: Amount
    dense_recall: Amount
    recall_lost: Tally
    recall_gained: Tally
    answer_kl: Amount | None = None
    answer_tokens: Tally | None = None
    kinds: dict[str, Amount] | None = None
    errors: dict[str, Amount] | None = None  # standard errors, by the name of the figure

    def error(self, name: str) -> float:
        """0 if it is not known."""
        return (self.errors or {}).get(name, 0.0)

    @property
    def worst_kind_kl(self) -> float:
        return max((self.kinds or {}).values(), default=0.0)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class _Version(msgspec.Struct):
    version: Count


class _Name(msgspec.Struct):
    name: str


class _Stored(msgspec.Struct):
    model: AttentionShape
    goal: Goal
    quality: tuple[Quality, ...]
    trials: tuple[Quality, ...]
    notes: tuple[str, ...]
    verified_on: dict[str, Any] | None = None
    expected_speed: Speed | None = None


@dataclass(frozen=True)
class Record:
    """`quality` is from held-out text. `trials` are settings measured on the tuning text."""

    model: str
    shape: AttentionShape
    goal: Goal
    quality: tuple[Quality, ...] = ()
    trials: tuple[Quality, ...] = ()
    notes: tuple[str, ...] = ()
    provenance: Provenance | None = None
    speed: Speed | None = None

    def check(self, shape: AttentionShape) -> None:
        if shape != self.shape:
            raise ThresherError(
                f"the calibration was made for {self.model!r} ({self.shape}), but this model has "
                f"{shape}; calibrate this model"
            )

    def to_json(self) -> dict[str, Any]:
        optional = {"verified_on": self.provenance, "expected_speed": self.speed}
        return {
            "format": FORMAT,
            "version": 1,  # a rule that needs a later one says so
            "producer": f"thresher-attn {__version__}",
            "model": {"name": self.model, **asdict(self.shape)},
            "goal": {name: value for name, value in asdict(self.goal).items() if value is not None},
            "quality": [row.to_json() for row in self.quality],
            "notes": list(self.notes),
            "trials": [row.to_json() for row in self.trials],
        } | {name: part.to_json() for name, part in optional.items() if part}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        if (version := convert(document, _Version).version) > VERSION:
            raise ThresherError(
                f"it has format version {version} and this Thresher reads version {VERSION}; "
                "upgrade thresher-attn"
            )
        stored = convert(document, _Stored)
        name = convert(document["model"], _Name).name
        provenance = Provenance.from_json(stored.verified_on) if stored.verified_on else None
        rows = stored.quality, stored.trials, stored.notes
        return cls(name, stored.model, stored.goal, *rows, provenance, stored.expected_speed)
