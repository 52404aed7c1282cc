"""The parts of the vLLM integration that need no vLLM."""

import asyncio
from types import SimpleNamespace

import pytest

from thresher import ThresherError
from thresher.integrations.vllm import compat, metrics, serve
from thresher.integrations.vllm.options import VARIABLE, Options
from thresher.models.config import ModelConfig


def test_an_untested_version_is_warned_of():
    assert compat.version_warning("0.26.0") is None
    assert compat.version_warning("0.35.1+cu130") is None
    assert "0.30.2" in compat.version_warning("0.30.2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a JSON object"),
        ("[]", "not a JSON object"),
        ('{"max_kl": "0.1"}', "max_kl"),
        ('{"maxkl": 0.1}', "no option 'maxkl'"),
        ('{"decode_screen": "int3"}', "int3"),
    ],
)
def test_bad_options_are_named(monkeypatch, text, message):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ThresherError, match=f"^{VARIABLE}.*{message}"):
        Options.current()


def test_options_are_parsed_once_and_come_back_whole(monkeypatch):
    options = Options("a.json", 0.02, decode_screen="int4")
    monkeypatch.setenv(VARIABLE, options.environment()[VARIABLE])
    assert Options.current() is Options.current()
    assert Options.current() == options


@pytest.mark.parametrize(
    ("hidden", "flags", "added"),
    [
        (1024, "--max-num-seqs 4 --config-format hf", True),
        (2048, "", False),
        (1024, "--max_cudagraph_capture_size=512", False),
        (1024, "--cudagraph-capture-sizes 1 2", False),
        (1024, "-cc.mode=0", False),
        (1024, "-O1", False),
        (1024, "--speculative-config.method ngram", False),
        (1024, "--config flags.yaml", False),
    ],
)
def test_a_narrow_model_gets_graphs_for_chunks_unless_the_user_chose(hidden, flags, added):
    command = serve.with_graphs(ModelConfig("a", {"hidden_size": hidden}), given := flags.split())
    assert command[: len(given)] == given
    assert command[len(given) :][-1:] == ["8192"] * added


@pytest.mark.parametrize(
    ("largest", "requests", "split"), [(8192, 64, 512), (8192, 1024, 1024), (32, 16, 32)]
)
def test_flash_attention_splits_only_batches_of_a_whole_graph_s_size(largest, requests, split):
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_seqs=requests),
        compilation_config=SimpleNamespace(
            cudagraph_mode=SimpleNamespace(has_full_cudagraphs=lambda: True)
        ),
        speculative_config=None,
    )
    compat.split_small_batches_only(builder := SimpleNamespace(max_cudagraph_size=largest), config)
    assert builder.max_cudagraph_size == split


@pytest.mark.parametrize("path", ["/metrics", "/v1/models"])
def test_the_metrics_page_gains_the_sum_over_ranks(path):
    async def call(method, *args, engine):
        tokens = {"taken": 7 + engine, "unsupported": 0}
        ranks = ([10, 4], [6, 1]), ([10, 5], [6, 2])
        return [{"prefill": p, "decode": d, "tokens": tokens} for p, d in ranks]

    async def app(scope, receive, send):
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
        )
        await send({"type": "http.response.body", "body": b"a\n"})

    async def send(message):
        sent.append(message)

    core = SimpleNamespace(
        _call_utility_async=call, core_engines=[0, 1], engine_ranks_managed=[2, 3]
    )
    client = SimpleNamespace(
        engine_core=core, model_config=SimpleNamespace(served_model_name='a"b')
    )
    state, sent = SimpleNamespace(engine_client=client), []
    scope = {"type": "http", "path": path, "headers": [], "app": SimpleNamespace(state=state)}
    asyncio.run(metrics.Middleware(app)(scope, None, send))
    if path == "/metrics":
        assert sent[0]["headers"] == []
        page, labels = sent[1]["body"].decode(), 'engine="3",model_name="a\\"b"'
        assert f'thresher_tiles_seen_total{{{labels},phase="prefill"}} 20\n' in page
        assert f'thresher_tiles_skipped_total{{{labels},phase="decode"}} 3\n' in page
        assert f"thresher_tokens_taken_total{{{labels}}} 8\n" in page
        assert page.count("# TYPE thresher_tiles_seen_total") == 1
    else:
        assert sent[1]["body"] == b"a\n"
