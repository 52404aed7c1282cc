"""What a calibration was verified on, and how a model that is served may differ from that."""

import base64
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from thresher.errors import ThresherError
from thresher.validation import Count, convert

LABELS = {
    "weights": "weights with the fingerprint",
    "rope_scaling": "the RoPE scaling",
    "rope_theta": "the RoPE base",
    "kv_cache_dtype": "the KV cache type",
    "quantization": "the quantization",
}
"""The fields of `Setup` that are compared. Equal weights make the revision unimportant."""


@dataclass(frozen=True)
class Setup:
    """A model as it is run. None stands for what is not known."""

    weights: str | None = None  # a hash of samples of them
    revision: str | None = None  # the commit on the Hub
    rope_scaling: str | None = None
    rope_theta: float | None = None
    kv_cache_dtype: str | None = None
    quantization: str | None = None

    def differences(self, other: Self) -> list[str]:
        """How `other` differs from this, which was verified."""
        pairs = ((label, getattr(self, n), getattr(other, n)) for n, label in LABELS.items())
        return [
            f"it was verified with {label} {own}, not {theirs}"
            for label, own, theirs in pairs
            if own is not None and theirs is not None and own != theirs
        ]


@dataclass(frozen=True)
class TextHashes:
    """Of every `stride`th run of tokens in some texts; see `calibration.repeats`."""

    stride: int
    hashes: tuple[int, ...]  # of 32 bits


class _StoredHashes(msgspec.Struct):
    stride: Count
    hashes: Annotated[bytes, msgspec.Meta(min_length=4)]


class _Stored(msgspec.Struct):
    texts: str
    text_hashes: _StoredHashes | None = None


@dataclass(frozen=True)
class Provenance:
    setup: Setup
    texts: str  # where they came from
    text_hashes: TextHashes | None = None  # of a user's own

    def to_json(self) -> dict[str, Any]:
        document = {k: v for k, v in asdict(self.setup).items() if v is not None}
        document["texts"] = self.texts
        if own := self.text_hashes:
            packed = base64.b64encode(np.array(own.hashes, "<u4").tobytes()).decode()
            document["text_hashes"] = {"stride": own.stride, "hashes": packed}
        return document

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        stored, hashes = convert(document, _Stored), None
        if own := stored.text_hashes:
            if len(own.hashes) % 4:
                raise ThresherError("its text_hashes are cut short")
            hashes = TextHashes(own.stride, tuple(np.frombuffer(own.hashes, "<u4").tolist()))
        return cls(convert(document, Setup), stored.texts, hashes)
