"""Checks the dense canary on a running server that has no other traffic.

    python tests/gpu/check_canary.py URL [STOCK_URL] [--tokens N]

STOCK_URL is stock vLLM with the same model and flags. The switch is left at sparse.
"""

import argparse
import json
import random
import re
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

DENSE, SPARSE = ({"vllm_xargs": {"thresher": mode}} for mode in ("dense", "sparse"))
NEW_TOKENS = 16
WORDS = "river stone market winter engine letter garden signal harbour candle meadow ladder"


class Client:
    def __init__(self, url, key="none"):
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self.url, self._opener = url.rstrip("/"), build_opener(ProxyHandler({}))

    def text(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, self._headers)
        with self._opener.open(request, timeout=300) as response:
            return response.read().decode()

    def json(self, path, body=None):
        return json.loads(self.text(path, body))

    def counts(self):
        """Each counter, by its name and any phase or reason."""
        counts = Counter()
        pattern = r"^(?:thresher_|vllm:)(\w+)_total{(.*)} (\S+)"
        for name, labels, value in re.findall(pattern, self.text("/metrics"), re.M):
            kinds = re.findall(r'(?:phase|reason)="(\w+)"', labels)
            counts[":".join([name, *kinds])] += int(float(value))
        return counts

    def answer(self, prompt, **fields):
        """Its tokens, and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "cache_salt": uuid.uuid4().hex}
        (choice,) = self.json("/v1/completions", body | fields)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def counted(self, prompt, **fields):
        before = self.counts()
        return self.answer(prompt, **fields), self.counts() - before


def gap(answer, other):
    """The largest difference in log-probability, up to the first token at which they part."""
    gaps = []
    for token, logprob, other_token, other_logprob in zip(*answer, *other, strict=True):
        gaps.append(abs(logprob - other_logprob))
        if token != other_token:
            break
    return max(gaps)


def long_prompt(client, length):
    rng, words = random.Random(0), WORDS.split()
    lines = (f"The {rng.choice(words)} is number {rng.randrange(999)}." for _ in range(length // 5))
    return client.json("/tokenize", {"prompt": " ".join(lines)})["tokens"][:length]


def check(url, stock_url=None, prompt=None, tokens=30000, rounding=0.15):
    """Returns the dense answer. `rounding` is how far batch mates may move a log-probability."""
    ours = Client(url)
    limit = ours.json("/v1/models")["data"][0]["max_model_len"] - 4 * NEW_TOKENS
    prompt = prompt or long_prompt(ours, min(tokens, limit))
    salt, whole = uuid.uuid4().hex, len(prompt) + NEW_TOKENS - 1

    def assert_dense(counts):
        assert counts["tiles_seen:prefill"] == counts["tiles_seen:decode"] == 0, counts
        assert counts["tokens_taken"] == 0 < counts["tokens_passed_through:asked"], counts

    sparse, alone = ours.counted(prompt, cache_salt=salt, **SPARSE)
    assert alone["tiles_skipped:prefill"] > 0, f"{len(prompt)} tokens skip nothing: {alone}"
    dense, counts = ours.counted(prompt, cache_salt=salt, **DENSE)
    assert_dense(counts)
    assert counts["prefix_cache_hits"] == 0, "a dense request read a sparse one's pages"
    assert counts["tokens_passed_through:asked"] >= whole, counts
    print(f"dense skips nothing; sparse differs from it by {gap(sparse, dense):.4f}")

    if stock_url:
        stock = Client(stock_url).answer(prompt)
        print(f"dense differs from stock by {gap(dense, stock):.4f}; equal: {dense == stock}")
        assert gap(dense, stock) <= rounding

    # The sparse one finds its pages cached, so it is decoding while the dense one runs.
    before = ours.counts()
    with ThreadPoolExecutor(2) as pool:
        mate = pool.submit(
            ours.answer, prompt, cache_salt=salt, max_tokens=4 * NEW_TOKENS, **SPARSE
        )
        beside = pool.submit(ours.answer, prompt, **DENSE).result()
        mate.result()
    counts = ours.counts() - before
    print(f"beside a sparse request it moves by {gap(beside, dense):.4f}")
    assert gap(beside, dense) <= rounding
    assert counts["tokens_passed_through:asked"] >= whole, counts
    # It has 63 steps to the first one's 15. The dense request's would add as many as those.
    steps = counts["tiles_seen:decode"] / max(alone["tiles_seen:decode"], 1) * (NEW_TOKENS - 1)
    if alone["tiles_seen:decode"] and not counts["spec_decode_num_drafts"]:
        assert abs(steps - (4 * NEW_TOKENS - 1)) < NEW_TOKENS / 2, counts

    try:
        assert ours.json("/thresher", {"attention": "dense"}) == {"attention": "dense"}
        assert re.search(r"^thresher_switched_to_dense{.*} 1$", ours.text("/metrics"), re.M)
        switched, counts = ours.counted(prompt)
        assert_dense(counts)
        assert gap(switched, dense) <= rounding
    finally:
        ours.json("/thresher", {"attention": "sparse"})
    again, counts = ours.counted(prompt, **SPARSE)
    assert counts["tiles_skipped:prefill"] > 0, counts
    assert gap(again, sparse) <= rounding
    print("the switch works both ways")
    return dense


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("stock_url", nargs="?")
    parser.add_argument("--tokens", type=int, default=30000, help="the prompt's length")
    check(**vars(parser.parse_args()))
