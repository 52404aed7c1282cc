"""Cuts prefill into passes, each with as many blocks as the scratch memory holds."""

from typing import NamedTuple

from thresher.attention.call import Call
from thresher.attention.workspace import Workspace


class Pass(NamedTuple):
    """Its counts are bounds that the host knows; the plan has the true ones."""

    first_block: int
    blocks: int
    probes: int


def passes(call: Call, space: Workspace) -> list[Pass]:
    blocks, probes = space.sizes.prefill_bounds(call.step.batch.num_requests, call.q.shape[0])
    most = max(space.sizes.pass_blocks, 1)
    return [Pass(first, min(most, blocks - first), probes) for first in range(0, blocks, most)]
