"""Prints the kernels that a server's steps would compile after its prewarm, one to a line.

Nothing is compiled or launched. A process of its own, since tests run Triton's interpreter.
"""

from collections import defaultdict
from itertools import product

import torch
import triton
from compile_for import pretend_gpu

from thresher.attention import backends
from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.backends.sm90 import backend as hopper
from thresher.attention.backends.triton import backend as portable
from thresher.attention.backends.triton.widen import widen
from thresher.attention.call import Spec, Step
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.gpu import launches, runtime
from thresher.integrations.vllm.serving.beneath import Rest
from thresher.integrations.vllm.serving.layer import Layer
from thresher.integrations.vllm.serving.prewarm import prewarm
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.routing import Routing
from thresher.policy.rule import RULES
from thresher.policy.workspace import Capacity

SHAPE = HEADS, KV_HEADS, HEAD_DIM = 16, 4, 128
PAGE, LONGEST, FP8 = 16, 32768, torch.float8_e4m3fn
STEPS = [
    ([2048], [2048], [True]),
    ([2047, 1], [LONGEST, 5000], None),
    ([1, 513, 700], [9001, 3333, 700], [False, False, True]),
    ([1], [4096], None),
    ([1] * 16, [LONGEST] * 16, None),
]
"""New and all tokens, and whose prompts continue."""

compiled = set()


def nothing(*_, **__):
    pass


def only_look_up(function, grid):
    def launch(*args, **kwargs):
        function.run(*args, grid=grid, warmup=True, **kwargs)
        return defaultdict(lambda: nothing)

    return launch


def pretend():
    pretend_gpu(90, only_look_up)
    triton.knobs.runtime.jit_cache_hook = lambda fn, key, **_: not compiled.add((fn.name, key))

    def load(self, build):
        self.build, self._params, self._starts_early = build, build.struct(), False
        compiled.add((build.name, repr(build.defines)))

    runtime.Kernel.__init__, runtime.Kernel._bind = load, lambda *_: nothing
    runtime._encode = lambda *_: bytes(runtime.TENSOR_MAP_BYTES)
    torch.cuda.current_device = launches.current_stream = int
    hopper.Backend.obstacle = portable.Backend.obstacle = nothing
    backends.widener = lambda _: widen


def serve(attention, layer, q_lens, kv_lens, continues):
    """With a cache and tensors laid out as vLLM's, where the prewarm has toys."""
    spec, tokens = attention.spec, sum(q_lens)
    q = torch.empty(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=spec.dtype)[:, :HEADS]
    cache = torch.empty(37, PAGE, KV_HEADS, 2 * HEAD_DIM, dtype=spec.kv_dtype)
    scale = torch.ones(1).expand(KV_HEADS) if layer.fp8 else None
    if layer.fp8:
        q = widen(q.to(FP8), scale, q.dtype)
    kv = with_key_copy(PagedKV(*cache.chunk(2, -1), scale, scale), layer.copy_bits)
    table = torch.zeros(len(q_lens), LONGEST // PAGE, dtype=torch.int32)
    batch = RaggedBatch(
        table, torch.tensor([0, *q_lens]).cumsum(0).int(), torch.tensor(kv_lens).int()
    )
    phases = attention.routing.phases(max(q_lens), max(kv_lens))
    attention.plan_step(
        Step(batch, phases, max(kv_lens), None, continues and torch.tensor(continues))
    )
    attention.attend(layer.index, q, kv, q.new_empty(q.shape), layer.softmax, layer.stats)


def late_kernels(backend, rule, kv_dtype):
    capacity = Capacity(*SHAPE, 16, 2048, LONGEST)
    spec = Spec(capacity, rule, torch.device("cpu"), torch.bfloat16, kv_dtype)
    table, bits = Thresholds(torch.zeros(9, HEADS)), rule.decode_screen.bits
    layers = [
        Layer(
            SHAPE, 0.1, 0.0, None, kv_dtype == FP8, Rest, None, bits, n, Skipping(table, table, n)
        )
        for n in (0, 1, 16)
    ]
    skipping = {layer.index: layer.skipping for layer in layers}
    routing = Routing.for_engine(rule, capacity.group, 0)
    attention = SparseAttention.from_spec(spec, routing, skipping.get, backend)
    compiled.clear()
    runtime._kernels.clear()
    runtime.kernel.cache_clear()
    prewarm(attention, layers, PAGE)
    early = set(compiled)
    assert early
    for step, layer in product(STEPS, layers):
        serve(attention, layer, *step)
    return {name for name, _ in compiled - early}


if __name__ == "__main__":
    pretend()
    for backend, rule, kv_dtype in product(
        ("sm90", "triton"), RULES.values(), (torch.bfloat16, FP8)
    ):
        if (backend, kv_dtype) != ("sm90", FP8) or rule.prefill_keys == 1:
            for name in late_kernels(backend, rule, kv_dtype):
                print(backend, rule.name, kv_dtype, name)
