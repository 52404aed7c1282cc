"""Which experts the tokens of a MoE case choose. The rank that is measured is the busiest."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from thresher.collect.tables import Row
from thresher.integers import round_up

DRAWS = 8


def _balanced(tokens: int, topk: int, experts: int, ranks: int) -> Iterator[NDArray[np.int64]]:
    """If few experts are chosen, each draw has others, or their weights would stay in L2."""
    for first in range(0, experts, round_up(tokens * topk, ranks))[:DRAWS]:
        turns = (first + np.arange(tokens * topk).reshape(tokens, topk)) % experts
        yield turns % ranks * (experts // ranks) + turns // ranks


def _power_law(
    tokens: int, topk: int, experts: int, ranks: int, alpha: float, seed: int
) -> NDArray[np.int64]:
    """Popularity has the density x^-alpha, between the bounds that aiconfigurator's rows mean."""
    bounds = np.array((1, max(0.8 * tokens, 1)) if tokens * topk > experts else (0.01, 2))
    high, low = bounds ** (1 - alpha)
    popularity = np.random.default_rng(seed).uniform(low, high, experts) ** (1 / (1 - alpha))
    # Loads are proportional to it, rounded by highest averages, and at most `tokens`.
    bids = np.outer(popularity, 1 / (np.arange(tokens) + 0.5))
    chosen = np.sort(np.argpartition(-bids.ravel(), tokens * topk - 1)[: tokens * topk] // tokens)
    # An expert's run is no longer than a column, so no token meets it twice.
    chosen = chosen.reshape(topk, tokens).T
    local = experts // ranks
    return (chosen - np.bincount(chosen.ravel() // local).argmax() * local) % experts


def choices(key: Row) -> list[NDArray[np.int64]]:
    """Draws of `[num_tokens, topk]` expert numbers. A row's latency is their mean."""
    sizes = key["num_tokens"], key["topk"], key["num_experts"], key["moe_ep_size"]
    if key["distribution"] == "balanced":
        return list(_balanced(*sizes))
    alpha = float(key["distribution"].removeprefix("power_law_"))
    return [_power_law(*sizes, alpha, seed) for seed in range(DRAWS)]
