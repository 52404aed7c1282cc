"""The dense backends that we sit on, and how each is handed the requests that we do not take."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from thresher.integers import cdiv
from thresher.integrations.vllm import compat
from thresher.policy.routing import NEVER, Routing, route

SCHEDULE_KEYS = 16
"""FlashAttention 3's schedule counts blocks of keys, whose sizes are all multiples of this. In a
batch of more requests, one of them begins a new block at nearly every step."""

MOST_SMS, LARGEST_BLOCK = 144, 256
"""Bounds on a Hopper GPU's multiprocessors, and on the keys in a block of FlashAttention 3."""


def splits_nothing(lengths: list[int], kv_heads: int) -> bool:
    """Whether that is sure of FlashAttention 3, which splits what is over one SM's share."""
    return sum(lengths) * kv_heads >= MOST_SMS * (max(lengths) + LARGEST_BLOCK)


class Rest:
    """For kernels that read lengths on the device. Our requests get no keys there, so the split
    holds inside a CUDA graph."""

    takes_padding: ClassVar[bool] = False  # whether it has been run on pages with a key copy
    is_raced: ClassVar[bool] = False  # whether `racing` calls its kernel

    def __init__(self, whole: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        # A second builder, since each keeps the schedule of its batch in a buffer of its own.
        self.builder = whole.dense_type(*arguments, **keywords)

    @staticmethod
    def narrowed(routing: Routing, drafts: int) -> Routing:
        """Less the requests whose time the dense kernel could not be spared."""
        return routing

    def build(self, common: Any, left: Tensor, routing: Routing, dense: Any) -> Any:
        """`left` has the lengths, with 0 for ours. `dense` marks on the host those kept from us."""
        return self.builder.build(0, common.replace(seq_lens=left))

    def build_whole(self, common: Any, arrivals: int) -> Any:
        """For a step of a graph's size in which no request is ours. Nothing is kept from before
        the last of the `arrivals`, since the engine may have slept and lost its buffers."""
        return self.builder.build(0, common)

    def basis(self, common: Any) -> object:
        """Decode steps that are shared out alike, and have the same basis, can have the same
        metadata but for `max_seq_len`. None if that is not known."""
        return None


class FlashAttentionRest(Rest):
    """A small model's steps wait for the host. A step that passes through makes up for our share
    of that by keeping the last one's metadata, as long as its keys would be split alike."""

    takes_padding = is_raced = True

    def __init__(self, whole: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        super().__init__(whole, arguments, keywords)
        compat.split_small_batches_only(self.builder, whole.vllm_config)
        self._host_knows_rows = not compat.verifies_adaptively(whole.vllm_config)
        self._kv_heads = arguments[0].num_kv_heads
        self._scheduled: object = None  # what the builder's last metadata depends on
        self._metadata: Any = None

    def build(self, common: Any, left: Tensor, routing: Routing, dense: Any) -> Any:
        self._scheduled = None
        return super().build(common, left, routing, dense)

    def basis(self, common: Any) -> object:
        """A schedule is right for any lengths, as long as the longest has as many blocks."""
        if not self._host_knows_rows:
            return None
        table = common.block_table_tensor
        read = table, common.seq_lens, common.query_start_loc, common.slot_mapping
        sizes = table.shape, common.num_actual_tokens, cdiv(common.max_seq_len, SCHEDULE_KEYS)
        return sizes, [tensor.data_ptr() for tensor in read]

    def _splits(self, lengths: list[int]) -> object:
        """What decides how the keys are split, and so how results round. None if it won't last."""
        if len(lengths) <= SCHEDULE_KEYS:
            return [cdiv(n, SCHEDULE_KEYS) for n in lengths]
        return splits_nothing(lengths, self._kv_heads) or None

    def build_whole(self, common: Any, arrivals: int) -> Any:
        before, self._scheduled = self._scheduled, None
        splits = self._splits(common.seq_lens_cpu_upper_bound.tolist())
        if splits and (basis := self.basis(common)):
            self._scheduled = arrivals, common.query_start_loc_cpu.tolist(), splits, basis
        if before is None or before != self._scheduled:
            self._metadata = self.builder.build(0, common)
        self._metadata.max_seq_len = common.max_seq_len
        return self._metadata


class FlashInferRest(Rest):
    """FlashInfer plans on the host, which knows exact lengths only in prefill, and wants a key for
    each query. So our chunks are cut off the batch's end, or else keep only their first keys."""

    def __init__(self, whole: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        super().__init__(whole, arguments, keywords)
        self._whole, self.builder.enable_cuda_graph = whole, False

    @staticmethod
    def narrowed(routing: Routing, drafts: int) -> Routing:
        rows = max(routing.min_prefill_rows, 2 + drafts)
        return replace(routing, min_decode_len=NEVER, min_prefill_rows=rows)

    def build(self, common: Any, left: Tensor, routing: Routing, dense: Any) -> Any:
        self.builder.set_workspace_buffer(self._whole._get_workspace_buffer())
        count, starts = common.num_reqs, common.query_start_loc_cpu.numpy()
        q_lens, bounds = np.diff(starts[: count + 1]), common.seq_lens_cpu_upper_bound[:count]
        ours = route(q_lens, bounds.numpy(), routing.limits)[0]
        if dense is not None:
            ours &= ~dense
        if not len(others := np.flatnonzero(~ours & (q_lens > 0))):
            return None
        count = int(others[-1]) + 1
        rest = common.unpadded(int(starts[count]), count)
        if not ours[:count].any():
            return self.builder.build(0, rest)
        host = torch.from_numpy(np.where(ours, q_lens, -1)[:count])
        device = host.to(left.device, non_blocking=True)

        def shortened(lengths: Tensor, new: Tensor) -> Tensor:
            return torch.where(new < 0, lengths, new)

        lengths = {
            name: shortened(own, host)
            for name in ("seq_lens_cpu_upper_bound", "_seq_lens_cpu")  # the second is 0.26's
            if (own := getattr(rest, name, None)) is not None
        }
        lengths["seq_lens"] = shortened(rest.seq_lens, device)
        return self.builder.build(0, rest.replace(**lengths))


BACKENDS: dict[str, type[Rest]] = {
    "FLASH_ATTN": FlashAttentionRest,
    "FLASHINFER": FlashInferRest,
    "TRITON_ATTN": Rest,
}
