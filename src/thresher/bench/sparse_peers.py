"""Others' sparse prefill kernels, each on a whole prompt in the layout that it takes."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from thresher.errors import ThresherError

FLASHINFER_WORKSPACE_BYTES = 128 << 20


class SparsePeer(NamedTuple):
    name: str
    module: str
    settings: tuple[float, ...]
    # From q, k and v, `[tokens, heads, head_dim]`, the softmax scale and a setting, to a run.
    prepare: Callable[[Tensor, Tensor, Tensor, float, float], Callable[[], Tensor]]


def _flash_prefill(
    q: Tensor, k: Tensor, v: Tensor, scale: float, alpha: float
) -> Callable[[], Tensor]:
    """With its authors' blocks of 128, of which it keeps 2 first, 4 local and 2 last."""
    from flashprefill_native_forward import flash_prefill

    q = q * (scale * q.shape[2] ** 0.5)  # it takes no scale
    inputs, out = [x[None].contiguous() for x in (q, k, v)], q.new_empty(1, *q.shape)

    def run() -> Tensor:
        flash_prefill(*inputs, out, 128, 2, 4, alpha, 2, 0)
        return out[0]

    return run


def _flashinfer(
    q: Tensor, k: Tensor, v: Tensor, scale: float, threshold: float
) -> Callable[[], Tensor]:
    from flashinfer.prefill import trtllm_fmha_v2_prefill

    length = len(q)
    starts = torch.tensor([0, length], dtype=torch.int32, device=q.device)
    return partial(
        trtllm_fmha_v2_prefill,
        (q.contiguous(), torch.stack([k, v], 1)),
        "CONTIGUOUS_Q_KV",
        workspace_buffer=q.new_zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8),
        seq_lens=starts[1:].clone(),
        max_q_len=length,
        max_kv_len=length,
        bmm1_scale=scale,
        bmm2_scale=1.0,
        batch_size=1,
        cum_seq_lens_q=starts,
        cum_seq_lens_kv=starts,
        out=q.new_empty(q.shape),
        skip_softmax_threshold_scale_factor=threshold * length,
    )


PEERS = (
    SparsePeer(
        "FlashPrefill", "flashprefill_native_forward", (0.003, 0.012, 0.04, 0.12), _flash_prefill
    ),
    SparsePeer("FlashInfer skip-softmax", "flashinfer", (0.005, 0.03, 0.12, 0.4), _flashinfer),
)


def installed() -> list[SparsePeer]:
    found = [peer for peer in PEERS if find_spec(peer.module)]
    if not found or not torch.cuda.is_available():
        names = " or ".join(peer.module for peer in PEERS)
        raise ThresherError(f"--peers needs a GPU, and {names} on Python's path")
    return found
