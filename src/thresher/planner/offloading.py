"""Pages in host memory."""

import mmap

from thresher.integers import round_up
from thresher.models.sublayers import Latent
from thresher.planner.budget import Outcome
from thresher.planner.estimate import GIB

_SWAP_BYTES = 4 * GIB
"""The first engine's default for each GPU."""


def cpu_pages(outcome: Outcome) -> int:
    """An engine's ranks share `--kv-offloading-size`, and each stores its part of a page."""
    scenario, settings = outcome.scenario, outcome.scenario.settings
    ranks = settings.tensor_parallel_size * settings.pipeline_parallel_size
    default = _SWAP_BYTES * ranks * scenario.release.first_engine
    size = int((settings.kv_offloading_size or 0) * GIB) or default
    page = max(outcome.pool.page_bytes)
    if scenario.release.measures:
        page = round_up(page, mmap.PAGESIZE)
        whole = settings.pipeline_parallel_size == settings.decode_context_parallel_size == 1
        if whole and scenario.model.has(Latent):  # all ranks hold the same, so one copy is kept
            ranks = 1
    return size // (page * ranks)
