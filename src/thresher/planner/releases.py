"""What differs between vLLM's releases."""

from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version

from thresher.errors import ThresherError

CHECKED = ((0, 26), (0, 35))
"""The releases whose source these rules follow. Those of others rest on their logs."""


@dataclass(frozen=True)
class Release:
    number: tuple[int, int]

    def __str__(self) -> str:
        return "{}.{}".format(*self.number)

    @property
    def first_engine(self) -> bool:
        """Swaps to the CPU, and runs a prompt of up to 32K tokens in one batch."""
        return self.number < (0, 8)

    @property
    def sorts_logits(self) -> bool:
        """Finds the top k and top p by sorting every row."""
        return self.number < (0, 17)

    @property
    def profiles_graphs(self) -> bool:
        """Takes an estimate of its CUDA graphs out of the budget, unless the runner has none."""
        return self.number >= (0, 21)

    @property
    def counts_request_tokens(self) -> bool:
        """Logs as the cache's size what whole requests hold, not what one group's pages do."""
        return self.number >= (0, 21)

    @property
    def has_second_runner(self) -> bool:
        """Runs dense models by the V2 runner, and keeps two batches in flight."""
        return self.number >= (0, 26)

    @property
    def measures(self) -> bool:
        """Gives the cache what is left after warm-up, and has the V2 runner only."""
        return self.number >= (0, 35)

    @property
    def utilization(self) -> float:
        return 1.0 if self.measures else 0.92 if self.number >= (0, 20) else 0.9

    @property
    def page_size(self) -> int:
        return 64 if self.measures else 16


def find_release(version: str | None) -> Release:
    """By default the installed one, or else the one that real starts confirmed."""
    try:
        parsed = Version(version or metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return Release(CHECKED[0])
    except InvalidVersion:
        raise ThresherError(f"{version!r} is not a version of vLLM, such as 0.26") from None
    return Release((parsed.major, parsed.minor))
