"""Sets up a case of each route in the vLLM that is installed, on a CPU, and prints what it saw."""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import latent_standin
import torch
import vllm
from vllm.config import get_current_vllm_config

from thresher.collect import registry, shapes
from thresher.collect.operators.measure import measure
from thresher.collect.tables import TABLES, Case
from thresher.models.config import ModelConfig

DENSE = ModelConfig(
    "dense",
    {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 48}
    | {"layer_types": ["full_attention", "sliding_attention"]}
    | {"num_experts": 8, "num_experts_per_tok": 2},
)
MLA = {
    "architectures": ["TheirOwnForCausalLM"],
    "model_type": "their_own",
    "auto_map": {"AutoConfig": "their_code.Config"},
    "quantization_config": {"quant_method": "unheard_of"},
    **{"hidden_size": 128, "num_attention_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 4096},
}
DSA = MLA | {"index_topk": 512, "index_n_heads": 32, "index_head_dim": 128}
PROMPTS = {"batch_size": 3, "isl": 70, "step": 0}
STEPS = {"batch_size": 3, "isl": 1, "step": 129}


def sized(found, table, sizes, **key):
    shape = next(s for s in found if s.table == table and key.items() <= s.key.items())
    return Case(table, shape.key | sizes, shape.config)


def module_of(case):
    return registry.route(TABLES[case.table].operator, vllm.__version__).module


def prepare(case):
    return import_module(f"thresher.collect.operators.{module_of(case)}").prepare(case)


def attention_error(case):
    """A prompt's keys are read back through the slots and the page table that we made up."""
    with prepare(case) as ((call,), _):
        q, k, v = (x.view(3, 70, -1, 64).transpose(1, 2).float() for x in call.args)
        distance = torch.arange(70)[:, None] - torch.arange(70)
        mask = (distance >= 0) & (distance < (case.key["window_size"] or 70))
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return float((call().view(3, 70, 4, 64).transpose(1, 2) - expected).abs().max())


def module_facts(case):
    with prepare(case) as ((call,), _):
        config = get_current_vllm_config()
        layers = config.compilation_config.static_forward_context.values()
        return {
            "layer": type(call.func).__name__,
            "auto_map": getattr(config.model_config.hf_config, "auto_map", None),
            "cache_widths": sorted(layer.kv_cache.shape[-1] for layer in layers),
            "caches_vary": all(layer.kv_cache.float().std() > 0.5 for layer in layers),
            "k_scales": [float(layer._k_scale) for layer in layers if hasattr(layer, "_k_scale")],
        }


def local_experts(case):
    """vLLM's wheels have no CPU kernels for experts, so the layer is only built."""
    with (
        mock.patch.object(torch.ops._C, "prepack_moe_weight", create=True),
        prepare(case) as (calls, _),
    ):
        return len(calls[0].func.routed_experts.w13_weight), len(calls)


def main(scratch):
    latent_standin.install()
    tempfile.tempdir = scratch
    found = shapes.of_model(DENSE, [1, 2])
    found += [s for d in (MLA, DSA) for s in shapes.modules(ModelConfig("m", d), 1, ["bfloat16"])]
    timed = [
        sized(found, "gemm", {"m": 3}),
        sized(found, "context_attention", PROMPTS),
        sized(found, "generation_attention", STEPS),
        sized(found, "mla_context_module", PROMPTS),
        sized(found, "mla_generation_module", STEPS),
    ]
    seen = {"timed": {module_of(case): min(measure(module_of(case), case)[0]) for case in timed}}
    seen["attention_errors"] = [
        attention_error(sized(found, "context_attention", PROMPTS, window_size=window))
        for window in (0, 48)
    ]
    for kind in ("mla", "dsa"):
        seen[kind] = module_facts(sized(found, f"{kind}_generation_module", STEPS))
    seen["experts"] = [
        local_experts(sized(found, "moe", {"num_tokens": 5}, moe_ep_size=ranks, distribution=name))
        for ranks, name in ((1, "balanced"), (2, "power_law_1.2"))
    ]
    broken = timed[3]
    try:
        measure(module_of(broken), Case(broken.table, broken.key, MLA | {"hidden_size": "wide"}))
    except Exception as error:
        seen["failure"] = type(error).__name__
    seen["left"] = [path.name for path in Path(scratch).glob("tmp*")]
    print(json.dumps(seen))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
