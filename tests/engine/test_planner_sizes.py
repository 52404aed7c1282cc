"""The planner's pages, blocks and parameters against vLLM's own. See vllm_sizes.py."""

import json
import subprocess
from itertools import cycle
from pathlib import Path

import pytest
from planner.examples import (
    GIB,
    OF_EACH_ARCHITECTURE,
    PUBLIC_CONFIGS,
    STARTS,
    needs_cases,
    plan_with,
    save,
)

from thresher.models.architecture import read_architecture
from thresher.models.config import ModelConfig
from thresher.models.quantization import Quantization
from thresher.planner import EngineSettings
from thresher.planner.parameters import stage_tensors
from thresher.planner.releases import find_release
from thresher.planner.scenario import Scenario

COMMON = {
    "kv_cache_memory_bytes": 70 * GIB,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 64,
    "language_model_only": True,
}
LAYOUTS = [
    {},
    {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_prefix_caching": True},
    {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "max_model_len": 1999},
    {"block_size": 128, "enable_prefix_caching": False},
]
SPECIAL = {
    "dsa": {"tensor_parallel_size": 4, "decode_context_parallel_size": 4},
    "glm-dsa-shared": {"pipeline_parallel_size": 4, "kv_cache_dtype": "fp8_ds_mla"},
    "qwen3-moe": {"tensor_parallel_size": 8, "decode_context_parallel_size": 2},
    "gemma3": {"pipeline_parallel_size": 3, "kv_cache_dtype": "int8_per_token_head"},
    "qwen3-vl-moe-text": {},  # vLLM 0.26 fails to build its pipeline
    "llama": {"kv_cache_dtype": "int4_per_token_head"},
    "mistral-window": {"block_size": 64},
    "mamba-granite": {"enable_prefix_caching": True, "dtype": "float32"},
    "qwen3.5": {"enable_prefix_caching": True, "block_size": 32},
}


def case(config, options):
    """Quantized kernels need a GPU, and do not bear on the cache."""
    plain = {k: v for k, v in config.items() if k not in ("quantization_config", "auto_map")}
    return {"config": plain, "options": COMMON | options}


OWN_CASES = {name: case(STARTS[name]["config"], LAYOUTS[1]) for name in OF_EACH_ARCHITECTURE}
OWN_CASES |= {name: case(STARTS[name]["config"], options) for name, options in SPECIAL.items()}
PUBLIC_CASES = {
    path.stem: case(json.loads(path.read_text()), options)
    for path, options in zip(PUBLIC_CONFIGS, cycle(LAYOUTS))
}


def ask(vllm, folder):
    cases, results = folder / "cases", folder / "results"
    cases.write_text(json.dumps(OWN_CASES | PUBLIC_CASES))
    command = [vllm.python, Path(__file__).with_name("vllm_sizes.py"), cases, results]
    done = subprocess.run(
        command, env=vllm.environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(results.read_text())


def compare(cases, answers, version, folder):
    for name, one in cases.items():
        theirs = dict(answers[name])
        assert "error" not in theirs, f"{name}: {theirs['error']}"
        parameters = theirs.pop("parameter_bytes")
        result = plan_with(save(folder, one["config"]), vllm_version=version, **one["options"])
        assert {key: getattr(result, key) for key in theirs} == theirs, name

        model = read_architecture(ModelConfig(name, one["config"]))
        settings = EngineSettings(**one["options"])
        scenario = Scenario(model, Quantization(), find_release(version), settings, None)
        ours = [sum(map(sum, stage_tensors(scenario, stage))) for stage in scenario.stages]
        assert ours == pytest.approx(parameters, rel=0.002), name


def test_sizes_are_vllms_own(vllm, tmp_path):
    """One test, so that no two test workers each import the same vLLM."""
    compare(OWN_CASES | PUBLIC_CASES, ask(vllm, tmp_path), vllm.version, tmp_path)
    if not PUBLIC_CASES:
        pytest.skip(f"our own configs agree; the rest {needs_cases.kwargs['reason']}")
