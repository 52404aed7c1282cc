"""One rank's routed experts, from router logits to their weighted sum, without communication."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from thresher.collect import routing
from thresher.collect.operators.engine import LLAMA, QUANTIZATIONS, engine, load
from thresher.collect.operators.values import gaussian
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.shapes import FP8, MXFP4
from thresher.collect.tables import Case


@contextmanager
def prepare(factory: Callable[..., Any], case: Case) -> Iterator[Workload]:
    key = case.key
    tokens, dtype = key["num_tokens"], key["moe_dtype"]
    quantization = QUANTIZATIONS.get(dtype)
    if dtype == FP8:  # as aiconfigurator's rows are
        quantization = QUANTIZATIONS[FP8] | {"activation_scheme": "static"}
    with engine(LLAMA, tokens=tokens, length=tokens, quantization=quantization) as config:
        config.parallel_config.enable_expert_parallel = key["moe_ep_size"] > 1
        build = partial(
            factory,
            num_experts=key["num_experts"],
            top_k=key["topk"],
            hidden_size=key["hidden_size"],
            intermediate_size=key["inter_size"],
            quant_config=config.quant_config,
            tp_size=key["moe_tp_size"] * key["moe_ep_size"],
            prefix="model.layers.0.mlp.experts",
            **({"has_bias": True, "activation": "swigluoai"} if dtype == MXFP4 else {}),
        )
        layer, inputs = load(config, build), gaussian(tokens, key["hidden_size"])
        calls = []
        for chosen in routing.choices(key):
            logits = inputs.new_zeros(tokens, key["num_experts"])
            logits.scatter_(1, torch.tensor(chosen, device=DEVICE), 1)
            calls.append(partial(layer, inputs, logits))
        method = layer.routed_experts.quant_method
        kernel = method.moe_kernel.fused_experts if method.moe_kernel else method
        with set_forward_context(None, config, num_tokens=tokens):
            yield Workload(calls, type(kernel).__name__)
