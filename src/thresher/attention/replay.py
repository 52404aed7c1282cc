"""Remembers each layer's launches, so that a call with its tensors in the same places repeats them.

Preparing a layer's launches takes the host longer than a small model's attention takes the GPU.
An engine's full chunks mostly find their tensors where an earlier chunk had them.
"""

from collections import defaultdict
from collections.abc import Hashable

from thresher.gpu.launches import Launch, Run

MAX_PER_LAYER = 32


class Replays:
    def __init__(self) -> None:
        self._layers: dict[int, dict[Hashable, list[Run]]] = defaultdict(dict)
        self.repeated = 0  # calls

    def repeat(self, layer: int, key: Hashable) -> bool:
        runs = self._layers[layer].get(key)
        if runs is None:
            return False
        for run in runs:
            run()
        self.repeated += 1
        return True

    def remember(self, layer: int, key: Hashable, launches: list[Launch]) -> None:
        known = self._layers[layer]
        if len(known) == MAX_PER_LAYER:
            del known[next(iter(known))]
        known[key] = [launch.run for launch in launches]

    def clear(self) -> None:
        self._layers.clear()
