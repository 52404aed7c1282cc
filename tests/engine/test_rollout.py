"""From a request log to a canary on a plain `vllm serve`."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM

from thresher.calibration.prompts import reading
from thresher.cli.main import main
from thresher.integrations.tokenizer import HubTokenizer
from thresher.integrations.vllm.client import Client
from thresher.policy import checkpoint
from thresher.policy.rule import Phase

TEMPLATE = (
    "{{ (tools or []) | tojson }}{% for m in messages %}[{{ m.role }}] {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def letters(size, seed):
    return bytes(token % 26 + 97 for token in tiny.tokens(size, seed)).decode()


def requests_of(chat):
    """Each request of a conversation repeats the ones before it."""
    function = {"name": "find", "arguments": json.dumps({"what": letters(9, chat)})}
    call = {"id": "a", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": letters(200, 1000)},
        {"role": "user", "content": [{"type": "text", "text": letters(500, 100 + chat)}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": letters(900, 200 + chat)},
        {"role": "assistant", "content": letters(200, 300 + chat)},
        {"role": "user", "content": letters(200, 400 + chat)},
    ]
    return [{"model": "m", "messages": messages[:end], "tools": TOOLS} for end in (2, 4, 6)]


@pytest.mark.parametrize(
    "vllm", ["0.26.0", pytest.param("0.35.0", marks=pytest.mark.slow)], indirect=True
)
def test_from_a_log_to_a_canary(vllm, model_folder, tmp_path, capsys):
    """The server's model is a sibling of the calibrated one, which one start then warns of."""
    log, out, config = (tmp_path / name for name in ("log.jsonl", "model.json", "vllm.yaml"))
    log.write_text("\n".join(json.dumps(own) for chat in range(6) for own in requests_of(chat)))
    config.write_text(yaml.safe_dump({"chat-template": TEMPLATE, "max-model-len": 2048, "seed": 1}))
    flags = "--prompts-file", log, "--out", out, "--texts", 2, "--decode-tokens", 32
    flags += "--config", config, "--no-sweep", "--predict"
    result = vllm.thresher("calibrate", "--model", model_folder, *flags)
    record, speed = checkpoint.load(out).record, result["expected_speed"]
    assert record.provenance.texts == "log.jsonl"
    assert json.dumps(speed) == json.dumps(record.speed.to_json())
    assert [gain["length"] for gain in speed["first_token"]] == [1024, 2048]
    batches = [(gain["length"], gain["requests"]) for gain in speed["output_token"]]
    assert batches == [(1024, 1), (1024, 8), (2048, 1), (2048, 8)]  # the cache holds no 32

    sibling = shutil.copytree(model_folder, tmp_path / "sibling")
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    model.lm_head.weight.data *= 1.01
    model.save_pretrained(sibling)
    flags = "--config", config, "--enable-prefix-caching", *vllm.server_flags()
    with vllm.plain_server(sibling, *flags, THRESHER=str(out)) as server:
        server.wait()
        (warning,) = re.findall("beyond its calibration: (.*)", server.log)
        assert f"with the fingerprint {record.provenance.setup.weights}, not" in warning

        client, chat = Client(server.url), reading.read(log).entries[-2].prompt
        prompt = client.encode_prompt(chat)
        assert prompt == HubTokenizer(str(sibling), chat_template=TEMPLATE).encode_prompt(chat)
        with ThreadPoolExecutor(2) as pool:
            both = pool.map(lambda side: client.answer(prompt, 8, "a", dense=side), (True, False))
        with torch.no_grad():
            dense, sparse = both
            ids = torch.tensor([prompt + [token.id for token in dense[:-1]]])
            stock = model(ids).logits[0, len(prompt) - 1 :].log_softmax(-1)
        assert [token.id for token in dense] == stock.argmax(-1).tolist()
        errors = [
            max(abs(p - stock[0, token]) for token, p in answer[0].log_probs.items())
            for answer in (dense, sparse)
        ]
        assert errors[0] < 1e-4 < errors[1]
        assert all(server.tiles(phase)[1] for phase in Phase)

        line = f"eval --url {server.url} --prompts-file {log} --calibration {out} --check --json"
        line += " --texts 2 --decode-tokens 16"
        capsys.readouterr()
        assert main(line.split()) == 0
        (row,) = json.loads(capsys.readouterr().out)["quality"]
        assert (row["length"], row["texts"]) == (2048 - 16, 2)
        assert min(row["prefill_sparsity"], row["decode_sparsity"]) > 0.1
        assert min(row["first_token"]["ms"], row["output_token"]["dense_ms"]) > 0
        assert main([*line.split(), "--max-kl", str(row["kl"] / 4)]) == 1
        assert "over the budget" in capsys.readouterr().err
