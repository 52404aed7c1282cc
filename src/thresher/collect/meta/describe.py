"""Puts a model that vLLM has built into the planner's terms."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from thresher.collect.meta.model import Stage, needs
from thresher.models.sublayers import Attention, Latent, Linear, Pages, State
from thresher.planner.built import BuiltLayer

_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.*)")
OUTSIDE = -1
"""The number of the layer that stands for all weights outside the layers."""


def _place(name: str) -> tuple[int, str]:
    """The layer that a module or parameter is in, and its name within that layer."""
    found = _LAYER.search(name)
    return (int(found[1]), found[2]) if found else (OUTSIDE, name)


def _matrix(name: str, module: Any, weight: torch.Tensor, fused: dict[str, list[str]]) -> Linear:
    """A fused one takes the name of its first part, as a checkpoint's quantization lists it."""
    owner, dot, last = name.rpartition(".")
    parts = fused.get(last, [last])
    # vLLM never quantizes a router or a convolution.
    plain = not isinstance(module, LinearBase) or weight.ndim != 2 or last in ("gate", "router")
    outputs = len(weight) if weight.ndim else 1
    inputs = weight.nbytes // outputs // torch.get_default_dtype().itemsize if outputs else 0
    return Linear(owner + dot + parts[0], outputs, max(inputs, 1), 1, not plain, len(parts))


def _weights(model: torch.nn.Module, vocab_size: int) -> Iterator[tuple[int, str, Linear]]:
    """Each parameter's layer, how the ranks hold it, and its shape."""
    fused, seen = getattr(model, "packed_modules_mapping", {}), set()
    for path, module in model.named_modules():
        for own, weight in module.named_parameters(recurse=False):
            if id(weight) in seen:
                continue
            seen.add(id(weight))
            layer, name = _place(f"{path}.{own}")
            name = name.rpartition(".")[0]
            if re.fullmatch(r"w(13|2)_weight", own):
                owner = re.sub(r"experts\b.*", "", name)
                part = "down_proj" if own == "w2_weight" else "up_proj"
                count, outputs, inputs = weight.shape
                yield layer, "routed", Linear(f"{owner}experts.0.{part}", outputs, inputs, count)
            elif isinstance(module, VocabParallelEmbedding):
                ends = module.org_vocab_size == vocab_size and "per_layer" not in path
                if not (ends and layer == OUTSIDE):  # those two are counted from the config
                    yield layer, "sliced", _matrix(name, module, weight, fused)
            else:
                whole = isinstance(module, ReplicatedLinear) or getattr(module, "disable_tp", False)
                sliced = isinstance(module, LinearBase) and not whole
                yield layer, "sliced" if sliced else "whole", _matrix(name, module, weight, fused)


def _cache(module: Any, need: Any) -> tuple[str, Any]:
    """The field of `BuiltLayer` that this cache belongs in, and the cache."""
    spec = getattr(need, "spec", need)
    settings = need.manager_config.params if hasattr(need, "manager_config") else need
    window = getattr(settings, "sliding_window", None) or 0
    if hasattr(spec, "shapes"):
        shapes = zip(spec.shapes, spec.dtypes, strict=True)
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
        return "states", State(size, getattr(settings, "prefill_checkpoint_alignment", None) or 1)
    if "MLA" not in type(spec).__name__:
        chunk = getattr(settings, "attention_chunk_size", None) or 0
        heads = getattr(module, "num_heads", spec.num_kv_heads), spec.num_kv_heads
        narrow = spec.head_size_v * (spec.head_size_v != spec.head_size)
        return "attention", Attention(*heads, spec.head_size, window, chunk, narrow_v_dim=narrow)
    rank = getattr(module, "kv_lora_rank", 0)
    if window or not rank:
        return "pages", Pages(spec.block_size, spec.page_size_bytes, window)
    sparse = bool(getattr(module, "use_sparse", False))
    return "latents", Latent(module.num_heads, 0, rank, 0, spec.head_size - rank, 0, sparse)


def layers(config: VllmConfig, stage: Stage) -> dict[int, BuiltLayer]:
    """By their number. Sizes count values of torch's default type."""
    found: dict[int, BuiltLayer] = defaultdict(BuiltLayer)
    for index, kind, linear in _weights(stage.model, config.model_config.get_vocab_size()):
        getattr(found[index], kind).append(linear)
    for name, need in needs(config, stage).items():
        kind, cache = _cache(stage.layers[name], need)
        getattr(found[_place(f"{name}.")[0]], kind).append(cache)
    return dict(found)
