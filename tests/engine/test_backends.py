"""Whatever stock vLLM starts, we start, on the same backend. See vllm_backends.py."""

import json
from itertools import product
from pathlib import Path

import pytest
from planner.examples import dense, save

GPUS = {"T4": (7, 5), "A100": (8, 0), "L40S": (8, 9), "H100": (9, 0), "B200": (10, 0)}
CACHES = {
    "auto": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "float32": {"dtype": "float32"},
}
SKIPPING = {"algorithm": "skip_softmax", "threshold_scale_factor": 9}
CALIBRATED = {"sparse_attention_config": {"config_groups": {"a": SKIPPING}}}


def text(family, kind, head_size, **more):
    return dense(2, 512, 8, 2, 512, 1024, family, model_type=kind, head_dim=head_size, **more)


def multimodal(family, kind, part):
    nested = {"text_config": part, "vision_config": {}}
    return {"architectures": [f"{family}ForConditionalGeneration"], "model_type": kind} | nested


def families():
    """Each one's config, and its two attention layers."""
    windowed = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
    gemma3 = text("Gemma3", "gemma3_text", 256, **windowed)
    gemma4 = text("Gemma4", "gemma4_text", 256, global_head_dim=512, **windowed)

    def two(size, last=None, window=None, **both):
        return [{"head_size": size, "window": window} | both, {"head_size": last or size} | both]

    return {
        "llama": (text("Llama", "llama", 128), two(128)),
        "phi3": (text("Phi3", "phi3", 96, pad_token_id=0), two(96)),
        "alibi": (text("Llama", "llama", 64), two(64, alibi=True)),
        "gpt-oss": (text("GptOss", "gpt_oss", 64, **windowed), two(64, window=128, sinks=True)),
        "gemma3": (multimodal("Gemma3", "gemma3", gemma3), two(256, window=128)),
        "gemma4": (gemma4, two(256, 512, window=128)),
    }


def run(vllm, script, *arguments):
    vllm.output_of(Path(__file__).with_name(script), *arguments, VLLM_PLUGINS="")


def walk(vllm, folder):
    cases = {}
    for family, (config, layers) in families().items():
        (folder / family).mkdir()
        save(folder / family, config | CALIBRATED)
        for gpu, cache in product(GPUS, CACHES):
            options = {"max_model_len": 4096, "dtype": "float16" if gpu == "T4" else "bfloat16"}
            cases[f"{family} {gpu} {cache}"] = {
                "model": str(folder / family),
                "layers": layers,
                "gpu": GPUS[gpu],
                "options": options | CACHES[cache],
            }
    (folder / "cases").write_text(json.dumps(cases))
    run(vllm, "vllm_backends.py", folder / "cases", folder / "results")
    return json.loads((folder / "results").read_text())


def test_whatever_stock_starts_we_start_on_the_same_backend(vllm, tmp_path):
    results = walk(vllm, tmp_path)
    started = {name: both for name, both in results.items() if "error" not in both["stock"]}
    assert len(started) >= 80
    ours = {name: both["ours"] for name, both in started.items()}
    assert {name: own.get("backends") or own for name, own in ours.items()} == {
        name: both["stock"]["backends"] for name, both in started.items()
    }

    def sped_up(name):
        return ours[name]["backends"][-1], ours[name]["ours"], ours[name]["why"]

    assert sped_up("llama H100 auto") == sped_up("llama H100 fp8") == ("FLASH_ATTN", [0, 1], None)
    assert sped_up("llama B200 auto") == sped_up("llama L40S fp8") == ("FLASHINFER", [0, 1], None)
    assert sped_up("gpt-oss A100 auto") == ("TRITON_ATTN", [1], None)
    assert sped_up("alibi H100 auto") == ("FLASH_ATTN", [], None)
    for name, why in {
        "gemma3 H100 auto": "over media",
        "llama A100 fp8": "without FP8 arithmetic",
        "llama H100 e5m2": "fp8_e5m2",
        "llama T4 auto": "older than Ampere",
    }.items():
        assert why in ours[name]["why"]
        assert not ours[name]["ours"]


@pytest.mark.parametrize(
    "vllm", [pytest.param("0.26.0", marks=pytest.mark.slow), "0.35.0"], indirect=True
)
def test_each_real_builder_is_handed_the_other_requests(vllm, tmp_path):
    save(tmp_path, text("Llama", "llama", 128) | CALIBRATED)
    run(vllm, "vllm_builders.py", tmp_path)
