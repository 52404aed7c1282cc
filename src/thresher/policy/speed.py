"""The speed-ups that a calibration expects of a server, from times taken on one device."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec

from thresher.validation import Amount, Count

Milliseconds = Annotated[float, msgspec.Meta(gt=0, le=1e12)]


@dataclass(frozen=True)
class Gain:
    """A token's time with skipping and without, for so many `requests` of `length` at once."""

    length: Count
    requests: Count
    ms: Milliseconds
    dense_ms: Milliseconds
    error: Amount  # the speed-up's standard error over texts, or 0 for a single text

    @property
    def speedup(self) -> float:
        return self.dense_ms / self.ms

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x" + (f" ± {self.error:.2f}" if self.error else "")


@dataclass(frozen=True)
class Speed:
    device: str
    texts: Count
    first_token: Annotated[tuple[Gain, ...], msgspec.Meta(min_length=1)]
    output_token: tuple[Gain, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            name: [asdict(gain) | {"speedup": gain.speedup} for gain in getattr(self, name)]
            for name in ("first_token", "output_token")
        }
