"""Whether a step without a graph would wait for the host, so that faster attention gains nothing.

The host then launches all of a layer. On a slow one, that and our launches can take longer than
the GPU needs for the layer with dense attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

MARGIN = 1.05
"""Our time counts so many times, since real lists are less even than a race's."""

COLD_HOST = 2
"""A server's host takes up to so many times as long to launch as a race's, whose code is cached."""

LAYER_WEIGHTS = 12
"""A layer has about so many weights for the square of its width."""


@dataclass(frozen=True)
class Costs:
    """Milliseconds in one layer, from a race."""

    score: float = 0  # of the dense kernel, for a query and a key in prefill
    key: float = 0  # of the dense kernel, to read a key in decode
    host: float = 0  # to launch our kernels for a chunk
    again: float = 0  # to repeat those launches


@dataclass(frozen=True)
class Pace:
    costs: Costs
    between_ms: float  # what the host takes from one of our layers' attention to the next one's
    layers: int  # of the model in that time
    hidden_size: int
    graphed: int  # the most tokens of a step that has graphs
    full: int  # the tokens of a full step, which repeats its launches

    @cached_property
    def _token_ms(self) -> float:
        """The GPU's time for the rest of those layers, at the dense kernel's rate. A score takes
        two products for each of a rank's query numbers, and a weight takes one."""
        return self.costs.score * self.layers * LAYER_WEIGHTS * self.hidden_size / 2

    def waits(self, q_lens: Sequence[int], kv_lens: Sequence[int]) -> bool:
        """Whether a step with a chunk would be no faster for our taking its requests."""
        if (tokens := sum(q_lens)) <= self.graphed:
            return False
        costs = self.costs
        dense_ms = sum(
            max(costs.score * rows * (length - rows / 2), costs.key * length)
            for rows, length in zip(q_lens, kv_lens, strict=True)
        )
        launch_ms = COLD_HOST * (costs.host if tokens < self.full else costs.again)
        return dense_ms + tokens * self._token_ms < MARGIN * (self.between_ms + launch_ms)
