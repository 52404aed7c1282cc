"""`attn_implementation="thresher"`. What is not sped up runs as it does under "sdpa"."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Calibrated
from thresher.integers import next_power_of_2
from thresher.models.config import ModelConfig
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy
from thresher.policy.routing import NEVER, Routing
from thresher.policy.rule import Phase

NAME = "thresher"


class Handler(Protocol):
    """What a model's attention modules pass their plain causal calls to."""

    def min_length(self, phase: Phase) -> int:
        """A shorter request is dense."""

    def attend(
        self, layer: int, phase: Phase, q: Tensor, kv: PagedKV, batch: RaggedBatch, softmax: Softmax
    ) -> Tensor | None:
        """The output for the requests that are not shorter, or None to have all run dense."""


class Sparse:
    """The `Handler` that skips under a policy. Without one, every request is dense."""

    def __init__(self, policy: Policy | None, names: dict[int, str] | None = None) -> None:
        self._policy, self._names, self.stats = policy, names, TileStats()
        self._thresholds: dict[tuple[object, ...], Calibrated] = {}

    def min_length(self, phase: Phase) -> int:
        return (self._policy and self._policy.min_length(phase)) or NEVER

    def attend(
        self, layer: int, phase: Phase, q: Tensor, kv: PagedKV, batch: RaggedBatch, softmax: Softmax
    ) -> Tensor:
        policy, shortest = self._policy, self.min_length(phase)
        assert policy is not None
        where = range(q.shape[1]), next_power_of_2(kv.page_size), q.device
        if where not in self._thresholds:
            self._thresholds[where] = Calibrated(policy, *where, self._names)
        routing = Routing(1, NEVER if phase is Phase.DECODE else 0, shortest, shortest)
        attention = SparseAttention.for_batch(
            q, kv, batch, policy.rule, self._thresholds[where], routing
        )
        kv = with_key_copy(kv, policy.rule.decode_screen.bits) if phase is Phase.DECODE else kv
        with torch.cuda.device_of(q):
            attention.attend(layer, q, kv, out := q.new_zeros(q.shape), softmax, self.stats)
        return out


def attention_modules(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {n: m for n, m in modules if hasattr(m, "is_causal") and hasattr(m, "layer_idx")}


def layer_names(model: nn.Module) -> dict[int, str]:
    return {module.layer_idx: name for name, module in attention_modules(model).items()}


def hand_over(model: nn.Module, handler: Handler) -> None:
    for module in attention_modules(model).values():
        module.thresher_handler = handler


def attach(model: nn.Module, policy: Policy | None) -> Sparse:
    hand_over(model, handler := Sparse(policy, layer_names(model)))
    return handler


def _find_policy(config: Any, path: Path | None) -> Policy:
    model = ModelConfig(config.name_or_path or "the model", config.to_dict())
    return checkpoint.for_model(model.name, model.document, model.attention, path)


def use_calibration(model: Any, calibration: str | os.PathLike[str] | None = None) -> TileStats:
    """Makes a transformers model skip tiles, and returns the counts that its calls will add to.

    `calibration` is a file from `thresher calibrate`; by default, the one in the model's config.
    """
    policy = _find_policy(model.config, None if calibration is None else Path(calibration))
    model.set_attn_implementation(NAME)
    return attach(model, policy).stats


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """For plain causal attention, which keys so far are real: `[batch, keys]`. Else SDPA's mask.

    None means what it does to SDPA: no padding, and one query or as many queries as keys.
    """
    if mask_function is not causal_mask_function or kv_offset:
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return sdpa_mask(*sizes, mask_function, attention_mask, **kwargs)
    seen = int(q_offset) + q_length  # a static cache is longer
    real = prepare_padding_mask(attention_mask, seen, 0)
    if real is None:
        real = torch.ones(batch_size, seen, dtype=torch.bool, device=kwargs.get("device"))
    real = real[:, :seen].bool()
    return None if seen == kv_length and q_length in (1, seen) and real.all() else real


def _causal(q: Tensor, k: Tensor, real: Tensor | None) -> Tensor:
    """SDPA's `[batch, 1, queries, keys]` mask."""
    q_len, kv_len = q.shape[2], k.shape[2]
    mask = torch.ones(1, 1, q_len, kv_len, dtype=torch.bool, device=q.device).tril(kv_len - q_len)
    return mask if real is None else mask & real[:, None, None]


def _dense(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any
) -> Tensor:
    if mask is not None and mask.ndim == 2:
        mask = _causal(q, k, mask)
    if kwargs.get("softcap") is None and kwargs.get("s_aux") is None:
        return sdpa_attention_forward(module, q, k, v, mask, **kwargs)[0]
    # SDPA would drop a soft cap or sinks. The model's own code has them; slices bound its memory.
    eager = sys.modules[type(module).__module__].eager_attention_forward
    outs, mask = [], _causal(q, k, None) if mask is None else mask
    for rows, bias in zip(q.split(512, 2), mask.split(512, 2), strict=True):
        if bias.dtype is torch.bool:
            bias = q.new_zeros(bias.shape).masked_fill(~bias, torch.finfo(q.dtype).min)
        outs.append(eager(module, rows, k, v, bias, **kwargs)[0])
    return torch.cat(outs, 1)


def _is_plain(
    module: Any, q: Tensor, k: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> bool:
    """Whether this is full causal self-attention at inference."""
    causal = kwargs.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    return (
        bool(causal)
        and getattr(module, "layer_idx", None) is not None
        and not module.training
        and (q.shape[2] in (1, k.shape[2]) if mask is None else mask.ndim == 2)
        and kwargs.get("sliding_window") is None
        and kwargs.get("position_bias") is None
    )


@cache
def _say_why_dense() -> None:
    logging.getLogger("thresher").warning(
        "Thresher runs dense attention while gradients are wanted; use torch.no_grad() to skip."
    )


def _wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _unpadded(
    q: Tensor, k: Tensor, v: Tensor, real: Tensor | None
) -> tuple[Tensor, PagedKV, RaggedBatch]:
    """Each row of the batch becomes a request with one page, its real tokens first."""
    size, q_len, kv_len = len(q), q.shape[2], k.shape[2]
    numbers = torch.arange(size + 1, dtype=torch.int32, device=q.device)
    q = q.transpose(1, 2)
    if real is None or real.all():
        q, starts, kv_lens = q.flatten(0, 1), numbers * q_len, numbers.new_full((size,), kv_len)
    else:
        order = (~real).argsort(dim=1, stable=True)[:, None, :, None]
        k, v = k.take_along_dim(order, 2), v.take_along_dim(order, 2)
        new = real[:, -q_len:]
        q, starts, kv_lens = q[new], nn.functional.pad(new.sum(1).cumsum(0), (1, 0)), real.sum(1)
    batch = RaggedBatch(numbers[:-1, None], starts.int(), kv_lens.int())
    return q, PagedKV(k.transpose(1, 2), v.transpose(1, 2)), batch


@torch.compiler.disable
def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, head_dim]` and returns `[batch, tokens, heads, head_dim]`."""
    real = attention_mask
    if real is not None and real.ndim == 2:
        key, value = key[:, :, : real.shape[1]], value[:, :, : real.shape[1]]

    def dense(rows: Tensor | slice = slice(None)) -> Tensor:
        mask = None if real is None else real[rows]
        return _dense(module, query[rows], key[rows], value[rows], mask, **kwargs)

    if not _is_plain(module, query, key, real, kwargs) or key.shape != value.shape:
        return dense(), None
    if not hasattr(module, "thresher_handler"):
        module.thresher_handler = Sparse(_find_policy(module.config, None))
    handler: Handler = module.thresher_handler
    (size, num_heads, q_len, head_dim), sinks = query.shape, kwargs.get("s_aux")
    phase = Phase.DECODE if q_len == 1 else Phase.PREFILL
    if key.shape[2] < (min_length := handler.min_length(phase)):
        return dense(), None
    if _wants_gradient(query, key, value, sinks):
        _say_why_dense()
        return dense(), None

    softmax = Softmax(
        kwargs.get("scaling") or head_dim**-0.5,
        kwargs.get("softcap") or 0.0,
        None if sinks is None else sinks.float(),
    )
    q, kv, batch = _unpadded(query, key, value, real)
    out = handler.attend(module.layer_idx, phase, q, kv, batch, softmax)
    if out is None:
        return dense(), None
    if real is None:
        return out.unflatten(0, (size, q_len)), None
    padded = out.new_zeros(size, q_len, num_heads, head_dim)
    padded[real[:, -q_len:]] = out
    if (short := batch.kv_lens < min_length).any():
        padded[short] = dense(short)
    return padded, None
