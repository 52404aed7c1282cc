import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import tiny
import torch

from thresher.bench import planted
from thresher.cli import ours
from thresher.cli.main import main
from thresher.cli.options import token_count
from thresher.errors import ThresherError
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import VARIABLE
from thresher.policy import checkpoint
from thresher.policy.rule import default_rule

QUICK = "--max_model_len 1K --texts 2 --decode-tokens 32 --engine transformers --no-sweep".split()  # noqa: SIM905


@pytest.fixture
def thresher(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its JSON or else its text."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


def test_help_imports_no_torch():
    code = "import sys, thresher.cli.main as m; m.main(['-h']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_sparsity_target_is_met_and_stored_in_the_checkpoint(thresher, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    before = json.loads((folder / "config.json").read_text())
    flags = "--target_sparse_ratio", 0.3, "--update_checkpoint_config", "--json"
    result = thresher("calibrate", folder, *QUICK, *flags, "--rule", "screened")
    (row,) = result["quality"]
    assert (row["prefill_sparsity"], row["decode_sparsity"]) == pytest.approx((0.3, 0.3), abs=0.02)
    written = json.loads((tmp_path / result["calibration"]).read_text())
    assert json.loads((folder / "config.json").read_text()) == before | {"thresher_config": written}

    long, short = "word " * 220, "word"
    (tmp_path / "prompts.txt").write_text(f"{long}\n{short}\n")
    flags = "--prompts-file", "prompts.txt", "--chat", "--max-tokens", 4, "--json"
    skipping, dense = thresher("generate", folder, *flags)["completions"]
    assert skipping["prefill_sparsity"] > 0.2 < skipping["decode_sparsity"]
    assert dense["prefill_sparsity"] == dense["decode_sparsity"] == 0
    assert dense["prompt_tokens"] == len("[user] word\n[assistant]")


def test_the_default_rule_meets_a_target_and_generates(thresher, model_folder, tmp_path):
    flags = *QUICK, "--max-model-len", 4096, "--target-sparse-ratio", 0.3, "--json"
    result = thresher("calibrate", model_folder, *flags)
    row = result["quality"][-1]
    assert result["rule"] == "sampled"
    assert (row["prefill_sparsity"], row["decode_sparsity"]) == pytest.approx((0.3, 0.3), abs=0.02)
    flags = "--calibration", result["calibration"], "--prompt", "word " * 600, "--json"
    first, again = (thresher("generate", model_folder, *flags, "--max-tokens", 4) for _ in "ab")
    assert first == again
    assert first["completions"][0]["prefill_sparsity"] > 0.2


@pytest.mark.parametrize(
    ("stride", "screen", "name"),
    [
        (None, None, "sampled"),
        (16, "int4", "sampled"),
        (8, None, "screened"),
        (None, "exact", "screened"),
    ],
)
def test_settings_of_the_screened_rule_choose_it(stride, screen, name):
    assert default_rule(stride, screen).with_settings(stride, screen).name == name


def test_a_target_out_of_reach_is_said(thresher, model_folder):
    text = thresher("calibrate", model_folder, *QUICK, "--target-sparse-ratio", 0.95)
    assert "Target out of reach: prefill skips" in text


def test_own_prompts_and_prefill_alone(thresher, model_folder, tmp_path):
    lines = (
        json.dumps({"text": bytes(t % 95 + 32 for t in tiny.tokens(900, n)).decode()})
        for n in (0, 1)
    )
    (tmp_path / "own.jsonl").write_text("\n".join(lines))
    flags = "--prompts-file", "own.jsonl", "--decode-tokens", 0, "--json"
    flags += "--query-stride", 16, "--out", "own.json"
    (row,) = thresher("calibrate", model_folder, *QUICK, *flags)["quality"]
    assert (row["length"], row["decode_sparsity"]) == (896, 0)
    assert row["prefill_sparsity"] > 0.2
    assert json.loads((tmp_path / "own.json").read_text())["rule"]["query_stride"] == 16


@pytest.mark.parametrize(
    "goal", [("--target-sparse-ratio", 0.2), ("--max-kl", 0.001), ("--max-kl", 1.0)]
)
def test_blasst_is_written_as_modelopt_reads_it(thresher, model_folder, tmp_path, goal):
    # This rule meets the newest keys last, so it needs heads that look far back.
    model, folder = tiny.make_model(), shutil.copytree(model_folder, tmp_path / "model")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data *= -1
    model.save_pretrained(folder)
    flags = "--rule", "blasst", "--max-model-len", 2048, "--update-checkpoint-config", "--json"
    row = thresher("calibrate", folder, *QUICK, *flags, *goal)["quality"][-1]
    assert row["prefill_sparsity"] > 0.1
    assert row["kl"] <= goal[1]
    block = json.loads((folder / "config.json").read_text())["sparse_attention_config"]
    group = block["config_groups"]["group_0"]
    assert group["algorithm"] == "skip_softmax"
    assert all(group["threshold_scale_factor"][phase]["a"] > 0 for phase in ("prefill", "decode"))
    stored = checkpoint.load(folder / "config.json")
    assert stored.record.quality[-1].kl == row["kl"]
    assert max(map(stored.scale, stored.fits)) < 1024  # a threshold under 1 at every length


def test_eval_measures_another_point_of_the_curve(thresher, model_folder, calibration_file):
    flags = (
        "--calibration",
        calibration_file,
        "--lengths",
        "2K",
        "--engine",
        "transformers",
        "--json",
    )
    flags += "--texts", 1, "--decode-tokens", 32, "--no-floor"
    (own,) = thresher("eval", model_folder, *flags, "--questions", 8)["quality"]
    assert 0 < own["kl"] < 0.01
    assert {name: task["questions"] for name, task in own["tasks"].items()} == {"single_key": 8}
    flags += "--questions", 0, "--target-sparse-ratio", 0.4
    (moved,) = thresher("eval", model_folder, *flags)["quality"]
    assert moved["prefill_sparsity"] == pytest.approx(0.4, abs=0.02)
    assert moved["kl"] < own["kl"]


def letters(size, seed):
    return bytes(token % 26 + 97 for token in tiny.tokens(size, seed)).decode()


def test_a_dry_run_shows_the_split_and_loads_no_weights(
    thresher, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("thresher.integrations.transformers_engine.load_model", None)
    rows = [letters(1100, 0), letters(1100, 0), "short", letters(1200, 1), letters(1050, 2)]
    (tmp_path / "a.csv").write_text("\n".join(["story", *rows]))
    flags = "--prompts-file", "a.csv", "--prompt-field", "story", "--dry-run"
    assert thresher("calibrate", model_folder, *flags, "--json") == {
        "records": 5,
        "prompt_tokens": [1100, 1100, 5, 1200, 1050],
        "distinct": 3,
        "lengths": [1024],
        "tuning": [1024],
        "held_out": [1024],
    }
    assert "Records read: 5. At a.csv, line 2: '" in thresher("calibrate", model_folder, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_eval_marks_each_unseen_document_and_checks_the_budget(
    thresher, model_folder, tmp_path, capsys
):
    (folder := tmp_path / "documents").mkdir()
    for number in range(2):
        (folder / f"{number}.txt").write_text(letters(1024, number))
    thresher("calibrate", model_folder, *QUICK, "--prompts-file", folder, "--out", "own.json")
    stored = json.loads((tmp_path / "own.json").read_text())
    assert stored["verified_on"]["texts"] == "documents"
    flags = f"eval {model_folder} --calibration own.json --prompts-file documents --questions 0"
    flags = [*flags.split(), "--decode-tokens", "16", "--engine", "transformers", "--check"]
    assert main(flags) == 1
    assert "no distinct text of 1024 tokens is left" in capsys.readouterr().err

    (folder / "novels").mkdir()
    for number, name in enumerate(["novels/a.txt", "novels/b.txt", "table.txt"], 2):
        (folder / name).write_text(letters(1100, number))
    (row,) = thresher(*flags, "--json")["quality"]
    assert (sorted(row["kinds"]), row["over_budget"]) == (["novels", "table.txt"], [])
    low, high = sorted(row["by_kind"]["novels"][f"{phase}_kl"] for phase in ("prefill", "decode"))
    assert low < row["kinds"]["novels"] < high

    stored["goal"]["max_kl"] = sum(row["kinds"].values()) / 2
    (tmp_path / "own.json").write_text(json.dumps(stored))
    assert main(flags) == 1
    out, err = capsys.readouterr()
    marked = [line.split()[0] for line in out.splitlines() if "over budget" in line]
    assert [name for name in marked if name != "1024"] == [max(row["kinds"], key=row["kinds"].get)]
    assert re.search(r"KL at 1024: 3 of 3, \d+ s\n(.*\n)*thresher: KL is over the budget", err)


@pytest.mark.parametrize("passes", [0, 2])
def test_an_interrupted_calibration_resumes(passes, thresher, model_folder, tmp_path, monkeypatch):
    run, calls, limit = TransformersEngine.run, [], [None]

    def counted(engine, sample, policy=None, *extras):
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        calls.append(policy is not None)
        return run(engine, sample, policy, *extras)

    monkeypatch.setattr(TransformersEngine, "run", counted)
    flags = "calibrate", model_folder, *QUICK, "--texts", 1, "--json"
    whole, sparse_passes = thresher(*flags), sum(calls)
    calls[:], limit[0] = [], passes
    assert main(list(map(str, flags))) == 130
    with (tmp_path / "thresher-calibration.json.partial").open("a") as stream:
        stream.write('{"cut sho')
    limit[0] = None
    assert thresher(*flags) == whole
    assert sum(calls) == sparse_passes
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".html", ".json"]


def test_bench_times_planted_and_real_data(thresher, model_folder, calibration_file):
    shape = "--num-q-heads", 4, "--num-kv-heads", 2, "--head-dim", 64
    off, on, *_ = thresher("bench", *shape, "--json")["results"]
    assert off["sparsity"] == 0 < 0.4 < on["sparsity"]
    assert on["speedup"] == on["peer_ms"] / on["ms"]
    real = thresher("bench", model_folder, "--calibration", calibration_file, "--json")
    assert [row["sparsity"] > 0.5 for row in real["results"]] == [True, True]
    assert real["quality"][0]["length"] == 2048


def test_bench_does_not_time_a_wrong_output(monkeypatch):
    right = planted.paged_attention
    monkeypatch.setattr(planted, "paged_attention", lambda *a, **k: right(*a, **k) * 1.1)
    with pytest.raises(RuntimeError, match="was not timed"):
        main(["bench", "--num-q-heads", "2", "--num-kv-heads", "1"])


def test_the_report_loads_nothing_and_keeps_names_as_text(thresher, calibration_file, tmp_path):
    document = json.loads(calibration_file.read_text())
    document["model"]["name"] = "<script>x</script>"
    (tmp_path / "a.json").write_text(json.dumps(document))
    page = (tmp_path / thresher("report", "a.json", "--json")["report"]).read_text()
    assert "&lt;script&gt;x" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 3


def test_the_report_leads_with_the_verdict_and_spans_budgets(thresher, model_folder, tmp_path):
    flags = "--max-model-len", 2048, "--max-kl", 0.001, "--sweep", "--out", "a.json"
    thresher("calibrate", model_folder, *QUICK, *flags)
    record = checkpoint.load(tmp_path / "a.json").record
    tight, *_, loose = sorted((r.prefill_sparsity, r.kl) for r in record.trials if r.length == 2048)
    chosen = record.quality[-1]
    assert 5 * tight[1] < loose[1] > 0.001
    assert tight[0] < chosen.prefill_sparsity < loose[0]

    document = json.loads((tmp_path / "a.json").read_text())
    gain = {"length": 2048, "requests": 1, "ms": 10, "dense_ms": 15, "error": 0.03}
    batch = gain | {"requests": 8, "ms": 6}
    speed = {"device": "<b>", "texts": 2, "first_token": [gain], "output_token": [gain, batch]}
    (tmp_path / "a.json").write_text(json.dumps(document | {"expected_speed": speed}))
    page = (tmp_path / thresher("report", "a.json", "--json")["report"]).read_text()
    in_order = (
        "Verified for KL at most 0.001, up to 2048 tokens",
        "On &lt;b&gt; at 2048 tokens, expect 1.50x ± 0.03 for the first token, and 2.50x",
        record.provenance.setup.weights,
        f"{chosen.prefill_kl:.4f} ± {chosen.errors['prefill_kl']:.4f}",
    )
    assert list(in_order) == sorted(in_order, key=page.index)


@pytest.mark.parametrize("flags", [("--decode-tokens", 0), ("--target-sparse-ratio", 0)])
def test_a_sweep_changes_nothing_but_the_trials(flags, thresher, model_folder):
    flags = "calibrate", model_folder, *QUICK, *flags, "--texts", 1, "--json"
    assert thresher(*flags, "--sweep") == thresher(*flags)


def test_serve_hands_vllm_its_flags_unchanged(
    thresher, model_folder, calibration_file, monkeypatch
):
    started = []
    monkeypatch.setattr(compat, "installed_version", lambda: "0.26.0")
    monkeypatch.setattr("os.execve", lambda *call: started.append(call))
    flags = [
        "--Port",
        "1",
        "-tp",
        "2",
        "--hf_overrides",
        '{"a_b": 1}',
        "-cc.mode=3",
        "-O3",
        "-q",
        "fp8",
    ]
    thresher(
        "serve",
        model_folder,
        *flags[:4],
        "--calibration",
        calibration_file,
        "--max_kl=0.02",
        *flags[4:],
    )
    ((_, command, environment),) = started
    assert command[4 : 5 + len(flags)] == [str(model_folder), *flags]
    assert json.loads(environment[VARIABLE])["max_kl"] == 0.02


@pytest.mark.parametrize(
    ("flags", "ours"), [((), True), (("--attention-backend", "TRITON_MLA"), False)]
)
def test_serve_turns_dsa_on_unless_a_backend_is_chosen(flags, ours, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("os.execve", lambda *arguments: started.append(arguments))
    monkeypatch.setattr("thresher.integrations.vllm.compat.installed_version", lambda: "0.26.0")
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32", "kv_lora_rank": 512}')
    assert main(["serve", str(tmp_path), *flags]) == 0
    ((_, command, environment),) = started
    assert ("--attention-backend" in command) is not ours
    assert json.loads(environment.get(VARIABLE, "{}")).get("dsa", False) is ours


@pytest.mark.parametrize(
    "document",
    [
        {"model_type": "deepseek_v4", "index_topk": 512},
        {"model_type": "glm5_next", "text_config": {"index_topk": 2048, "kv_lora_rank": 512}},
        {"model_type": "qwen4", "text_config": {"indexer_budget": 2048}},
        {"model_type": "minimax_m3", "sparse_attention_config": {"sparse_index_dim": 128}},
        {"model_type": "step5", "sparse_config": {"topk": 512}},
    ],
    ids=lambda document: document["model_type"],
)
def test_other_sparse_models_start_on_stock_vllm(document, tmp_path, monkeypatch, capsys):
    started = []
    monkeypatch.setattr("os.execve", lambda *arguments: started.append(arguments))
    monkeypatch.setattr("thresher.integrations.vllm.compat.installed_version", lambda: "0.26.0")
    (tmp_path / "config.json").write_text(json.dumps(document))
    assert main(["serve", str(tmp_path), "-tp", "8"]) == 0
    ((_, command, environment),) = started
    assert command[4:] == [str(tmp_path), "-tp", "8"]
    assert VARIABLE not in environment
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("run on vLLM's own kernel (the model's own sparse attention).")


def test_bench_charts_speed_against_kl(
    model_folder, calibration_file, sampled_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("thresher.bench.frontier.SAMPLED_SPARSITIES", (0.5,))
    monkeypatch.setattr("thresher.bench.frontier.SPARSITIES", (0.3, 0.7))
    monkeypatch.setattr("thresher.bench.frontier.BLASST_THRESHOLDS", (0.25,))
    flags = f"--calibration {calibration_file} --length 1024 --chart {tmp_path / 'a.svg'} --json"
    capsys.readouterr()
    assert main(["bench", str(model_folder), *flags.split(), "--compare", str(sampled_file)]) == 0
    mild, hard, sampled, blasst = json.loads(capsys.readouterr().out)["results"]
    assert 0 < mild["sparsity"] < hard["sparsity"]
    assert mild["kl"] < hard["kl"]
    assert (sampled["rule"], blasst["rule"]) == ("sampled", "blasst")
    assert ours.is_chart((tmp_path / "a.svg").read_text())
    assert f">{hard['sparsity']:.0%}<" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("calibrate MODEL --max-kl nan", "positive number"),
        ("calibrate MODEL --max-kl -1", "positive number"),
        ("calibrate MODEL --max-kl few", "--max-kl"),
        ("calibrate MODEL --target-sparse-ratio 50", "[0, 1)"),
        ("calibrate MODEL --max-kl 0.1 --target-sparse-ratio 0.5", "not both"),
        ("calibrate MODEL --prompts-file missing.txt", "No such file"),
        ("calibrate MODEL --prompts-file empty.txt", "no prompts"),
        ("calibrate MODEL --prompts-file short.txt", "too short to skip anything"),
        ("calibrate MODEL --prompts-file short.txt --out short.txt", "would replace"),
        ("calibrate MODEL --max-model-len 100", "too short to skip anything"),
        ("calibrate MODEL --max-model-len 8K", "more than the 4096"),
        ("calibrate MODEL --max-model-len lots", "number of tokens"),
        ("calibrate MODEL --decode-tokens -1", "--decode-tokens"),
        ("calibrate MODEL --out nowhere/a.json", "no folder"),
        ("calibrate MODEL --engine-kwargs [1]", "JSON object"),
        ("calibrate MODEL --engine transformers --tensor_parallel_size 2", "needs --engine vllm"),
        ("calibrate locked --update-checkpoint-config", "read-only"),
        ("calibrate . ", "config.json"),
        ("calibrate ./no/such/model", "not a folder"),
        ("calibrate vision", "no transformer language model"),
        ("calibrate mla", "MLA"),
        (
            "calibrate MODEL --prompts-file short.txt",
            "each line is a prompt, so put whole documents",
        ),
        ("calibrate MODEL --prompts-file copies.txt", "no distinct text is left"),
        ("calibrate MODEL --prompts-file ids.jsonl", "line 1: the token id 999 is not one"),
        ("calibrate MODEL --prompt-field text", "needs --prompts-file"),
        ("calibrate MODEL --out mla/config.json", "would replace a file of another kind"),
        ("calibrate MODEL --out ids.jsonl", "would replace a file of another kind"),
        ("calibrate MODEL --out index.json", "index.html would replace a file of another kind"),
        ("calibrate MODEL --out pipe", "a pipe or a device"),
        ("report CALIBRATION --out mla/config.json", "would replace a file of another kind"),
        ("eval MODEL --calibration CALIBRATION --tasks needle", "choose from"),
        ("eval MODEL --calibration CALIBRATION --tasks long_generation", "needs a length of 4096"),
        (
            "eval MODEL --calibration CALIBRATION --target-sparse-ratio 0.5 --check",
            "needs a budget",
        ),
        ("eval MODEL", "holds no calibration"),
        ("eval MODEL --calibration empty.txt", "is empty"),
        ("eval MODEL --calibration short.txt", "not valid JSON"),
        ("eval MODEL --calibration vision/config.json", "not a calibration"),
        ("eval deeper --calibration CALIBRATION", "was made for"),
        ("generate deeper --calibration CALIBRATION --prompt a", "was made for"),
        ("generate MODEL --calibration CALIBRATION", "--prompt"),
        ("generate MODEL --calibration CALIBRATION --prompt a --max-tokens 5000", "do not fit"),
        ("serve deeper --calibration CALIBRATION", "was made for"),
        ("serve MODEL --calibration CALIBRATION --max-kl 0", "positive number"),
        ("serve MODEL --calibration CALIBRATION --decode-screen int3", "--decode-screen"),
        ("calibrate MODEL --query-stride 4 --rule screened", "8 or 16"),
        ("calibrate MODEL --query-stride 8 --rule sampled", "16 or 32"),
        ("calibrate MODEL --query-stride 16 --rule blasst", "not for the blasst rule"),
        ("bench --serve", "need a MODEL"),
        ("bench dsa --length 4096", "need a MODEL"),
        ("bench MODEL --calibration CALIBRATION --case mixed", "needs --serve"),
        ("bench MODEL --calibration CALIBRATION --starts 2", "--starts needs --serve"),
        ("bench MODEL --serve --starts 0", "--starts"),
        ("bench MODEL --serve --case long", "is not one of"),
        ("bench dsa --tensor-parallel-size 3", "must divide 128 heads"),
        ("bench --tensor-parallel-size 8", "is for `bench dsa`"),
        ("bench MODEL --calibration CALIBRATION --chart nowhere/a.svg", "no folder"),
        ("bench MODEL --calibration CALIBRATION --chart short.txt", "short.txt"),
        ("bench MODEL --calibration CALIBRATION --peers", "need --chart"),
        ("bench MODEL --calibration CALIBRATION --chart a.svg --peers", "on Python's path"),
        ("report short.txt", "not valid JSON"),
    ],
)
def test_bad_input_gets_one_line_before_any_weights_load(
    arguments, message, model_folder, calibration_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thresher.integrations.transformers_engine.load_model", None)
    config = json.loads((model_folder / "config.json").read_text())
    configs = {
        "locked": config,
        "deeper": config | {"num_hidden_layers": 3},
        "mla": config | {"kv_lora_rank": 512},
        "vision": {"model_type": "resnet"},
    }
    for name, document in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(document))
    (tmp_path / "locked/config.json").chmod(0o444)
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "short.txt").write_text("What is the capital of France?\n")
    (tmp_path / "copies.txt").write_text(f"{tiny.tokens(150)}\n" * 4)
    (tmp_path / "ids.jsonl").write_text('{"prompt": [1, 999]}')
    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    os.mkfifo(tmp_path / "pipe")
    names = {"MODEL": str(model_folder), "CALIBRATION": str(calibration_file)}
    capsys.readouterr()
    assert main([names.get(word, word) for word in arguments.split()]) != 0
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_token_counts_are_read_as_vllm_reads_them():
    texts = "32768", "32K", "32k", "25.6k", "1.005m"
    assert list(map(token_count, texts)) == [32768, 32768, 32000, 25600, 1005000]
    for text in "25.6K", "25.6", "0.0k":
        with pytest.raises(ThresherError, match="number of tokens"):
            token_count(text)


def test_bench_times_a_users_documents(thresher, model_folder, sampled_file, tmp_path, capsys):
    flags = "bench", model_folder, "--calibration", sampled_file, "--length", 2048, "--json"
    (tmp_path / "a.txt").write_text(letters(3000, 1))
    own, built_in = (
        thresher(*flags, *more)["results"] for more in (("--prompts-file", "a.txt"), ())
    )
    assert 0.2 < own[0]["sparsity"] != built_in[0]["sparsity"]
    (tmp_path / "a.txt").write_text(letters(1500, 1))
    assert main([*map(str, flags), "--prompts-file", "a.txt"]) == 1
    assert "no distinct text of 2048 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "case"),
    [
        ("--fp8", "decode 2 x 2048, int4"),
        ("--rule screened", "decode 2 x 2048, int4"),
        ("--draft-tokens 3", "decode 2 x 2048, 3 drafts, int4"),
    ],
)
def test_bench_times_other_kernels_on_planted_data(flags, case, capsys):
    if torch.cuda.is_available():
        pytest.skip("a GPU has other cases")
    assert main(f"bench {flags} --num-q-heads 8 --num-kv-heads 1 --json".split()) == 0
    last = json.loads(capsys.readouterr().out)["results"][-1]
    assert (last["case"], last["sparsity"] > 0.7, last["error"] < 0.01) == (case, True, True)
