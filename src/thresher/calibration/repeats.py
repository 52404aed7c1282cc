"""Finds the stretches of a text that other texts have too, by hashes of runs of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thresher.policy.provenance import TextHashes

RUN = 64
"""A position is a repeat if the run of this many tokens that ends there was seen before."""

MAX_STORED = 16384
"""Hashes in a calibration's file."""

Mask = NDArray[np.bool_]


def _hashes(tokens: Sequence[int]) -> NDArray[np.uint64]:
    """Of the run that ends at each position. They are stored, so this must never change."""
    hashes, span = np.concatenate([np.zeros(RUN - 1), np.add(tokens, 1)]).astype(np.uint64), 1
    while span < RUN:
        hashes = (hashes[:-span] * np.uint64(0x9E3779B97F4A7C15) + hashes[span:]) * np.uint64(
            0xBF58476D1CE4E5B9
        )
        hashes, span = hashes ^ (hashes >> np.uint64(31)), 2 * span
    return hashes


def _short(hashes: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (hashes >> np.uint64(32)).astype(np.uint32)


def sample_hashes(texts: Sequence[list[int]]) -> TextHashes:
    """Enough to know a long stretch of `texts` again, and too little to rebuild them."""
    stride = max(RUN, sum(map(len, texts)) // MAX_STORED + 1)
    picked = [_short(_hashes(text)[RUN - 1 :: stride]) for text in texts]
    return TextHashes(stride, tuple(np.unique(np.concatenate(picked)).tolist()))


class Seen:
    """The texts added so far, and those of an `earlier` run."""

    def __init__(self, earlier: TextHashes | None = None) -> None:
        self._earlier, self._hashes = earlier, np.zeros(1, np.uint64)

    def add(self, tokens: Sequence[int]) -> None:
        own = np.sort(_hashes(tokens))
        self._hashes = np.sort(np.concatenate([self._hashes, own]), kind="stable")

    def fresh(self, tokens: Sequence[int]) -> Mask:
        """Which positions of `tokens` are no repeats."""
        hashes = _hashes(tokens)
        fresh = self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") != hashes
        if self._earlier:
            stride = self._earlier.stride
            for end in np.flatnonzero(np.isin(_short(hashes), self._earlier.hashes)).tolist():
                fresh[max(end - RUN - stride, 0) : end + stride] = False
        return fresh
