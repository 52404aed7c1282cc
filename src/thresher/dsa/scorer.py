"""Makes a step's logits on a GPU, with the kernel that was fastest for its shape."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

from torch import Tensor

from thresher.dsa import dispatch, peers
from thresher.dsa.backends.sm90 import launch as cuda
from thresher.dsa.backends.triton import indexer as triton_indexer
from thresher.dsa.backends.triton.plan import TILE_KEYS, Plan
from thresher.dsa.dispatch import DECODE_LOGITS, DEEP_GEMM, OWN, PREFILL_LOGITS, Variant
from thresher.gpu.devices import capability, is_hopper

PEER_DECODE_TOKENS = 64
"""DeepGEMM compiles its scheduler anew for every 32 tokens, and the warm-up goes this far."""


def own_logits(q: Tensor, weights: Tensor, cache: Tensor, plan: Plan, rows: range) -> Tensor:
    """`[rows, plan.width]`. What a token does not see is not defined."""
    logits = weights.new_empty((len(rows), plan.width))
    kernels = cuda if cuda.takes_indexer(q, weights, cache) else triton_indexer
    kernels.index_logits(q, weights, cache, plan, rows, logits)
    return logits


class Scorer:
    """Until `prepare` says otherwise, our own kernel serves."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.kernel = plan, OWN
        self._schedule: Tensor | None = None

    def variant(self, operation: str) -> Variant:
        return Variant(operation, self.plan.heads, True, capability(self.plan.visible.device))

    def prepare(self, starts: Sequence[int], one_each: bool, kernel: str | None = None) -> None:
        """Once the plan is filled. `kernel` overrules the measurements; see `Indexer.prepare`."""
        plan, count = self.plan, self.plan.num_tokens
        self._starts, self._decoding = starts, count <= len(plan.page_table)
        small = 0 < count <= min(PEER_DECODE_TOKENS, plan.piece_rows)
        # On Hopper, copying each token's pages would cost as much as DeepGEMM can gain.
        pays = one_each or not is_hopper(plan.visible.device)
        self.kernel = OWN
        if (small and pays) if self._decoding else starts:
            variant = self.variant(DECODE_LOGITS if self._decoding else PREFILL_LOGITS)
            self.kernel = kernel or dispatch.choose(variant, count, (OWN, DEEP_GEMM))
        paged = self._decoding and self.kernel == DEEP_GEMM
        if paged:
            self._pages = plan.page_table[slice(count) if one_each else plan.requests[:count]]
        # A graph that captured the schedule reads it again, whatever this step would choose.
        if paged or (small and self._schedule is not None):
            fresh = peers.paged_schedule(plan.visible[:count])
            self._schedule = fresh if self._schedule is None else self._schedule.copy_(fresh)

    def _sole_request(self, rows: range) -> int | None:
        after = bisect_right(self._starts, rows.start)
        return after - 1 if after < len(self._starts) and rows.stop <= self._starts[after] else None

    def logits(self, q: Tensor, weights: Tensor, cache: Tensor) -> Iterator[Tensor]:
        """For each of the plan's pieces in turn."""
        plan = self.plan
        if self.kernel == OWN or cache.shape[1] != TILE_KEYS:
            yield from (own_logits(q, weights, cache, plan, rows) for rows in plan.pieces())
        elif self._decoding:
            assert self._schedule is not None
            paging = self._pages, plan.visible[: plan.num_tokens], self._schedule, plan.width
            yield peers.paged_logits(q, weights, cache, *paging)
        else:
            for request, pieces in groupby(plan.pieces(), self._sole_request):
                if request is None:
                    yield from (own_logits(q, weights, cache, plan, rows) for rows in pieces)
                else:
                    yield from peers.prefill_logits(q, weights, cache, plan, request, list(pieces))
