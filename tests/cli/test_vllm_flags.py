"""vLLM's flags on our commands, as far as they need no vLLM."""

import json
import shlex
import shutil

import pytest
import tiny
from transformers import AutoConfig

from thresher.cli.main import main
from thresher.integrations.vllm import compat
from thresher.models.config import ModelConfig
from thresher.policy import checkpoint
from thresher.policy.record import AttentionShape

QUICK = "--texts 1 --decode-tokens 8 --no-sweep --json"
COMMIT = "0123456789" * 4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def thresher(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        assert main(shlex.split(line)) == 0
        return json.loads(capsys.readouterr().out or "null")

    return run


@pytest.fixture
def started(monkeypatch):
    """What follows `vllm serve` in each command that was to be run."""
    commands = []
    monkeypatch.setattr(compat, "installed_version", lambda: "0.26.0")
    monkeypatch.setattr("os.execve", lambda _, command, __: commands.append(command[4:]))
    return commands


@pytest.fixture
def pinned(model_folder, tmp_path, monkeypatch):
    """An offline cache that holds one commit of a model, and no branch."""
    shutil.copytree(model_folder, tmp_path / "hub/models--made--up/snapshots" / COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return "made/up"


def test_a_servers_config_file_calibrates_evaluates_and_serves(thresher, pinned, tmp_path, request):
    settings = f"model: {pinned}\nrevision: '{COMMIT}'\nmax-model-len: 1K\nport: 8123\n"
    (tmp_path / "vllm.yaml").write_text(settings)
    result = thresher(f"calibrate --config vllm.yaml {QUICK}")
    assert [row["length"] for row in result["quality"]] == [1024]
    assert (
        checkpoint.load(tmp_path / result["calibration"]).record.provenance.setup.revision == COMMIT
    )

    own = f"--calibration {result['calibration']} --texts 1 --questions 0 --no-floor --json"
    assert thresher(f"eval {own} --revision {COMMIT} --model={pinned}")["not_verified"] == []
    assert main(["eval", pinned, *own.split()]) == 1

    started = request.getfixturevalue("started")
    thresher(result["serve"].removeprefix("thresher"))
    assert started[0][:5] == [pinned, "--config", "vllm.yaml", "--max-model-len", "1024"]


def test_overrides_reach_the_model_and_the_command_to_serve(thresher, model_folder, sampled_file):
    overrides = json.dumps({"rope_parameters": YARN | {"rope_theta": 10000.0}})
    line = f"eval {model_folder} --calibration {sampled_file} --lengths 1K --texts 1 --questions 0"
    plain, stretched = (
        thresher(f"{line} --decode-tokens 8 --no-floor --json {more}")
        for more in ("", f"--hf_overrides '{overrides}'")
    )
    assert stretched["not_verified"] == ["it was verified with the RoPE scaling none, not yarn x4"]
    assert plain["quality"][0]["dense_perplexity"] != stretched["quality"][0]["dense_perplexity"]

    more = "--hf-overrides.max_position_embeddings 1024"
    result = thresher(f"calibrate {model_folder} {more} --dtype float32 {QUICK}")
    assert result["serve"].startswith(f"thresher serve {model_folder} {more} --dtype float32 --cal")
    assert result["serve"].endswith("--max-model-len 1024")


def test_another_tokenizer_and_template_make_the_tokens(thresher, model_folder, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(model_folder / "config.json", bare)
    texts = [bytes(token % 26 + 97 for token in tiny.tokens(600, n)).decode() for n in range(2)]
    chats = ({"messages": [{"role": "user", "content": text}]} for text in texts)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (tmp_path / "a.jinja").write_text("{{ mark }}{{ messages[0].content }}")
    line = f"calibrate bare --tokenizer {model_folder} --prompts-file log.jsonl --dry-run --json"
    for flags, added in {
        "": len("[user] \n[assistant]"),
        "--chat-template a.jinja": 0,
        "--chat-template '<{{ messages[0].content }}>'": 2,
        """--chat-template a.jinja --default-chat-template-kwargs '{"mark": "abc"}'""": 3,
    }.items():
        assert thresher(f"{line} {flags}")["prompt_tokens"] == [600 + added] * 2


@pytest.mark.parametrize(
    "line",
    ["MODEL -q fp8", "--model MODEL -q fp8", "-q fp8 --model=MODEL", "MODEL -q fp8 --model MODEL"],
)
def test_serve_puts_the_model_first(line, thresher, started, model_folder, calibration_file):
    thresher(f"serve --calibration {calibration_file} {line.replace('MODEL', str(model_folder))}")
    assert started[0][:3] == [str(model_folder), "-q", "fp8"]
    assert started[0].count(str(model_folder)) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate", "name a model"),
        ("calibrate MODEL --model other", "two models are named"),
        ("serve MODEL other", "one model is expected"),
        ("serve --port 8123 MODEL", "must come before"),
        ("serve MODEL --config a.yaml --config b.yaml", "given twice"),
        ("serve MODEL --config missing.yaml", "missing.yaml"),
        ("serve MODEL --calibration FILE --hf-overrides.num_hidden_layers 3", "was made for"),
        ("eval MODEL --hf-overrides nope", "JSON object"),
        ("eval MODEL --revision", "needs a value"),
        ("calibrate MODEL --prompt-file a.txt --dry-run", "did you mean --prompts-file?"),
        ("calibrate MODEL --quantization fp8 --engine transformers", "needs --engine vllm"),
        ("calibrate MODEL -tp 2 --engine transformers", "needs --engine vllm"),
        ("calibrate MODEL --config a.yaml --engine transformers", "--kv-cache-dtype"),
        ("""calibrate MODEL -tp 2 --engine-kwargs '{"tensor_parallel_size": 4}'""", "makes it 4"),
        ("calibrate MODEL --chat-template missing.jinja", "neither a readable file"),
    ],
)
def test_conflicts_get_one_line(
    line, message, model_folder, calibration_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execve", None)
    (tmp_path / "a.yaml").write_text("kv-cache-dtype: fp8")
    names = {"MODEL": str(model_folder), "FILE": str(calibration_file)}
    capsys.readouterr()
    assert main([names.get(word, word) for word in shlex.split(line)]) != 0
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


GEMMA_12B = {"hidden_size": 3840, "num_hidden_layers": 48, "model_type": "gemma3_text"}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}
NEMOTRON = {"model_type": "nemotron_h", "hidden_size": 4096, **HEADS}


@pytest.mark.parametrize(
    ("document", "shape"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA_12B | HEADS}, (48, 16, 8, 256)),
        ({"model_type": "gemma3", "text_config": GEMMA_12B}, (48, 8, 4, 256)),
        (NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*M"}, (4, 16, 8, 128)),
    ],
)
def test_the_file_reads_as_the_config_that_a_worker_is_given(document, shape, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(document))
    own, workers = (
        ModelConfig("a", each)
        for each in (document, AutoConfig.from_pretrained(tmp_path).to_dict())
    )
    assert own.attention == workers.attention == AttentionShape(*shape)
