"""A linear layer without bias. In FP8 the time includes quantising its input."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from vllm.model_executor.layers.linear import ReplicatedLinear

from thresher.collect.operators.engine import LLAMA, QUANTIZATIONS, engine, load
from thresher.collect.operators.values import gaussian
from thresher.collect.operators.workload import Workload, copies
from thresher.collect.tables import Case
from thresher.collect.work import BYTES


@contextmanager
def prepare(case: Case) -> Iterator[Workload]:
    dtype, m, n, k = (case.key[name] for name in ("gemm_dtype", *"mnk"))
    with engine(LLAMA, tokens=m, length=m, quantization=QUANTIZATIONS.get(dtype)) as config:
        build = partial(
            ReplicatedLinear, k, n, bias=False, quant_config=config.quant_config, return_bias=False
        )
        layers = [load(config, build) for _ in range(copies(int(n * k * BYTES[dtype])))]
        inputs, method = gaussian(m, k), layers[0].quant_method
        kernel = getattr(method, "fp8_linear", method)
        yield Workload([partial(layer, inputs) for layer in layers], type(kernel).__name__)
