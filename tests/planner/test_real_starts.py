"""The planner against what vLLM logged. `record_starts.py` makes starts.json."""

import json

import pytest
from planner.examples import (
    CASES,
    GIB,
    STARTS,
    WITH_ADDITIONS,
    needs_cases,
    plan_with,
    public_records,
)
from planner.start_files import lay_out

AGREED = [record for record in public_records("public-vllm-logs.json") if record["agreed"]]
STATED = [record for record in public_records("more-vllm-starts.json") if "inferred" not in record]
MISSES = {
    # Repacking leaves 15 MiB of the allocator's waste.
    ("mistral-awq", "weights_bytes"): 0.011,
    # On the Transformers backend, RoPE has no table and DeepGEMM no workspace.
    ("thresher-128k-0.35", "weights_bytes"): 0.011,
    ("fp8-on-loading-dense-0.35", "weights_bytes"): 0.025,
    # vLLM charges 49 graphs for the 22 MiB that the allocator reserved during one capture.
    ("mtp-mla", "kv_tokens"): 0.037,
}
"""Errors over 1%, with the causes that the planner does not follow. Its ranges still hold."""


@pytest.mark.parametrize("name", STARTS)
def test_a_recorded_start_is_predicted_from_its_config_and_flags(tmp_path, name):
    real = STARTS[name]["measured"]
    known = {"gpu": real["gpu"], "gpu_memory": real["total_bytes"], "vllm_version": real["vllm"]}
    known |= lay_out(STARTS[name], tmp_path)
    result = plan_with(tmp_path, **known)
    assert result.fits
    for key in "weights_bytes", "kv_tokens":
        assert getattr(result, key) == pytest.approx(real[key], rel=MISSES.get((name, key), 0.01))
        assert result.ranges[key][0] <= real[key] <= result.ranges[key][1]

    budget = real.get("kv_cache_bytes") or real["gpu_blocks"] * result.block_bytes
    given = plan_with(tmp_path, **known, kv_cache_memory_bytes=budget)
    assert (given.gpu_blocks, given.kv_tokens) == (real["gpu_blocks"], real["kv_tokens"])


@pytest.mark.parametrize("start", WITH_ADDITIONS, ids=lambda start: start["name"])
def test_a_start_with_additions_fits_the_smaller_hopper(tmp_path, start):
    result = plan_with(tmp_path, **lay_out(start, tmp_path))
    assert result.fits and not result.notes
    assert (result.workspace_bytes > 0) == start["name"].startswith("thresher")


def planned_like(record, **more):
    options = record["options"] | {
        "tensor_parallel_size": record["tp"],
        "pipeline_parallel_size": record["pp"],
        "kv_cache_dtype": record["kv_dtype"],
        "quantization": "fp8" if record.get("note") == "--quantization fp8" else None,
        "gpu_memory": round(record["gpu_total_gib"] * GIB) if "gpu_total_gib" in record else None,
    }
    names = (
        "gpu",
        "vllm_version",
        "gpu_memory_utilization",
        "max_model_len",
        "max_num_batched_tokens",
    )
    options |= {name: record.get(name) for name in names}
    return plan_with(CASES / "configs" / record["config"], **options | more)


@needs_cases
@pytest.mark.parametrize("record", STATED, ids=lambda record: record["source"][-60:])
def test_a_public_start_is_predicted_from_its_flags(record):
    if "gpu" not in record:  # its log gives only a budget, and what came of it
        budget = round(record["kv_gib"] * GIB)
        result = planned_like(record, kv_cache_memory_bytes=budget)
        real = record.get("kv_tokens") or record["estimated_max_len"]
        assert result.kv_tokens == pytest.approx(real, rel=0.03)
        return
    result = planned_like(record)
    assert result.kv_tokens == pytest.approx(record["kv_tokens"], rel=0.03)
    assert result.ranges["kv_tokens"][0] <= record["kv_tokens"] <= result.ranges["kv_tokens"][1]
    if "did not start" in record.get("note", ""):
        assert "sampler's warm-up" in result.notes[0]
    elif record["gpu_memory_utilization"] <= 0.92:
        assert not result.notes


@needs_cases
@pytest.mark.parametrize(
    "start", public_records("h200-vllm-starts.json"), ids=lambda s: s["config"]
)
def test_a_start_of_a_public_model_is_predicted(start):
    result = plan_with(CASES / "configs" / start["config"], gpu=start["gpu"], **start["options"])
    assert result.kv_tokens == pytest.approx(start["kv_tokens"], rel=0.01)
    assert result.weights_bytes / GIB == pytest.approx(start["weights_gib"], rel=0.01)


def logged(planned, record, budget):
    """What the planner says of the figures in a record, given its settings and a budget."""
    config = json.loads((CASES / "configs" / record["config"]).read_text())
    if record["draft_layers"]:  # the log does not name the draft
        config["num_hidden_layers"] += record["draft_layers"]
    hybrid = "Qwen3." in record["config"]
    result = planned(
        config,
        vllm_version=record["vllm_version"] or ("0.7" if record["cpu_blocks"] else "0.11"),
        tensor_parallel_size=record["tp"],
        data_parallel_size=record["dp"],
        kv_cache_dtype=record["kv_dtype"],
        max_model_len=record["max_model_len"],
        max_num_batched_tokens=record["max_num_batched_tokens"],
        enable_prefix_caching=hybrid and "prefix caching on" in (record["note"] or ""),
        kv_cache_memory_bytes=budget,
    )
    return {
        "gpu_blocks": result.gpu_blocks,
        "cpu_blocks": result.cpu_blocks,
        "kv_tokens": result.kv_tokens,
        "concurrency": round(result.max_concurrency, 2),
        "estimated_max_len": result.longest_context,
        "block_size": result.block_size,
        "computed_bytes_per_token": result.kv_bytes_per_token,
        "computed_bytes_per_block": result.block_bytes,
    }


@needs_cases
@pytest.mark.parametrize("record", AGREED, ids=lambda record: record["source"])
def test_a_public_log_is_reproduced_by_a_budget_within_its_rounding(planned, record):
    block = record["computed_bytes_per_block"]
    if record["kv_gib"] is None:  # this log gives only its blocks
        budgets = [record["gpu_blocks"] * block]
    else:
        low, high = (max(round((record["kv_gib"] + d) * GIB), 1) for d in (-0.005, 0.005))
        budgets = [low, *range(low // block * block + block, high + 1, block)]
    answers = [logged(planned, record, budget) for budget in budgets]
    wanted = {key: record[key] for key in answers[0] if record[key] is not None}
    assert wanted in [{key: answer[key] for key in wanted} for answer in answers]
