"""DSA's public calls on a GPU, beside vLLM's kernels, and under `thresher serve`."""

import json
import os
import re
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import product

import pytest
import tiny
import torch
from dsa_cases import expected_indices, make_case

from thresher import dsa
from thresher.bench.dsa_cases import IndexerCase, MlaCase
from thresher.bench.server import Server
from thresher.dsa import dispatch
from thresher.dsa.dispatch import DEEP_GEMM, FLASH_ATTENTION, FLASH_MLA, FLASH_MLA_CHUNK, OWN
from thresher.dsa.synthetic import Source
from thresher.integrations.vllm import compat

pytestmark = pytest.mark.gpu
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
DEVICE = torch.device("cuda:0")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


@needs_vllm
def test_caches_hold_the_bytes_that_vllm_writes():
    from vllm import _custom_ops as ops

    torch.manual_seed(0)
    rows = (torch.randn(500, 576) * torch.logspace(-6, 4, 500)[:, None]).to(DEVICE, torch.bfloat16)
    slots, keys = torch.randperm(640, device=DEVICE)[:500], rows[:, :128].contiguous()
    slots[::50] = -1
    ours, theirs = torch.zeros(2, 10, 64, 132, dtype=torch.uint8, device=DEVICE)
    dsa.write_index_keys(ours, slots, keys)
    ops.indexer_k_quant_and_cache(keys, theirs, slots, 128, "ue8m0")
    assert torch.equal(ours, theirs)
    ours, theirs = torch.zeros(2, 10, 64, 656, dtype=torch.uint8, device=DEVICE)
    dsa.write_latents(ours, slots, rows)
    scale = torch.ones(1, device=DEVICE)
    ops.concat_and_cache_mla(rows[:, :512], rows[:, 512:], theirs, slots, "fp8_ds_mla", scale)
    assert torch.equal(ours, theirs)


@needs_vllm
@pytest.mark.parametrize("shape", [(1, 600, 9000), (5, 1, 7000)])
@pytest.mark.parametrize("peer", [DEEP_GEMM, FLASH_MLA, FLASH_MLA_CHUNK, FLASH_ATTENTION])
def test_calls_sent_to_a_peer_give_the_same_result(shape, peer, monkeypatch):
    from thresher.dsa import device

    monkeypatch.setattr(dispatch, "choose", lambda _, __, kernels: peer if peer in kernels else OWN)
    source = Source(*shape, DEVICE)
    if peer == DEEP_GEMM:
        case = IndexerCase.of(source)
        assert case.indexer.scorer.kernel == peer
        assert case.error(case.run()) < 0.01
        return
    caches = {FLASH_MLA: (False, True), FLASH_MLA_CHUNK: (True,), FLASH_ATTENTION: (False,)}
    for fp8, (heads, apart) in product(caches[peer], [(16, True), (128, True), (128, False)]):
        case = MlaCase.of(source, heads, fp8, apart=apart)
        case.cache[0] = 0
        case.positions[1], case.positions[3, 5:] = -1, -1
        assert device.mla_kernel(case.parts, case.cache, case.positions, False) == peer
        assert case.error(case.run()) < 0.01
        slots = case.positions.clamp(max=63 * 64) + 64 * (case.positions >= 0).int()
        arguments = case.parts, case.cache, slots, (slots >= 0).sum(1).int(), 0.05
        results = device.sparse_mla(*arguments), device.own_mla(*arguments)
        torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


def test_scratch_at_128k_stays_within_256_mib():
    source = Source(1, 4096, 131072, DEVICE)
    queries, cache, batch = source.index_queries(64), source.index_cache(), source.batch()
    torch.cuda.reset_peak_memory_stats()
    indices = dsa.select(*queries, cache, *vars(batch).values(), 2048)
    assert (
        128 << 20 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 256 << 20
    )
    assert indices.min() >= 0


def test_after_prewarm_no_length_compiles_anything(monkeypatch):
    import triton

    from thresher.gpu import runtime

    served = dsa.prewarm(64, 8, 128)
    dispatch.slowdowns.clear()
    print(served)
    assert len(served) == 6
    compiled = []
    monkeypatch.setattr(runtime, "compile_cubin", lambda build, _: compiled.append(build))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for lengths in [(1, 1)], [(1, 63), (3, 1000)], [(16, 16)] * 16, [(333, 5001), (1, 17)]:
        case = make_case(lengths, heads=64)
        on_gpu = case.to(DEVICE)
        on_gpu.mla_q = on_gpu.mla_q.bfloat16()
        indices = on_gpu.select(128)
        assert indices.tolist() == expected_indices(case, lengths, 128)
        torch.testing.assert_close(
            on_gpu.attend(indices),
            case.attend(indices.cpu()),
            atol=0.05,
            rtol=0.02,
            check_device=False,
            check_dtype=False,
        )
    assert compiled == []


def test_a_graph_follows_the_batch_it_is_replayed_on():
    batches = [(2, 900), (2, 70), (2, 300)], [(1, 5), (4, 800), (0, 0)]
    first, second = (
        make_case(b, pad, width=16, heads=64) for b, pad in zip(batches, (0, 1), strict=True)
    )
    live, graph = first.to(DEVICE), torch.cuda.CUDAGraph()
    live.select(64)
    with torch.cuda.graph(graph):
        indices = live.select(64)
    for name, tensor in vars(second).items():
        if isinstance(tensor, torch.Tensor):
            getattr(live, name).copy_(tensor)
    graph.replay()
    assert indices.tolist() == expected_indices(second, batches[1], 64)


def log_probabilities(running, prompts, steps):
    """Of each prompt's tokens past k, and then of a forced token, step after step."""
    settings = {"max_tokens": steps, "allowed_token_ids": [7], "logprobs": 0, "prompt_logprobs": 0}
    choices = running.complete(prompt=prompts, **settings)["choices"]
    prefill = [
        entry[str(token)]["logprob"]
        for choice, prompt in zip(choices, prompts, strict=True)
        for entry, token in list(zip(choice["prompt_logprobs"], prompt, strict=True))[513:]
    ]
    decode = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    return torch.tensor(prefill), torch.tensor(decode)


def exact_log_probabilities(model, prompts, steps):
    prefill, decode = [], []
    for prompt in prompts:
        values = tiny.logprobs(model, prompt + [7] * steps)
        prefill.append(values[512:-steps])
        decode.append(values[-steps:])
    return torch.cat(prefill).cpu(), torch.cat(decode).cpu()


@needs_vllm
@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_the_server_gives_stock_vllm_s_log_probabilities(cache, tmp_path):
    """Rounding is how far stock vLLM is from float32. Over the FP8 cache ours also speculates,
    and over the other it first sleeps and wakes."""
    model = tiny.save_deepseek(tmp_path).to(DEVICE)
    flags = f"--kv-cache-dtype {cache} --kv-cache-memory-bytes {1 << 28} --max-num-seqs 8"
    flags += " --max-model-len 4096 --max-num-batched-tokens 1024 --gpu-memory-utilization 0.05"
    more = (
        ["--speculative-config", json.dumps(NGRAM)] if cache != "auto" else ["--enable-sleep-mode"]
    )
    commands = (
        [sys.executable, "-m", "thresher", "serve", str(tmp_path), *more],
        [*compat.SERVE_COMMAND, str(tmp_path)],
    )
    prompts, steps = [tiny.tokens(n, n) for n in (700, 2500, 513, 1300, 3001, 900)], 40
    with ExitStack() as stack:
        ours, stock = (
            stack.enter_context(
                Server([*c, *flags.split()], os.environ | {"VLLM_SERVER_DEV_MODE": "1"})
            )
            for c in commands
        )
        exact = exact_log_probabilities(model, prompts, steps)
        for layer in model.model.layers:
            layer.self_attn.indexer.index_topk = 4096
        dense = exact_log_probabilities(model, prompts, steps)
        ours.wait()
        stock.wait()
        if cache == "auto":
            ours.post("/sleep").close()
            assert re.findall(r"^thresher_dsa\S+ (\d+)", ours.get("/metrics"), re.M) == ["0", "0"]
            ours.post("/wake_up").close()
        results = [log_probabilities(running, prompts, steps) for running in (ours, stock)]
        counts = re.findall(r"^thresher_dsa_tokens_total{.*} (\d+)", ours.get("/metrics"), re.M)
        log = ours.log
    print(
        *re.findall(r".*'s kernel|DSA's .*|Using \w+ attention backend", log),
        f"tokens {counts}",
        sep="\n",
    )
    assert not re.search("could not prewarm|will not go to", log)
    assert re.search(r"Capturing CUDA graphs \((decode, )?FULL\)", log)
    tokens = 2 * sum(len(prompt) + steps - 1 for prompt in prompts)  # of two layers
    # vLLM itself attends to a step whose prompts are all within k, and 0.35 selects nothing there.
    unscored = 0 if compat.installed_version().startswith("0.26") else 2 * 1024
    assert tokens - unscored <= int(counts[0]) < 1.02 * tokens
    assert int(counts[0]) - 2 * 1024 <= int(counts[1]) <= int(counts[0])
    for phase, own, theirs, truth, without in zip(
        ("prefill", "decode"), *results, exact, dense, strict=True
    ):
        pairs = (own, theirs), (own, truth), (theirs, truth), (without, truth)
        apart, error, rounding, effect = (float((a - b).abs().mean()) for a, b in pairs)
        print(
            f"{phase}: from stock {apart:.4f}; from float32 {error:.4f}, "
            f"stock {rounding:.4f}, dense {effect:.4f}"
        )
        assert apart <= 1.25 * rounding
        assert error <= 1.25 * rounding
        assert 2 * rounding < effect
