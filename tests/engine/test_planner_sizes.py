"""The planner's pages and parameters against vLLM's own. See vllm_sizes.py."""

import json
import os
import re
from itertools import cycle
from pathlib import Path

import pytest
from planner.examples import (
    CONVOLUTIONS,
    GIB,
    OF_EACH_ARCHITECTURE,
    PUBLIC_CONFIGS,
    STARTS,
    WITH_ADDITIONS,
    dense,
    needs_cases,
    needs_todays_models,
    plan_with,
    save,
    todays_models,
)
from planner.start_files import lay_out

import thresher
from thresher.cli.main import main
from thresher.models.architecture import Origin, is_known, read_architecture
from thresher.models.config import ModelConfig
from thresher.planner import EngineSettings, lora, weights
from thresher.planner.parameters import stage_tensors
from thresher.planner.releases import find_release
from thresher.planner.scenario import Scenario
from thresher.planner.source import read_source

COMMON = {
    "kv_cache_memory_bytes": 500 * GIB,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 64,
    "language_model_only": True,
    "async_scheduling": True,
}
LAYOUTS = [
    {},
    {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_prefix_caching": True},
    {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "max_model_len": 1999},
    {"block_size": 128, "enable_prefix_caching": False},
]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}
LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 32}
ONE_DRAFT_LAYER = {"num_nextn_predict_layers": 1}
TWO = {"tensor_parallel_size": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SPECIAL = [
    ("dsa", {"tensor_parallel_size": 4, "decode_context_parallel_size": 4}),
    ("glm-dsa-shared", {"pipeline_parallel_size": 4, "kv_cache_dtype": "fp8_ds_mla"}),
    ("qwen3-moe", {"tensor_parallel_size": 8, "decode_context_parallel_size": 2}),
    ("gemma3", {"pipeline_parallel_size": 3, "kv_cache_dtype": "int8_per_token_head"}),
    ("gemma3", {"disable_hybrid_kv_cache_manager": True}),
    ("gemma3", {"async_scheduling": False}),
    ("qwen3-vl-moe-text", {}),
    ("llama", {"kv_cache_dtype": "int4_per_token_head"}),
    ("llama", {"num_gpu_blocks_override": 9000}),
    ("llama", LORA | TWO),
    ("llama", LORA | TWO | {"fully_sharded_loras": True}),
    ("qwen3-moe", LORA),
    ("qwen3-moe", {"hf_overrides": {"num_hidden_layers": 1, "rope_parameters": YARN}}),
    ("mistral-window", {"block_size": 64}),
    ("mamba-granite", {"enable_prefix_caching": True, "dtype": "float32"}),
    ("mamba-granite", {"mamba_ssm_cache_dtype": "float32"}),
    ("qwen3.5", {"enable_prefix_caching": True, "block_size": 32}),
    ("qwen3.5", {"mamba_cache_dtype": "float32", "mamba_ssm_cache_dtype": "float16"}),
    ("qwen3.5", MTP | TWO | {"enable_prefix_caching": True}),
    ("qwen3.5", NGRAM | {"async_scheduling": None}),
    ("glm-dsa-shared", MTP),
]
V4_DEFAULTS = {"rms_norm_eps": 1e-6, "hc_eps": 1e-6, "swiglu_limit": 10.0, "hidden_act": "silu"}
V4_DEFAULTS |= {"norm_topk_prob": True}
UNBUILT = {"0.26.0": {"qwen3-vl-moe-text"}, "0.35.0": set()}
"""Their pipelines fail to build."""

CANNOT_BUILD = {
    "0.26.0": ("Gemma4", "KimiK3", "MiniMaxM3ForCausalLM", "Step3p7Flash", "MiMoFor", "DeciLM"),
    "0.35.0": ("MiniMaxM3ForCausalLM", "Step3p7Flash", "MiMoFor", "DeciLM"),
}
"""The release lacks these, or they need the model's own code or an older transformers."""


def case(config, options):
    """Quantized kernels need a GPU, and do not bear on the cache. DeepSeek V4 reads the config."""

    def plain(part):
        kept = {k: v for k, v in part.items() if k not in ("quantization_config", "auto_map")}
        return {k: plain(v) if k == "text_config" and v else v for k, v in kept.items()}

    bare = plain(config)
    settings = EngineSettings(**options).fitted_to(read_architecture(ModelConfig("model", bare)))
    demanded = {"kv_cache_dtype": settings.kv_cache_dtype, "block_size": settings.block_size}
    if "compress_ratios" in config:
        demanded["block_size"] = None
        bare |= {"model_type": "deepseek_v4", "quantization_config": {"scale_fmt": "ue8m0"}}
        bare = V4_DEFAULTS | bare
    return {"config": bare, "options": COMMON | options | demanded}


def drafted(folder):
    """Cases whose drafts are models of their own."""
    target = dense(4, 512, 8, 2, 1024, 4096, model_type="llama")
    drafts = {
        "draft_model": dense(2, 256, 4, 2, 512, 4096, model_type="llama"),
        "eagle": target | {"num_hidden_layers": 1},
        "eagle3": target | {"num_hidden_layers": 1, "draft_vocab_size": 1024},
    }
    for method, config in drafts.items():
        path = str(save(folder / f"of-{method}-kind", config))
        speculation = {"method": method, "model": path, "num_speculative_tokens": 2}
        yield method, case(target, TWO | {"speculative_config": speculation})


def usual_cases(version, folder):
    cases = {
        name: case(STARTS[name]["config"], LAYOUTS[1])
        for name in OF_EACH_ARCHITECTURE
        if name not in UNBUILT[version]
    }
    cases |= {
        f"{name} {options}": case(STARTS[name]["config"] | ONE_DRAFT_LAYER, options)
        for name, options in SPECIAL
    }
    cases |= dict(drafted(folder))
    for start in WITH_ADDITIONS:
        options = lay_out(start, folder / start["name"]) | {"async_scheduling": None}
        cases[start["name"]] = case(start["config"], options | {"quantization": None})
        del cases[start["name"]]["options"]["enforce_eager"]
    for path, options in zip(PUBLIC_CONFIGS, cycle(LAYOUTS)):
        cases[path.stem] = case(json.loads(path.read_text()), options)
    unknown = {
        config["architectures"][0]: config
        for name, config in reversed(buildable(version).items())
        if not is_known(ModelConfig(name, config))
    }
    return cases | {name: case(config, TWO) for name, config in unknown.items()}


def buildable(version):
    return {
        name: config
        for name, config in todays_models().items()
        if not config["architectures"][0].startswith(CANNOT_BUILD[version])
    }


def run(vllm, *arguments):
    """With this checkout's package, wherever the engines' environment has installed one from."""
    paths = str(Path(thresher.__file__).parents[1]), vllm.environment["PYTHONPATH"]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_PLUGINS": ""}
    return vllm.output_of(*arguments, timeout=600, **variables)


def ask(vllm, cases, folder):
    (folder / "cases").write_text(json.dumps(cases))
    run(vllm, Path(__file__).with_name("vllm_sizes.py"), folder / "cases", folder / "results")
    return json.loads((folder / "results").read_text())


def differences(one, theirs, version, folder):
    """Pages must agree exactly, and the weights of a known family within 0.2%."""
    if "error" in theirs:
        return {"error": theirs["error"][-1500:]}
    config = {k: v for k, v in one["config"].items() if k != "quantization_config"}
    result = plan_with(save(folder, config), vllm_version=version, **one["options"])
    release, settings = find_release(version), EngineSettings(**one["options"])
    source = read_source(str(folder), settings, release)
    scenario = Scenario(
        source.model, source.quantization, release, settings, None, draft=source.draft
    )
    stages = scenario.stages
    ours = result.to_json() | {
        "parameter_bytes": [sum(map(sum, stage_tensors(scenario, stage))) for stage in stages],
        "draft_bytes": weights.draft_bytes(scenario),
        "adapter_bytes": lora.slots_bytes(scenario, stages[0]),
    }
    errors = {"parameter_bytes": 0.002 if source.model.origin is Origin.FAMILY else 0.01}
    errors["draft_bytes"] = 0.01
    if source.draft and source.draft.standalone:  # vLLM's figure is of parameters alone
        ours["draft_bytes"] = sum(
            map(sum, stage_tensors(scenario.drafter, scenario.drafter.stages[0]))
        )
    return {
        key: (ours[key], value)
        for key, value in theirs.items()
        if ours[key] != pytest.approx(value, rel=errors.get(key, 0), abs=0)
    }


def compare(vllm, cases, folder):
    answers = ask(vllm, cases, folder)
    found = {
        name: differences(one, answers[name], vllm.version, folder / "model")
        for name, one in cases.items()
    }
    wrong = [f"{name}: (ours, vLLM's) {keys}" for name, keys in found.items() if keys]
    assert not wrong, "\n".join(wrong)
    return answers


def test_sizes_and_flags_are_vllms_own(vllm, tmp_path, capsys):
    """One test, so that no two test workers each import the same vLLM."""
    flags = compare(vllm, usual_cases(vllm.version, tmp_path), tmp_path)["flags"]
    assert len(flags) > 250
    missing = tmp_path / "missing.json"
    for flag in flags.keys() - {"-h", "--help", "--config", "--model"}:
        main(["plan", "--", "vllm", "serve", str(missing), flag, *["1"] * flags[flag]])
    refusals = capsys.readouterr().err.splitlines()
    assert [line for line in refusals if re.search("no flag|such option|one model", line)] == []
    for found, mark in (PUBLIC_CONFIGS, needs_cases), (todays_models(), needs_todays_models):
        if not found:
            pytest.skip(f"our own configs agree; for the rest, {mark.kwargs['reason']}")


@pytest.mark.slow
@needs_todays_models
def test_every_model_that_aiconfigurator_lists_has_vllms_own_pages(vllm, tmp_path):
    cases = {name: case(config, {}) for name, config in buildable(vllm.version).items()}
    compare(vllm, cases, tmp_path)


def test_the_installed_vllm_sizes_a_model_that_no_field_describes(vllm, tmp_path):
    options = COMMON | TWO | {"enable_prefix_caching": False}
    flags = EngineSettings(**options).flags()
    printed = run(
        vllm, "-m", "thresher", "plan", save(tmp_path / "model", CONVOLUTIONS), *flags, "--json"
    )
    result = json.loads(printed)
    assert result["weights_source"] == "vllm" and len(result["notes"]) == 1
    # Two of its eight layers attend, with one KV head of 64 on each rank. The six others keep a
    # state, and form three groups of two. vLLM ties its embeddings, which the config does not say.
    page = 64 if vllm.version == "0.35.0" else 16
    assert (result["kv_bytes_per_token"], result["block_size"]) == (2 * 256, page)
    assert result["blocks_per_request"] == 131072 // page + 3
    matrices = 8 * 3 * 512 * 256 + 6 * 4 * 256 * 256 + 2 * 3 * 256 * 256 + 1024 * 256
    rope_table = 131072 * 64
    assert result["weights_bytes"] == pytest.approx(matrices + 2 * rope_table, rel=0.02)
