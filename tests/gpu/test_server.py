"""`thresher serve` on a GPU, with granite-4.0-350m under vLLM's default CUDA graphs.

THRESHER_TEST_MODEL names a local copy of the model, and THRESHER_TEST_CALIBRATION a calibration
of it at 32K; without that, one is made. The tests print their figures; see them with `-rP`.
"""

import asyncio
import json
import math
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch
from gpu import check_canary

import thresher
from thresher.bench.server import Server
from thresher.calibration.quizzes import set_quizzes
from thresher.calibration.texts import Split, builtin_texts
from thresher.cli.main import main
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.serve import with_graphs
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.rule import Phase

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
MODEL = os.environ.get("THRESHER_TEST_MODEL", "ibm-granite/granite-4.0-350m")
THRESHER = sys.executable, "-m", "thresher"
NGRAM = json.dumps(
    {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
)


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = os.environ.get("THRESHER_TEST_CALIBRATION")
    if path is None:
        path = str(tmp_path_factory.mktemp("granite") / "calibration.json")
        subprocess.run(
            [*THRESHER, "calibrate", MODEL, "--max-kl", "0.015", "--out", path], check=True
        )
    return path


@pytest.fixture(scope="module")
def tokenizer():
    from thresher.integrations.tokenizer import HubTokenizer

    return HubTokenizer(MODEL)


@pytest.fixture(scope="module")
def texts(tokenizer):
    return builtin_texts(tokenizer, Split.EVALUATION, 32700, 6)


def server(calibration, *flags, cache_bytes=4 << 30, model=MODEL, race=False, **variables):
    """Without a race, what is skipped does not depend on the GPU's speed."""
    start = compat.SERVE_COMMAND if calibration is None else (*THRESHER, "serve")
    own = () if calibration is None else ("--calibration", calibration, *["--no-race"] * (not race))
    memory = "--kv-cache-memory-bytes", str(cache_bytes), "--gpu-memory-utilization", "0.1"
    return Server(
        [*start, model, *own, *memory, "--max-num-seqs", "64", *flags], os.environ | variables
    )


def metric(running, name):
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)", running.get("/metrics"), re.M)))


def gpu_mebibytes(running):
    pids = {child.pid for child in psutil.Process(running.process.pid).children(recursive=True)}
    query = "nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(used) for pid, used in rows if int(pid) in pids)


def probe(running, method):
    with running.post("/collective_rpc", {"method": method}) as reply:
        return json.load(reply)["results"][0]


async def wave(url, texts, seed):
    """64 requests at once. Half share prefixes, and every eighth is dropped as it streams."""
    from openai import AsyncOpenAI

    client, rng = (
        AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
        random.Random(seed),
    )

    async def ask(number, prompt):
        stream = await client.completions.create(
            model=MODEL,
            prompt=prompt,
            max_tokens=400,
            logprobs=1,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        logprobs = []
        async for event in stream:
            logprobs += event.choices[0].logprobs.token_logprobs
            if number % 8 == 7 and len(logprobs) > 5:
                return await stream.close()
        assert len(logprobs) == 400
        assert all(math.isfinite(value) and value > -100 for value in logprobs)

    prompts = []
    for number in range(64):
        start = 0 if number % 2 else rng.randrange(1, 2000)
        # Just short of a page's end, so that every request needs another page as it decodes.
        length = rng.choice([1, 1, 2, 3, 5, 9, 17, 29]) * 1040 - rng.randrange(10, 300)
        prompts.append(texts[number % 3][start : start + length])
    async with client:
        await asyncio.gather(*(ask(*entry) for entry in enumerate(prompts)))


def crowded_server(calibration):
    """Its cache holds under two long prompts. Stock vLLM gets the graphs that ours adds."""
    flags = ["--enable-prefix-caching", "--worker-extension-cls", "worker_probe.Probe"]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1"}
    flags = with_graphs(load_config(MODEL), flags)
    return server(calibration, *flags, cache_bytes=3 << 29, race=True, **variables)


@pytest.fixture(scope="module")
def crowded_stock():
    with crowded_server(None) as running:
        yield running


@pytest.fixture(scope="module")
def crowded(calibration, crowded_stock):
    """The two start side by side."""
    with crowded_server(calibration) as running:
        running.wait()
        assert "layers skip tiles" in running.log
        assert "could not prewarm" not in running.log
        assert re.search(r"Capturing CUDA graphs \((decode, )?FULL\)", running.log)
        assert running.tiles(Phase.PREFILL) == running.tiles(Phase.DECODE) == (0, 0)
        yield running


def test_the_server_skips_what_was_predicted(crowded, calibration, tokenizer):
    before = [crowded.tiles(phase) for phase in Phase]
    for text in builtin_texts(tokenizer, Split.HELD_OUT, 32768, 6):
        for length in range(26500, 32700, 1500):
            crowded.complete(
                prompt=text[:length], max_tokens=32, temperature=1, seed=0, **check_canary.SPARSE
            )
    seen, skipped = np.subtract([crowded.tiles(phase) for phase in Phase], before).T
    row = checkpoint.load(Path(calibration)).record.quality[-1]
    predicted = row.prefill_sparsity, row.decode_sparsity
    print(f"served {skipped / seen}, predicted {predicted}")
    assert skipped / seen == pytest.approx(predicted, abs=0.02)


def test_a_dense_request_equals_stock_under_graphs(crowded, crowded_stock):
    crowded_stock.wait()
    check_canary.check(crowded.url, crowded_stock.url, tokens=16000)


def test_graphs_run_only_the_kernels_that_have_requests(crowded, crowded_stock, texts):
    """Steps with none, all and some of their requests ours take turns in the same graph."""
    assert "wins a race on" in crowded.log
    assert int(probe(crowded, "pruned_instances")) > 0
    crowded_stock.wait()
    ours, stock = (check_canary.Client(running.url) for running in (crowded, crowded_stock))
    for lengths in (300, 900), (9000, 12000), (300, 12000), (700, 200):
        body = {"prompt": [text[:n] for text, n in zip(texts, lengths, strict=False)]}
        body |= {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "logprobs": 20}
        body |= {"return_tokens_as_token_ids": True} | check_canary.SPARSE
        before = crowded.tiles(Phase.DECODE)[1]
        choices = (client.json("/v1/completions", body)["choices"] for client in (stock, ours))
        for pair in zip(*choices, strict=True):
            steps = list(top_kl(*(choice["logprobs"] for choice in pair)))
            assert np.mean(steps) < 0.05, (lengths, steps)
        assert (crowded.tiles(Phase.DECODE)[1] > before) == (max(lengths) > 1000)


def test_the_warm_up_shows_the_host_s_pace(crowded):
    print(pace := probe(crowded, "pace"))
    assert 0.05 < pace["between_ms"] < 10
    assert all(cost > 0 for cost in pace["costs"].values())


def test_turns_of_unlike_sizes_repeat_their_launches(crowded, crowded_stock, texts):
    """The history is of whole pages, and each turn after it is padded to the same graph."""
    assert "As a step's only request" in crowded.log
    crowded_stock.wait()
    body = {"max_tokens": 8, "logprobs": 20, "return_tokens_as_token_ids": True}
    body |= {"cache_salt": "turns"} | check_canary.SPARSE
    steps, repeats = [], []
    for new in 0, 720, 601, 769, 920:
        prompt = texts[1][:20480] + texts[1][20480 + new : 20480 + 2 * new]
        replies = (s.complete(prompt=prompt, **body) for s in (crowded_stock, crowded))
        steps += top_kl(*(reply["choices"][0]["logprobs"] for reply in replies))
        repeats.append(int(probe(crowded, "repeated_calls")))
    print(f"KL {np.mean(steps):.4f}, repeated calls {repeats}")
    assert np.mean(steps) < 0.05
    assert min(np.diff(repeats[1:])) >= load_config(MODEL).attention.num_layers


def test_vllm_s_own_benchmark_is_faster_than_on_stock(crowded, crowded_stock, texts, tmp_path):
    """`vllm bench serve` is the client. The median leaves out each server's first request."""

    def first_token_ms(running, texts):
        prompts, result = tmp_path / "prompts.jsonl", tmp_path / "result.json"
        decoded = (running.post("/detokenize", {"tokens": text[:30000]}) for text in texts)
        prompts.write_text("".join(json.dumps(json.load(reply)) + "\n" for reply in decoded))
        flags = f"--base-url {running.url} --model {MODEL} --max-concurrency 1 --ignore-eos"
        flags += f" --dataset-name custom --dataset-path {prompts} --num-prompts {len(texts)}"
        flags += " --skip-chat-template --custom-output-len 32 --ready-check-timeout-sec 0"
        flags += f" --save-result --result-filename {result}"
        subprocess.run([*compat.SERVE_COMMAND[:-1], "bench", "serve", *flags.split()], check=True)
        report = json.loads(result.read_text())
        assert (report["completed"], report["total_output_tokens"]) == (len(texts), 32 * len(texts))
        return report["median_ttft_ms"]

    crowded_stock.wait()
    before = crowded.tiles(Phase.PREFILL)[1]
    ours, stock = (first_token_ms(running, texts[:5]) for running in (crowded, crowded_stock))
    print(f"median first token {ours:.0f} ms, stock {stock:.0f} ms")
    assert crowded.tiles(Phase.PREFILL)[1] > before
    assert ours < stock


def memory_after_waves(running, texts):
    """MiB in tensors, outside PyTorch and in its allocator's cache, after each wave."""
    running.wait()
    probe(running, "watch_segments")
    memory = []
    for seed in range(3):
        asyncio.run(wave(running.url, texts, seed))
        allocated, reserved = probe(running, "mebibytes")
        memory.append((allocated, gpu_mebibytes(running) - reserved, reserved - allocated))
    return np.transpose(memory)


def test_a_crowded_server_stays_sound(crowded, crowded_stock, texts):
    """After the first wave nothing more is held, by tensors or outside PyTorch. The allocator's
    cache grows whenever FlashAttention's scratch reaches a new size, in stock vLLM too. None of
    that growth may come from our code, and it must stay within stock's."""
    with ThreadPoolExecutor() as pool:
        measured = pool.map(memory_after_waves, (crowded, crowded_stock), (texts, texts))
        (tensors, outside, cached), (*_, stock_cached) = measured
    callers = probe(crowded, "segment_callers")
    print(f"MiB in tensors {tensors}, outside {outside}, cached {cached}, stock {stock_cached}")
    print(f"new segments were for {sorted(set(callers))}")
    preemptions = metric(crowded, "vllm:num_preemptions_total")
    hits = metric(crowded, "vllm:prefix_cache_hits_total")
    print(f"preemptions {preemptions}, cached tokens {hits}")
    assert preemptions > 0
    assert hits > 0
    assert not re.search(r"ERROR|Traceback", crowded.log)
    assert 0 < tensors[-1] <= tensors[0] + 1
    assert 0 < outside[-1] <= outside[1]
    assert callers and not [name for name in callers if name.startswith(thresher.__path__[0])]
    assert cached[-1] <= stock_cached[-1]


@pytest.mark.parametrize("rule", ["screened", "sampled"])
def test_it_skips_the_same_after_sleeping_and_shows_metrics_meanwhile(rule, model_folder, tmp_path):
    """Level 1 discards the cache's pool, and level 2 that of the weights too."""
    out = str(tmp_path / "calibration.json")
    flags = f"--rule {rule} --decode-screen int4 --target-sparse-ratio 0.6 --max-model-len 2048"
    flags += f" --texts 2 --decode-tokens 32 --engine transformers --out {out}"
    assert main(["calibrate", str(model_folder), *flags.split()]) == 0
    options = {"model": str(model_folder), "cache_bytes": 1 << 28, "VLLM_SERVER_DEV_MODE": "1"}
    with server(out, "--enable-sleep-mode", "--dtype", "bfloat16", **options) as running:
        running.wait()

        def ask():
            before = [running.tiles(phase) for phase in Phase]
            reply = running.complete(prompt=tiny.tokens(3000), max_tokens=20, return_token_ids=True)
            tiles = np.subtract([running.tiles(phase) for phase in Phase], before)
            return reply["choices"][0]["token_ids"], tiles.tolist()

        expected = ask()
        assert all(skipped > 0.2 * seen > 0 for seen, skipped in expected[1])
        for level in 1, 2:
            counted = running.tiles(Phase.DECODE)
            running.post(f"/sleep?level={level}").close()
            assert json.loads(running.get("/is_sleeping"))["is_sleeping"]
            assert running.tiles(Phase.DECODE) == counted
            running.post("/wake_up").close()
            if level == 2:
                running.post("/collective_rpc", {"method": "reload_weights"}).close()
            assert ask() == expected
        assert not re.search(r"ERROR|Traceback", running.log)


def top_kl(stock, ours):
    """Per step until the two part ways: KL over the likely tokens, the rest lumped together."""
    for token, other, p, q in zip(
        *(c[k] for k in ("tokens", "top_logprobs") for c in (stock, ours)), strict=True
    ):
        shared = np.exp([[p[name], q[name]] for name in p.keys() & q.keys()]).reshape(-1, 2)
        both = np.vstack([shared, np.maximum(1 - shared.sum(0), 1e-6)])
        yield float((both[:, 0] * np.log(both[:, 0] / both[:, 1])).sum())
        if token != other:
            return


def answers(running, texts, tokenizer):
    """How many of 48 questions are answered, and the likely tokens of 48 continuations."""
    hits = 0
    for quiz in set_quizzes(["single_key"], 48, texts, 32000, tokenizer):
        tree = quiz.tree
        asked = [tree.trunk + branch.tokens for branch in tree.branches]
        replies = running.complete(prompt=asked, max_tokens=32, ignore_eos=False)["choices"]
        for item, reply in zip(quiz.items, replies, strict=True):
            hits += sum(check(reply["text"]) for check in item.puzzle.checks)
    prompts = [text[:length] for text in texts for length in range(18000, 32001, 2000)]
    reply = running.complete(
        prompt=prompts, max_tokens=24, logprobs=20, return_tokens_as_token_ids=True
    )
    return hits, [choice["logprobs"] for choice in reply["choices"]]


@pytest.mark.parametrize("setting", ["fp8", "ngram"])
def test_quality_beside_stock_vllm_with_the_same_setting(setting, calibration, texts, tokenizer):
    """FP8 rounding moves logits by itself, so both are measured from stock vLLM without it."""
    flags = ("--kv-cache-dtype", "fp8") if setting == "fp8" else ("--speculative-config", NGRAM)
    with ExitStack() as stack:
        ours, stock = (stack.enter_context(server(c, *flags)) for c in (calibration, None))
        exact = stack.enter_context(server(None)) if setting == "fp8" else stock
        results = {}
        for running in dict.fromkeys((ours, stock, exact)):
            running.wait()
            results[running] = answers(running, texts, tokenizer)
        tiles = {phase: ours.tiles(phase) for phase in Phase}
        accepted = metric(ours, "vllm:spec_decode_num_accepted_tokens_total")
        assert "could not prewarm" not in ours.log

    def kl(running):
        pairs = zip(results[exact][1], results[running][1], strict=True)
        return np.mean([step for pair in pairs for step in top_kl(*pair)])

    recall, stock_recall = results[ours][0], results[stock][0]
    print(
        f"recall {recall}, stock {stock_recall}; KL {kl(ours):.4f}, stock {kl(stock):.4f}; {tiles}"
    )
    assert tiles[Phase.PREFILL][1] > 0.7 * tiles[Phase.PREFILL][0]
    if setting == "ngram":
        assert accepted > 0
        assert tiles[Phase.DECODE][1] > 0.5 * tiles[Phase.DECODE][0]
    assert stock_recall >= 24
    assert recall >= stock_recall - 3
    assert kl(ours) <= kl(stock) + checkpoint.load(Path(calibration)).record.goal.max_kl


@pytest.mark.parametrize(
    ("kind", "layout", "beneath"),
    [
        ("llama", "HND", "FLASH_ATTN"),
        ("gemma2", "NHD", "FLASH_ATTN"),
        ("llama", "NHD", "TRITON_ATTN"),
    ],
)
def test_other_models_give_transformers_log_probabilities(
    kind, layout, beneath, calibration_file, tmp_path
):
    """Llama gets vLLM's other runner. Gemma 2 has a soft cap and windows, and `blasst` here."""
    settings = {"attn_logit_softcapping": 5.0, "sliding_window": 128} if kind == "gemma2" else {}
    model = tiny.make_model(kind, **settings).bfloat16()
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    if kind == "gemma2":
        calibration_file = tmp_path / "modelopt.json"
        calibration_file.write_text('{"algorithm": "skip_softmax", "threshold_scale_factor": 1}')
    prompts = [tiny.tokens(length, length) for length in (2500, 30, 3100, 700, 2049)]
    options = {"model": str(tmp_path), "cache_bytes": 1 << 28, "VLLM_KV_CACHE_LAYOUT": layout}
    with server(str(calibration_file), "--attention-backend", beneath, **options) as running:
        running.wait()
        assert f"runs on vLLM's {beneath}." in running.log
        reply = running.complete(prompt=prompts, max_tokens=20, logprobs=0, return_token_ids=True)
        assert all(running.tiles(phase)[0] > 0 for phase in Phase)
        assert "could not prewarm" not in running.log
        if kind == "llama":
            check_canary.check(running.url, prompt=prompts[2])
    model.float().set_attn_implementation("eager")
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        expected = tiny.logprobs(model, prompt + choice["token_ids"])[-20:]
        assert (expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean() < 0.1
