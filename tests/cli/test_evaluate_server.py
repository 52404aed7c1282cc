"""`eval --url` against a small server of known distributions. tests/engine has the real one."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tiny

from thresher.calibration import live
from thresher.calibration.repeats import sample_hashes
from thresher.cli.main import main
from thresher.policy.provenance import Provenance, Setup

DENSE, PARTED = (0.6, 0.3, 0.1), (0.4, 0.5, 0.1)
PARTED_KL = 0.6 * math.log(0.6 / 0.4) + 0.3 * math.log(0.3 / 0.5)


class Handler(BaseHTTPRequestHandler):
    """Its sparse side prefers another token at every tenth position."""

    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        own = self.server
        if self.path == "/metrics":
            counts = {"seen": 4 * own.sparse_requests, "skipped": 3 * own.sparse_requests}
            line = 'thresher_tiles_{}_total{{engine="0",phase="prefill"}} {}\n'
            return self.reply("".join(line.format(*pair) for pair in counts.items() if own.ours))
        if self.headers["Authorization"] != own.authorization:
            return self.reply({"error": "Unauthorized"}, 401)
        self.reply(own.models)

    def do_POST(self):
        own, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.reply({"tokens": list(body["prompt"].encode()), "max_model_len": 2048})
        own.prompts.append(body["prompt"])
        sparse = body["vllm_xargs"] == {"thresher": "sparse"} and not own.switched
        own.sparse_requests += sparse
        events, start = [], len(body["prompt"])
        for position in range(start, start + body["max_tokens"]):
            shares = PARTED if sparse and position % 10 == 0 else DENSE
            listed = {f"token_id:{token}": math.log(p) for token, p in enumerate(shares)}
            logprobs = {"tokens": [max(listed, key=listed.get)], "top_logprobs": [listed]}
            events.append(json.dumps({"choices": [{"logprobs": logprobs}]}))
        self.reply("".join(f"data: {event}\n\n" for event in [*events, own.ending]))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    lines = (bytes(t % 26 + 97 for t in tiny.tokens(n, n)) for n in (3000, 1500, 700, 20))
    (tmp_path / "own.txt").write_bytes(b"\n".join(lines))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url = f"http://127.0.0.1:{own.server_port}"
        own.models = {"data": [{"id": "served", "root": "made/up"}]}
        own.ours, own.switched, own.authorization, own.ending = True, False, None, "[DONE]"
        own.sparse_requests, own.prompts = 0, []
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield own
        own.shutdown()


def evaluate(server, flags):
    return main(["eval", "--url", f"{server.url}/v1/", "--decode-tokens", "40", *flags.split()])


def test_kl_follows_the_dense_answer_past_each_parting(server, capsys):
    assert evaluate(server, "made/up --prompts-file own.txt --json") == 0
    result = json.loads(capsys.readouterr().out)
    short, long = result["quality"]
    assert (result["model"], short["length"], long["length"]) == ("served", 700, 2048 - 40)
    assert (long["texts"], long["answer_tokens"], long["same_answers"]) == (2, 80, 0)
    assert (long["kl"], long["top1_agreement"]) == pytest.approx((PARTED_KL / 10, 0.9))
    assert (long["prefill_sparsity"], long["over_budget"]) == (0.75, [])
    assert {token for prompt in server.prompts for token in prompt if token < 97} == {0}

    assert evaluate(server, "--prompts-file own.txt --max-kl 0.0095 --check") == 0
    assert evaluate(server, "--prompts-file own.txt --max-kl 0.008 --check --lengths 1K") == 1
    out, err = capsys.readouterr()
    assert out.count("over budget") == 1
    assert err.endswith("thresher: KL is over the budget of 0.008 at 984 tokens\n")


def test_built_in_texts_and_a_calibrations_budget(server, calibration_file, tmp_path, capsys):
    document = json.loads(calibration_file.read_text()) | {"goal": {"max_kl": 0.005}}
    seen = list((tmp_path / "own.txt").read_bytes().split()[0])
    document["verified_on"] = Provenance(Setup(), "own", sample_hashes([seen])).to_json()
    (tmp_path / "a.json").write_text(json.dumps(document))
    for flags, expected in {
        "--texts 2": [(984, 2), (2008, 2)],
        "--prompts-file own.txt": [(700, 1), (1500, 1)],
    }.items():
        capsys.readouterr()
        assert evaluate(server, f"--calibration a.json --check --json {flags}") == 1
        rows = json.loads(capsys.readouterr().out)["quality"]
        assert [(row["length"], row["texts"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ({"ours": False}, "", "start it with THRESHER"),
        ({"switched": True}, "--check", "nothing was skipped"),
        ({"authorization": "Bearer a"}, "--api-key b", "answered 401: pass its --api-key"),
        ({"authorization": "Bearer a"}, "--api-key a --model other", "serves served, and not"),
        ({"models": "<html>"}, "", "does not answer as vLLM does"),
        ({"ending": '{"error": {"message": "It died"}}'}, "", "failed: It died"),
        ({"ending": ""}, "", "broke off"),
        ({}, "--lengths 4K", "takes 2048 tokens"),
        ({}, "--lengths 520", "too short"),
        ({}, "--decode-tokens 0", "1 or more"),
        ({}, "-tp 2", "leave out --tensor-parallel-size"),
        ({}, "--revision main", "leave out --revision"),
        ({}, "--url file:///etc", "such as http://"),
    ],
)
def test_trouble_ends_with_one_line(state, flags, message, server, capsys):
    vars(server).update(state)
    assert evaluate(server, f"--prompts-file own.txt {flags}") == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("thresher: ")
    assert message in last


def test_a_server_that_has_stopped_gets_one_line(server, capsys):
    server.shutdown()
    server.server_close()
    assert evaluate(server, "") == 1
    assert capsys.readouterr().err.startswith(f"thresher: no answer from {server.url}/v1/models")


@pytest.mark.parametrize("seed", range(3))
def test_kl_over_listed_tokens_is_a_close_lower_bound(seed):
    rng = np.random.default_rng(seed)
    logits = -2 * np.log(np.arange(1, 1001))
    p, q = (x - np.logaddexp.reduce(x) for x in (logits, logits + rng.normal(0, 0.3, 1000)))
    listed = ({int(token): own[token] for token in np.argsort(-own)[:20]} for own in (p, q))
    whole = np.exp(p) @ (p - q)
    assert 0.7 * whole < live.listed_kl(*listed) <= whole


def test_times_are_those_of_the_first_uncached_answers():
    class Clocked:
        def tiles(self):
            return {"prefill": (0, 0), "decode": (0, 0)}

        def answer(self, prompt, max_tokens, salt, *, dense):
            first, step = (len(prompt), 6) if dense else (len(prompt) / 2, 2)
            return [live.Token(0, {0: 0.0}, first + step * n) for n in range(max_tokens)]

    row = live.compare(Clocked(), [[0] * 100, [0] * 300, [0] * 5000], 8)
    assert row.first_token == {"ms": 150, "dense_ms": 300, "speedup": 2}
    assert row.output_token == {"ms": 2, "dense_ms": 6, "speedup": 3}
    assert (row.kl, row.same_answers) == (0, 3)
