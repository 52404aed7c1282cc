"""Launches made from another layer's. Most tests record them, in place of a GPU's driver."""

import ctypes
import hashlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from attention_cases import DEVICE
from cuda.bindings import driver

from thresher.attention.api import SparseAttention, with_key_copy
from thresher.attention.backends.sm90.backend import Backend
from thresher.attention.backends.triton import backend as portable
from thresher.attention.backends.triton import order
from thresher.attention.call import Call, Spec, Step
from thresher.attention.softmax import Softmax
from thresher.attention.stats import TileStats
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.bench.cases import planted
from thresher.gpu import devices, launches, runtime
from thresher.paging import key_copy
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.routing import Routing
from thresher.policy.rule import BLASST, SAMPLED, SCREENED, DecodeScreen, Phase
from thresher.policy.workspace import Capacity

INT4 = SCREENED.with_settings(decode_screen=DecodeScreen.INT4)
HEADS, FP8 = 4, torch.float8_e4m3fn


@pytest.fixture
def sent(monkeypatch):
    """Each launch's kernel, grid and arguments."""
    sent, sizes = [], {}

    def launch(function, *given):
        *grid, params, _ = given
        sent.append(
            (
                function,
                grid,
                ctypes.string_at(ctypes.c_void_p.from_address(params), sizes[function]),
            )
        )
        return (0,)

    def load(build, _):
        params = build.struct()
        sizes[repr(build)] = params._size
        return repr(build), ""

    def encode(*given):
        digest = hashlib.shake_128(repr(given).encode()).digest(runtime.TENSOR_MAP_BYTES)
        held = ctypes.create_string_buffer(digest)
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(held))

    class Compiled:
        def __init__(self, *variant):
            self.variant = variant

        def __getitem__(self, grid):
            return lambda *values, stream: sent.append((self.variant, grid, values))

    def jit(kernel, grid):
        def run(**arguments):
            values = [arguments[name] for name in kernel.arg_names]
            aligned = [own.data_ptr() % 16 == 0 for own in values if torch.is_tensor(own)]
            compiled = Compiled(kernel, aligned)
            compiled[grid](*map(launches.address, values), stream=0)
            return compiled

        return run

    for owner, name, value in (
        (driver, "cuModuleLoadData", lambda cubin: (0, cubin)),
        (driver, "cuModuleGetFunction", lambda module, _: (0, module)),
        (driver, "cuFuncSetAttribute", lambda *_: (0,)),
        (driver, "cuLaunchKernel", launch),
        (driver, "cuTensorMapEncodeTiled", encode),
        (runtime, "compile_cubin", load),
        (runtime, "_kernels", {}),
        (runtime, "current_stream", int),
        (launches, "current_stream", int),
        (devices, "capability", lambda _: 80),  # so that no launch asks about graphs
        (torch.cuda, "current_device", int),
        (type(order._order), "__getitem__", jit),
    ):
        monkeypatch.setattr(owner, name, value)
    yield sent
    runtime.kernel.cache_clear()
    runtime._encode.cache_clear()


def planned(rule, fp8=False, phases=tuple(Phase)):
    capacity, dtype = Capacity(HEADS, 2, 128, 4, 1024, 4096), torch.bfloat16
    kernels = Backend(
        Spec(capacity, rule, torch.device("cpu"), dtype, FP8 if fp8 else dtype), Routing()
    )
    batch = RaggedBatch(*(torch.zeros(shape, dtype=torch.int32) for shape in ((2, 256), 3, 2)))
    kernels.plan(step := Step(batch, phases, 4096))
    return kernels, step


def layer_of(step, number, rule, fp8=False):
    """With tensors of its own."""
    q, out = (torch.empty(300, HEADS, 128, dtype=torch.bfloat16) for _ in range(2))
    k, v = torch.empty(8, 16, 2, 256, dtype=FP8 if fp8 else q.dtype).chunk(2, -1)
    scales = [torch.ones(1).expand(2) for _ in range(2 * fp8)]
    bits = rule.decode_screen.bits
    kv = replace(PagedKV(k, v, *scales), key_copy=key_copy.empty(k, bits) if bits else None)
    skipping = Skipping(*(Thresholds(torch.zeros(3, HEADS)) for _ in Phase), number)
    counters = {phase: torch.zeros(2, dtype=torch.int64) for phase in step.phases}
    return Call(q, kv, out, step, Softmax(0.1, 0.0, torch.zeros(HEADS)), skipping, counters)


def check(kernels, calls, sent):
    """That their launches, and later repeats of them, are those of layers prepared afresh."""
    sent.clear()
    made = [launch for call in calls for launch in kernels.attend(call)]
    for launch in made:
        launch.run()
    ours = sent.copy()
    sent.clear()
    for call in calls:
        portable.Backend.attend(kernels, call)
    assert made
    assert ours == 2 * sent


@pytest.mark.parametrize("phases", [tuple(Phase), (Phase.PREFILL,)])
@pytest.mark.parametrize(
    ("rule", "fp8"),
    [(SAMPLED, False), (SAMPLED, True), (SCREENED, False), (INT4, False), (BLASST, False)],
)
def test_one_layer_is_prepared_and_the_others_get_their_own_arguments(rule, fp8, phases, sent):
    kernels, step = planned(rule, fp8, phases)
    check(kernels, [layer_of(step, number, rule, fp8) for number in (2, 0, 1, 16)], sent)
    assert len(kernels._patterns) == 1


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def with_skipping(call, **changes):
    return replace(call, skipping=replace(call.skipping, **changes))


CHANGES = {
    "fewer tokens": lambda c: replace(c, q=c.q[:130], out=c.out[:130]),
    "strides": lambda c: replace(
        c, out=torch.empty_like(c.out.transpose(0, 1).contiguous()).transpose(0, 1)
    ),
    "more pages": lambda c: replace(
        c, kv=replace(c.kv, k=c.kv.k.repeat(2, 1, 1, 1), v=c.kv.v.repeat(2, 1, 1, 1))
    ),
    "keys as values": lambda c: replace(c, kv=replace(c.kv, v=c.kv.k)),
    "no key copy": lambda c: replace(c, kv=replace(c.kv, key_copy=None)),
    "scale": lambda c: replace(c, softmax=replace(c.softmax, scale=0.2)),
    "soft cap": lambda c: replace(c, softmax=replace(c.softmax, softcap=5.0)),
    "no sinks": lambda c: replace(c, softmax=replace(c.softmax, sinks=None)),
    "unaligned sinks": lambda c: replace(
        c, softmax=replace(c.softmax, sinks=shifted(c.softmax.sinks))
    ),
    "no counters": lambda c: replace(c, counters={}),
    "dense prefill": lambda c: with_skipping(c, prefill=None),
    "dense decode": lambda c: with_skipping(c, decode=None),
    "one table": lambda c: with_skipping(c, decode=c.skipping.prefill),
    "a longer table": lambda c: with_skipping(c, prefill=Thresholds(torch.zeros(9, HEADS))),
    "per key": lambda c: with_skipping(c, prefill=replace(c.skipping.prefill, per_key=True)),
    "first head": lambda c: with_skipping(c, first_head=HEADS),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("rule", "fp8"), [(SAMPLED, True), (INT4, False)])
def test_a_layer_that_differs_in_more_than_addresses_is_no_pattern(rule, fp8, change, sent):
    kernels, step = planned(rule, fp8)
    calls = [layer_of(step, number, rule, fp8) for number in range(4)]
    calls[::2] = map(CHANGES[change], calls[::2])
    check(kernels, calls, sent)
    assert len(kernels._patterns) == 2


def test_a_pattern_ends_with_its_step(sent):
    kernels, step = planned(SAMPLED)
    check(kernels, [call := layer_of(step, 0, SAMPLED)], sent)
    batch = replace(step.batch, page_table=step.batch.page_table.clone())
    kernels.plan(other := step._replace(batch=batch))
    check(kernels, [replace(call, step=other)], sent)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [SAMPLED, INT4, BLASST], ids=lambda rule: rule.name)
def test_layers_of_one_step_give_what_each_gives_alone(rule):
    problem = planted([(300, 5000), (1, 4000)], sparsity=0.7, device=DEVICE)
    heads, softmax = problem.q.shape[1], Softmax(0.1)
    tables = [Thresholds(torch.full((1, heads), 10.0**-n, device=DEVICE)) for n in (2, 3, 4)]

    def attention():
        return SparseAttention.for_batch(
            problem.q, problem.kv, problem.batch, rule, lambda n: Skipping(tables[n], tables[n], n)
        )

    def result(attention, layer, q, kv):
        attention.attend(layer, q, kv, out := torch.zeros_like(q), softmax, stats := TileStats())
        return out, stats.tiles()

    shared = attention()
    for layer in range(len(tables)):
        q, k, v = (own.roll(layer, -2) for own in problem.tensors[:3])
        kv = with_key_copy(PagedKV(k, v), rule.decode_screen.bits)
        (out, tiles), expected = (result(own, layer, q, kv) for own in (shared, attention()))
        assert torch.equal(out, expected[0])
        assert tiles == expected[1]
