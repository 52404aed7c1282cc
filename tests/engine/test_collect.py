"""The collector's routes in the real vLLM, as far as a CPU can take them."""

import json
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "collect/in_vllm.py"


def test_every_route_sets_up_vllm_s_own_layers(vllm, tmp_path):
    seen = json.loads(vllm.output_of(SCRIPT, tmp_path).splitlines()[-1])
    suffix, dsa_layer = {
        "0.26.0": ("v1", "DeepseekV2MLAAttention"),
        "0.35.0": ("v2", "DeepseekV32Attention"),
    }[vllm.version]
    assert list(seen["timed"]) == ["gemm", f"attention_{suffix}", f"mla_{suffix}"]
    assert min(seen["timed"].values()) > 0
    assert max(seen["attention_errors"]) < 0.03
    sound = {"auto_map": None, "caches_vary": True, "k_scales": [1.0]}
    assert seen["mla"] == sound | {"layer": "DeepseekV2MLAAttention", "cache_widths": [576]}
    assert seen["dsa"] == sound | {"layer": dsa_layer, "cache_widths": [132, 576]}
    assert seen["experts"] == [[8, 1], [4, 8]]
    assert seen["failure"]
    assert seen["left"] == []
