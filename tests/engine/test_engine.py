import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from urllib.error import HTTPError

import numpy as np
import pytest
import tiny
import torch
from gpu import check_canary
from transformers import AutoModelForCausalLM

import thresher
from thresher.bench import serving
from thresher.bench.server import Server
from thresher.cli.main import main
from thresher.policy import checkpoint
from thresher.policy.rule import Phase

CALIBRATE = "--max_model_len", 2048, "--texts", 2, "--decode_tokens", 32
ONE_CHUNK = {"max_num_batched_tokens": 2048}
"""As in transformers. The sampled rule keeps a chunk's end dense, which is much of a short one."""


def greedy(folder, prompt, count):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, min_new_tokens=count)
    return ids[0, len(prompt) :].tolist()


def served_tokens(server, prompt, count=8, **fields):
    answer = server.complete(prompt=prompt, max_tokens=count, return_token_ids=True, **fields)
    return answer["choices"][0]["token_ids"]


def assert_same_curves(path, expected_path):
    """vLLM's chunks cut blocks elsewhere, so the two agree closely but not exactly."""
    for band, expected in zip(
        *(checkpoint.load(p).bands for p in (path, expected_path)), strict=True
    ):
        for phase in Phase:
            curve, other = band.curves[phase], expected.curves[phase]
            sparsity = 0.8 * other.reach
            assert curve.sparsity_at(other.error_at(sparsity)) == pytest.approx(sparsity, abs=0.04)
            difference = curve.thresholds_at(sparsity) - other.thresholds_at(sparsity)
            assert np.median(np.abs(difference)) <= 1


def test_calibrates_and_serves(vllm, model_folder, sampled_file, tmp_path):
    out = tmp_path / "calibration.json"
    result = vllm.thresher("calibrate", model_folder, "--out", out, *CALIBRATE, **ONE_CHUNK)
    predicted = result["quality"][-1]
    assert 0 < predicted["answer_kl"] <= predicted["kl"] <= 0.01
    assert predicted["prefill_sparsity"] > 0.2
    assert_same_curves(out, sampled_file)

    document = json.loads(out.read_text())
    own, document["verified_on"]["weights"] = document["verified_on"]["weights"], "0123"
    out.write_text(json.dumps(document))
    flags = *vllm.server_flags(**ONE_CHUNK), "--enable-prefix-caching"
    with vllm.plain_server(model_folder, *flags, THRESHER=str(out)) as server:
        server.wait()
        assert "2 layers skip tiles" in server.log
        assert re.findall("beyond its calibration: it was verified (.*)", server.log) == [
            f"with weights with the fingerprint 0123, not {own}.",
            "up to 2048 tokens, not 4096.",
        ]
        short = tiny.tokens(100)
        expected = greedy(model_folder, short, 8)
        assert served_tokens(server, short) == expected
        assert server.tiles(Phase.PREFILL) == server.tiles(Phase.DECODE) == (0, 0)

        # Short and long requests share steps, and the short ones must not notice.
        prompts = [tiny.tokens(2000), short, tiny.tokens(2010, seed=1), short]
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda prompt: served_tokens(server, prompt), prompts))
        assert answers[1] == answers[3] == expected
        prefill, decode = (skipped / seen for seen, skipped in map(server.tiles, Phase))
        model = AutoModelForCausalLM.from_pretrained(model_folder)
        stats = thresher.use_calibration(model, out)
        for prompt in prompts[::2]:
            model.generate(torch.tensor([prompt]), max_new_tokens=8, min_new_tokens=8)
        assert decode == pytest.approx(stats.sparsity_of("decode"), abs=0.03)
        assert decode == pytest.approx(predicted["decode_sparsity"], abs=0.1)  # on other texts
        # Calibration also ends a chunk at 1,024, whose last two blocks are 11% of all tiles,
        # and stops a quarter short of each length, where decode and the questions begin.
        assert 0 < prefill - predicted["prefill_sparsity"] < 0.16

        counts = check_canary.Client(server.url).counts()
        passed = sum(n for name, n in counts.items() if name.startswith("tokens_passed_through"))
        assert counts["tokens_taken"] + passed == 3 * 107 + 2007 + 2017
        assert counts["tokens_passed_through:short_context"] == passed >= 3 * 107
        labels = f'engine="0",model_name="{model_folder}"'
        for name in ("vllm:prompt_tokens_total", "thresher_tokens_taken_total"):
            assert f"{name}{{{labels}}}" in server.get("/metrics")

        tokens, _ = check_canary.check(server.url, prompt=prompts[0], rounding=1e-3)
        assert tokens == greedy(model_folder, prompts[0], len(tokens))
        with pytest.raises(HTTPError, match="400") as refusal:
            server.complete(prompt=short, vllm_xargs={"thresher": "dens"})
        assert b"vllm_xargs.thresher must be" in refusal.value.read()
        with pytest.raises(HTTPError, match="400"):
            server.post("/thresher", {"attention": "off"})


@pytest.mark.parametrize(
    ("vllm", "beneath"),
    [
        ("0.26.0", "FLASH_ATTN"),
        ("0.35.0", "FLASHINFER"),
        pytest.param("0.26.0", "FLASHINFER", marks=pytest.mark.slow),
        pytest.param("0.35.0", "FLASH_ATTN", marks=pytest.mark.slow),
    ],
    indirect=["vllm"],
)
def test_with_skipping_off_tokens_equal_transformers(vllm, beneath, tmp_path):
    """A threshold too small to skip anything still sends long requests through our kernels."""
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    settings = {"attn_logit_softcapping": None, "sliding_window": 64, "layer_types": kinds}
    folder = tiny.save_model(tmp_path, "gemma2", num_hidden_layers=3, **settings)
    config = json.loads((folder / "config.json").read_text())
    group = {"algorithm": "skip_softmax", "threshold_scale_factor": 1e-30, "ignore": ["layers.2"]}
    config["sparse_attention_config"] = {"config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(config))

    flags = *vllm.server_flags(), "--attention-backend", beneath
    with Server(vllm.command("serve", folder, *flags), vllm.environment) as server:
        server.wait()
        assert "1 layers skip tiles" in server.log
        assert "(sliding window): layers 0." in server.log
        assert "is off): layers 2." in server.log
        assert f"runs on vLLM's {beneath}." in server.log

        # Decode steps, dense chunks and ours meet in batches, in both orders.
        prompts = [tiny.tokens(length, length) for length in (40, 1111, 900, 300, 1000)]
        extras = [{"vllm_xargs": {"thresher": mode}} for mode in ("sparse", "dense")]
        with ThreadPoolExecutor(5) as pool:
            asked = zip(prompts, cycle(extras))
            answers = list(pool.map(lambda one: served_tokens(server, one[0], **one[1]), asked))
        assert answers == [greedy(folder, prompt, 8) for prompt in prompts]
        (prefill, skipped), (decode, skipped_too) = map(server.tiles, Phase)
        assert prefill > 0 == skipped == skipped_too
        assert (decode > 0) == (beneath == "FLASH_ATTN") == ("Decode skips" in server.log)


@pytest.mark.parametrize(
    "vllm", [pytest.param("0.26.0", marks=pytest.mark.slow), "0.35.0"], indirect=True
)
def test_a_server_that_barely_fits_starts_without_the_key_copy(vllm, model_folder, sampled_file):
    """Its API key also guards the switch."""
    page_bytes = 2 * 32 * 2 * 2 * 64 * 4
    flags = vllm.server_flags(kv_cache_memory_bytes=66 * page_bytes, max_model_len=2048)
    variables = {"THRESHER": str(sampled_file), "VLLM_API_KEY": "key"}
    with vllm.plain_server(model_folder, *flags, **variables) as server:
        server.wait()
        assert "keeps no key copy with a cache that would then not hold" in server.log
        assert "KV cache size: 2,112 tokens" in server.log
        assert server.log.count("layers skip tiles") == 1
        with pytest.raises(HTTPError, match="401"):
            server.post("/thresher", {"attention": "dense"})
        client = check_canary.Client(server.url, "key")
        assert client.json("/thresher") == {"attention": "sparse"}
        _, counts = client.counted(tiny.tokens(2000))
        assert counts["tiles_skipped:prefill"] > 0


@pytest.mark.parametrize(("seconds", "reason"), [(0, "taken"), (1, "short_chunk")])
def test_a_host_that_is_slow_in_the_warm_up_leaves_a_chunk_dense(
    vllm, model_folder, sampled_file, seconds, reason
):
    settings = json.dumps(vllm.settings | {"max_num_batched_tokens": 2048, "max_model_len": 2048})
    script = Path(__file__).with_name("vllm_pace.py")
    printed = vllm.output_of(script, model_folder, settings, seconds, THRESHER=str(sampled_file))
    assert f'"{reason}": 2000' in printed
    between_ms = float(re.search(r"takes (\S+) ms between layers", printed)[1])
    assert 1000 * seconds < between_ms < 1000 * seconds + 200


@pytest.mark.parametrize(
    ("vllm", "parallel"),
    [
        ("0.26.0", "--pipeline_parallel_size"),  # on a CPU, 0.35's own pipeline hangs in decode
        ("0.35.0", "--tensor_parallel_size"),
        pytest.param("0.26.0", "--tensor_parallel_size", marks=pytest.mark.slow),
    ],
    indirect=["vllm"],
)
def test_two_ranks_find_the_same_curves(vllm, parallel, model_folder, sampled_file, tmp_path):
    out = tmp_path / "calibration.json"
    flags = parallel, 2, "--attention_backend", "FLASHINFER"
    result = vllm.thresher("calibrate", model_folder, "--out", out, *CALIBRATE, *flags, **ONE_CHUNK)
    assert result["quality"][-1]["kl"] <= 0.01
    assert_same_curves(out, sampled_file)


@pytest.mark.parametrize(
    "vllm", ["0.26.0", pytest.param("0.35.0", marks=pytest.mark.slow)], indirect=True
)
def test_its_transformers_backend_finds_the_same_curves_in_chunks(
    vllm, model_folder, calibration_file, tmp_path
):
    """Its attention layers need not be submodules of the model."""
    flags = "--out", tmp_path / "calibration.json", "--rule", "screened", *CALIBRATE
    vllm.thresher("calibrate", model_folder, *flags, model_impl="transformers")
    assert_same_curves(tmp_path / "calibration.json", calibration_file)


def test_evaluates_as_transformers_does(vllm, model_folder, calibration_file):
    flags = "--calibration", calibration_file, "--lengths", 2048, "--questions", 8
    (row,) = vllm.thresher("eval", model_folder, *flags)["quality"]
    verified = checkpoint.load(calibration_file).record.quality[-1]
    assert row["prefill_sparsity"] == pytest.approx(verified.prefill_sparsity, abs=0.03)
    assert 0 < row["kl"] < 0.015
    assert row["tasks"]["single_key"]["questions"] == 8
    assert row["floor"]["kl"] < 1e-5 < row["answer_kl"]


@pytest.mark.parametrize(
    "vllm", [pytest.param("0.26.0", marks=pytest.mark.slow), "0.35.0"], indirect=True
)
def test_two_ranks_that_share_a_kv_head_serve_a_one_rank_calibration(vllm, tmp_path):
    folder, out = tiny.save_model(tmp_path, num_key_value_heads=1), tmp_path / "calibration.json"
    flags = *CALIBRATE, "--target-sparse-ratio", 0.5, "--engine", "transformers", "--out", out
    assert main(["calibrate", *map(str, (folder, *flags))]) == 0
    model, prompt = AutoModelForCausalLM.from_pretrained(folder), tiny.tokens(1536)
    stats = thresher.use_calibration(model, out)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=1)[0, -1:].tolist()

    flags = *vllm.server_flags(), "--max_num_batched_tokens", 2048, "-tp", 2
    with Server(
        vllm.command("serve", folder, "--calibration", out, *flags), vllm.environment
    ) as server:
        server.wait()
        assert served_tokens(server, prompt, 1) == expected
        assert server.tiles(Phase.PREFILL) == pytest.approx(stats.tiles("prefill"), abs=2)


def test_the_keys_copy_follows_shared_and_reused_pages(
    vllm, model_folder, calibration_file, tmp_path
):
    """The cache holds two prompts, so pages are reused. A stale copy would skip other tiles."""
    document = json.loads(calibration_file.read_text())
    for band in document["bands"]:  # a cached prefix would cut prefill's blocks elsewhere
        band["prefill"]["sparsity"] = 0
    exact, copied = tmp_path / "exact.json", tmp_path / "int4.json"
    exact.write_text(json.dumps(document))
    document["rule"]["decode_screen"] = "int4"
    copied.write_text(json.dumps(document))
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    stats, page_bytes = thresher.use_calibration(model, copied), 2 * 32 * 2 * (2 * 64 * 4 + 36)
    flags = "--max_num_batched_tokens", 2048, "--max_model_len", 2048, "--enable-prefix-caching"
    flags = *vllm.server_flags(), *flags, "--kv_cache_memory_bytes", 128 * page_bytes
    command = vllm.command(
        "serve", model_folder, "--calibration", exact, "--decode-screen", "int4", *flags
    )
    with Server(command, vllm.environment) as server:
        server.wait()
        assert "KV cache size: 4,096 tokens" in server.log
        for seed in (0, 0, 1, 2, 0):
            prompt, before = tiny.tokens(1792, seed), server.tiles(Phase.DECODE)
            stats.reset()
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, min_new_tokens=6)
            reply = server.complete(
                prompt=prompt, max_tokens=6, return_token_ids=True, cache_salt="a"
            )
            assert reply["choices"][0]["token_ids"] == expected[0, -6:].tolist()
            tiles = np.subtract(server.tiles(Phase.DECODE), before)
            assert tiles == pytest.approx(stats.tiles("decode"), abs=8)
            assert tiles[1] > 200
        hits = re.findall(r"^vllm:prefix_cache_hits_total{.*} (\d+)", server.get("/metrics"), re.M)
        assert 1760 <= int(hits[0]) < 2 * 1760  # the last prompt's pages had partly been reused


@pytest.mark.parametrize("vllm", ["0.26.0"], indirect=True)
def test_every_serving_case_is_timed(vllm, model_folder, sampled_file, monkeypatch):
    """One server stands on both sides."""
    small = {"DECODE_TOKENS": 48, "SHORT_REQUESTS": 2, "SHORT_OUTPUT": 2, "MEDIUM_PROMPT": 1024}
    small |= {"NEXT_TURNS": (64, 256), "MIXED_REQUESTS": 4, "MIXED_OUTPUT": 2}
    small["SHORTEST_HISTORY"] = 768
    for name, value in small.items():
        monkeypatch.setattr(serving, name, value)
    flags = "--calibration", sampled_file, *vllm.server_flags(), "--enable-prefix-caching"
    with Server(vllm.command("serve", model_folder, *flags), vllm.environment) as server:
        server.wait()
        given = server, server, [tiny.tokens(2000)], 2, lambda r, _: r
        rows = serving.bench_serving(*given, seconds=0)
        first, output, short, medium, alone, short_alone, turn, longer_turn, mixed = rows
        monkeypatch.setattr(serving, "MOST_TURNS", 6)
        assert [row.case for row in serving.bench_serving(*given, ["short"])] == [short.case]
        longer, _ = serving.bench_serving(*given, ["first-token"], 3600)
        assert 5 * longer.tiles_seen == 6 * first.tiles_seen
        with pytest.raises(HTTPError) as refusal:
            server.complete(prompt=[1], max_tokens=-1)
        assert "max_tokens" in server.cause_of(refusal.value)
    assert min(row.sparsity for row in (first, output, medium, alone, mixed)) > 0.1
    assert short.tiles_seen == short_alone.tiles_seen == 0
    assert 0 < turn.tiles_seen < longer_turn.tiles_seen < first.tiles_seen / 2  # history is cached


@pytest.mark.parametrize("vllm", ["0.26.0"], indirect=True)
def test_bench_starts_both_servers_anew(vllm, model_folder, sampled_file):
    flags = "--serve --case first-token --length 1500 --seconds 0 --starts 2"
    servers = f"--vllm-flags={shlex.join(vllm.server_flags())}"
    own = "--calibration", sampled_file, servers, *flags.split()
    (row,) = vllm.json_of("bench", model_folder, *own)["results"]
    low, high = sorted(start["peer_ms"] / start["ms"] for start in row["starts"])
    assert low < row["speedup"] < high
    assert (row["case"], row["sparsity"] > 0.1) == ("first token, 1500 in", True)
