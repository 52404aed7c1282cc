"""`thresher serve` with a model whose layers share indexers, on one rank and on several."""

import copy
import json
import os
import re
from pathlib import Path

import pytest
import tiny
import torch
from gpu import vllm_plugins
from torch.overrides import TorchFunctionMode

from thresher.bench.server import Server
from thresher.dsa import caches

PROMPTS = [tiny.tokens(length, length) for length in (140, 1, 700, 37, 333)]
STEPS, LAYERS, INDEXERS, ROUNDINGS = 6, 4, 2, 16
TOKENS = sum(len(prompt) + STEPS - 1 for prompt in PROMPTS)
SHARDQ_FROM = "--attention-config", json.dumps({"sparse_mla_shard_q_min_tokens": 200})


class InFp8(TorchFunctionMode):
    """Rounds the indexer's queries and keys as vLLM does, and transformers does not."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and args[0].shape[-2:] == (32, 128):
            q, keys = (caches.quantise(vectors) for vectors in (args[0], args[1].mT))
            q, keys = (values.float() * scales[..., None] for values, scales in (q, keys))
            args = q, keys.mT
        return function(*args, **kwargs or {})


def rounded_otherwise(model, seed):
    """Its weights differ in the last bit. That now and then moves an FP8 number of an indexer by a
    step, which swaps the k-th key of many tokens."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weights in other.parameters():
        weights *= 1 + 1e-7 * torch.randn(weights.shape, generator=generator)
    return other


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Its folder, and from transformers the greedy tokens and all tokens' log-probabilities, of
    which there is a row for each way to round."""
    folder, texts = tmp_path_factory.mktemp("glm"), list(map(list, PROMPTS))
    model = tiny.save_glm(folder)
    with torch.no_grad(), InFp8():
        for tokens in texts:
            for _ in range(STEPS):
                tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        models = model, *(rounded_otherwise(model, seed) for seed in range(ROUNDINGS))
        values = [torch.cat([tiny.logprobs(each, tokens) for tokens in texts]) for each in models]
    return folder, [tokens[-STEPS:] for tokens in texts], torch.stack(values)


def serving(vllm, folder, tmp_path, *flags, **variables):
    vllm_plugins.declare(tmp_path, "cpu_dsa", general={"cpu_dsa": "register"})
    paths = vllm.environment["PYTHONPATH"] + os.pathsep + str(tmp_path)
    settings = vllm.server_flags(block_size=64, max_num_batched_tokens=256, max_num_seqs=8)
    command = vllm.command("serve", folder, *settings, *flags)
    return Server(command, vllm.environment | {"PYTHONPATH": paths} | variables)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("vllm", "ranks", "contexts", "interleave"),
    [
        ("0.35.0", 2, 1, 1),
        ("0.26.0", 2, 2, 4),
        *(slow("0.26.0", ranks, 1, 1) for ranks in (1, 2, 4)),
        *(slow("0.35.0", ranks, 1, 1) for ranks in (1, 4)),
        slow("0.26.0", 4, 4, 1),
        slow("0.26.0", 4, 2, 64),
        slow("0.35.0", 2, 2, 4),
        slow("0.35.0", 4, 4, 1),
        slow("0.35.0", 4, 2, 64),
    ],
    indirect=["vllm"],
)
def test_any_ranks_give_the_tokens_of_transformers(
    vllm, ranks, contexts, interleave, glm, tmp_path
):
    """Chunks share steps with decodes. In 0.35 the longer ones go by ShardQ, and the rest are
    dealt as in 0.26."""
    folder, answers, expected = glm
    flags = "-tp", ranks, "-dcp", contexts, "--cp-kv-cache-interleave-size", interleave
    flags += "--dcp-comm-backend", "ag_rs"  # the other way is written in Triton
    shardq = vllm.version == "0.35.0" and ranks > contexts == 1
    with serving(vllm, folder, tmp_path, *flags, *SHARDQ_FROM * shardq) as server:
        server.wait()
        settings = {"logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
        choices = server.complete(prompt=PROMPTS, max_tokens=STEPS, **settings)["choices"]
        counts = re.findall(r"^thresher_dsa_tokens_total{.*} (\d+)", server.get("/metrics"), re.M)
        log = server.log
    assert "Thresher serves DeepSeek Sparse Attention" in log
    assert "could not prewarm" not in log
    assert [choice["token_ids"] for choice in choices] == answers
    values = []
    for choice, prompt in zip(choices, PROMPTS, strict=True):
        pairs = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
        values += [entry[str(token)]["logprob"] for entry, token in pairs]
        values += choice["logprobs"]["token_logprobs"]
    errors = (torch.tensor(values) - expected).abs().amin(0)
    assert errors.quantile(0.98) < 1e-3  # the server may swap a key that no row has swapped

    selected, attended = int(counts[0]) / INDEXERS / TOKENS, int(counts[1]) / LAYERS / TOKENS
    if contexts == 1:  # a step too short to deal out is selected on every rank
        assert 1 <= selected <= 1 + 0.05 * (ranks - 1)
        assert attended < (1 + ranks) / 2 if shardq else attended == ranks


@pytest.mark.parametrize("vllm", [slow("0.26.0"), "0.35.0"], indirect=True)
def test_what_we_do_not_speed_up_keeps_vllm_s_choice(vllm, tmp_path):
    tiny.save_glm(tmp_path)
    printed = vllm.output_of(Path(__file__).with_name("dsa_choices.py"), tmp_path, timeout=300)
    assert json.loads(printed.splitlines()[-1]) == {
        "Hopper": "ours over FLASH_ATTN_MLA_SPARSE",
        "FP8": "ours over FLASHMLA_SPARSE",
        "float16": "FLASH_ATTN_MLA_SPARSE",
        "Blackwell": "FLASHMLA_SPARSE",
        "FlashInfer": "FLASHINFER_MLA_SPARSE",
        "NVFP4": "FLASHMLA_SPARSE",
        "Ampere": "ours over FLASHMLA_SPARSE",
        "Ampere in float16": "No valid attention backend",
        "refused on Hopper": "No valid attention backend",
    }
    assert printed.count("Thresher: DSA runs on vLLM's own kernels") == 4
