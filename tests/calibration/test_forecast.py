import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from thresher.calibration.forecast import SECONDS, forecasts
from thresher.cli.main import main
from thresher.errors import ThresherError
from thresher.gpu.graphs import replay_ms
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.policy import checkpoint
from thresher.policy.record import Goal


class Clocked:
    """An engine of known times. A text's first token says how many times less attention takes."""

    now, policy = 0.0, None

    def serve(self, policy):
        self.policy = policy
        return "a clock"

    def first_token_ms(self, prompt):
        length = len(prompt) + 1
        ms = length / 10 + length**2 / 10_000 / (max(prompt[0], 1) if self.policy else 1)
        self.now += ms / 1000
        return ms

    def attention_ms(self, text, lengths, requests):
        held = [(n, count) for n in lengths for count in requests if n * count <= 32_000]
        return {(n, count): (n * count / 1000 / text[0], n * count / 1000) for n, count in held}

    def rest_ms(self, text, requests):
        return {1: 2.0, 8: 3.0}.get(requests)


def test_attention_and_the_rest_of_a_step_add_up():
    engine, texts = Clocked(), [[2] * 1000, [4] * 4000, [8] * 4000]
    *_, speed = forecasts(engine, "policy", texts, [1000, 4000], lambda: engine.now)
    assert (speed.device, speed.texts) == ("a clock", 3)
    short, long = speed.first_token
    assert (long.length, long.dense_ms, long.ms) == (4000, 400 + 1600, 400 + (400 + 200) / 2)
    assert long.error == pytest.approx((2000 / 600 - 2000 / 800) / 2)
    assert short.ms == pytest.approx(100 + (50 + 25 + 12.5) / 3)
    output = {(gain.length, gain.requests): gain for gain in speed.output_token}
    assert list(output) == [(1000, 1), (1000, 8), (4000, 1), (4000, 8)]
    assert output[4000, 8].speedup == (3 + 32) / (3 + (8 + 4) / 2)


def test_no_text_is_begun_that_would_end_late():
    engine = Clocked()
    *_, speed = forecasts(engine, "policy", [[4] * 4000] * 100, [4000], lambda: engine.now)
    assert SECONDS - 0.8 < engine.now <= SECONDS
    assert 1 < speed.texts < 100


def test_a_failure_in_timing_loses_only_what_was_left(model_folder, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out.json"

    def fail(*_):
        assert checkpoint.load(out).record.quality
        raise RuntimeError("CUDA error: out of memory\nand more")

    for name in "serve", "first_token_ms", "rest_ms", "now", "policy":
        monkeypatch.setattr(TransformersEngine, name, getattr(Clocked, name), raising=False)
    monkeypatch.setattr(TransformersEngine, "attention_ms", fail, raising=False)
    flags = "--max-model-len 1024 --texts 1 --decode-tokens 8 --predict".split()  # noqa: SIM905
    assert main(["calibrate", str(model_folder), "--out", str(out), *flags]) == 0
    printed = capsys.readouterr()
    assert "Timing stopped early: CUDA error: out of memory\n" in printed.err
    policy = checkpoint.load(out)
    (gain,) = policy.record.speed.first_token
    assert f"{gain.speedup:.2f}x" in printed.out
    serve = f"thresher serve {model_folder} --calibration {out} --max-model-len 1024\n"
    assert printed.out.endswith(serve)

    assert policy.retarget(Goal(0.02)).record.speed is None
    assert policy.with_screen("exact").record.speed is None
    speed = replace(policy.record.speed, first_token=(replace(gain, ms=1e-3),))
    document = replace(policy, record=replace(policy.record, speed=speed)).to_json()
    with pytest.raises(ThresherError, match=r"damaged.*expected_speed"):
        checkpoint.parse(json.loads(json.dumps(document).replace('"ms": 0.001', '"ms": 0')), out)


def test_on_a_gpu_only_replays_are_timed(monkeypatch):
    """Against a stand-in for CUDA, on which a launch takes 5 ms and a replay 2."""
    state = SimpleNamespace(now=0, surrounded=False, captures=0)

    def work(ms):
        state.now += ms

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = state.now

        def elapsed_time(self, end):
            return end.time - self.time

    @contextmanager
    def capturing():
        state.surrounded = True
        yield
        state.surrounded = False

    @contextmanager
    def graph(made, *, capture_error_mode):
        yield
        state.captures += state.surrounded
        made.replay = lambda: work(2)

    fakes = {"Event": Event, "graph": graph, "_sleep": work}
    monkeypatch.setattr("thresher.gpu.graphs.SwitchedGraph", SimpleNamespace)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    assert replay_ms(lambda: work(5), torch.device("cuda"), capturing) == 2
    assert state.captures == 1
