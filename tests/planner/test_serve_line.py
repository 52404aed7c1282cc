"""A `vllm serve` command, as people paste it or keep it in a file."""

import json
import shlex

import pytest
import typer
from planner.examples import DELTANET_27B, LLAMA_8B, save

from thresher.cli import plan as plan_command
from thresher.cli.main import main

OURS = "--gpu", "H200", "--vllm-version", "0.26", "--json"
FLAGS = "--tensor-parallel-size 2 --max-model-len 32768 --kv-cache-dtype fp8 --enable-lora"


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model", LLAMA_8B)


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["plan", *OURS, *map(str, words)])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    return run


def figures(result):
    return {key: value for key, value in result.items() if key != "command"}


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve {model} " + FLAGS,
        "$ CUDA_VISIBLE_DEVICES=0,1 uv run vllm serve {model} --port 8000 "
        + FLAGS
        + " >log 2>&1 &",
        "vllm serve {model} \\\r\n  -tp=2 \\\r\n  --max_model_len 32K \\ \n --kv-cache-dtype FP8 "
        "--enable-lora --lora-modules a=x b=y --no-enforce-eager  # for staging",
        "/opt/bin/vllm serve --host 0.0.0.0 --enable-auto-tool-choice {model} " + FLAGS,
        "vllm serve --api-key secret {model} --tensor-parallel 2 --max-model-l 32768 "
        "--kv-cache-dtype fp8 --enable-lora | tee log",
        "python -m vllm.entrypoints.openai.api_server --model {model} --seed 1 " + FLAGS,
        "docker run --gpus all -p 8000:8000 -v a:b vllm/vllm-openai:latest --model={model} "
        + FLAGS,
    ],
)
def test_a_pasted_command_gives_the_plan_of_its_flags(run, model, line):
    assert figures(run(line.format(model=model))) == figures(run(model, *FLAGS.split()))


def test_flags_that_are_not_the_planners_need_no_quotes_around_them(run, model, capsys):
    words = ["vllm", "serve", str(model), "-cc.cudagraph_mode=PIECEWISE", "-O3", "--port", "1"]
    app = typer.Typer()
    app.command(context_settings=plan_command.CONTEXT)(plan_command.command)
    app([*words, *FLAGS.split(), *OURS], standalone_mode=False)
    direct = json.loads(capsys.readouterr().out)
    assert direct == run("--", *words, *FLAGS.split())
    assert 0 < direct["graphs_bytes"] < run(model, *FLAGS.split())["graphs_bytes"]


def test_a_file_of_flags_gives_way_to_the_command_and_keeps_its_secrets(run, model, tmp_path):
    lines = [f"model: {model}", "tensor_parallel_size: 4", "max-model-len: 32K", "api-key: hush"]
    lines += [
        "enable-lora: true",
        "enforce-eager: false",
        "kv-cache-dtype: fp8",
        "enable-eplb: yes",
    ]
    lines += ["hf-overrides:", "  vocab_size: 128256"]
    path = tmp_path / "serve.yaml"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result, plain = run("--config", path, "-tp", 2), run(model, *FLAGS.split())
    assert result == run(f"vllm serve --config {path} -tp 2")
    assert result["kv_tokens"] == plain["kv_tokens"]
    assert result["notes"] == ["Not modelled, and may change the memory: --enable-eplb."]
    assert result["command"].endswith(f"--config {path}") and "hush" not in json.dumps(result)


def test_other_flags_stay_in_the_command_and_those_that_may_matter_are_named(run, model):
    others = "--port 80 --chat-template 'a b' --attention-backend FLASHINFER --enable-sleep-mode"
    result = run(f"VLLM_USE_DEEP_GEMM=1 VLLM_LOGGING_LEVEL=DEBUG vllm serve {model} {others}")
    assert result["command"] == f"vllm serve {model} {others}"
    named = [note.split(": ")[1] for note in result["notes"]]
    assert named == ["--attention-backend, --enable-sleep-mode.", "VLLM_USE_DEEP_GEMM."]


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
        """-sc '{"method": "qwen3_next_mtp"}' --speculative_config.num_speculative_tokens=2""",
        "--spec-method mtp --spec-tokens 2",
    ],
)
def test_an_object_is_given_whole_or_key_by_key(run, tmp_path, flags):
    result = run(f"vllm serve {save(tmp_path, DELTANET_27B)} {flags}")
    assert (result["draft_tokens"], result["kv_bytes_per_token"]) == (2, 17 * 4096)
    assert run(result["command"]) == result
    assert run(*shlex.split(result["command"])[2:]) == result


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-model-lenn 4096", "did you mean --max-model-len?"),
        ("--max-num 4", "there is no flag --max-num;"),
        ("--max-model-len $LENGTH", "'$LENGTH' is not a number of tokens"),
        ("--max-model-len", "needs a value"),
        ("--hf-overrides {a:1}", "takes a JSON object"),
        ("--hf-overrides '{", "cannot be split"),
        ("--enforce-eager other", "one model is expected"),
        ("--config missing.yaml", "cannot read missing.yaml"),
        ("-q awq", "needs a checkpoint that is quantized already"),
        ("--spec-method eagle", "'num_speculative_tokens' is missing"),
        ("--spec-method mtp", "no layers for multi-token prediction"),
        ("-cc.cudagraph_mode=some", "cudagraph_mode must be one of"),
        ("--mamba-cache-dtype int8", "must be one of auto"),
    ],
)
def test_a_bad_command_gets_one_line(run, model, flags, message):
    (line,) = run(f"vllm serve {model} {flags}").splitlines()
    assert message in line


def test_a_command_without_a_model_is_refused(run):
    assert "a model or a `vllm serve` command is needed" in run("vllm serve --port 1")
