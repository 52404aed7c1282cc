"""Builds attention layers as vLLM would on each GPU: python vllm_backends.py CASES RESULTS

The platform, the choice of backend and the layers' classes are vLLM's own for CUDA. Only the
compiled libraries are blanks, and the GPU is a compute capability. Our kernels' own limits on heads
and types are not met here, since the layers lie on the CPU.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch

from thresher.collect.meta.stand_in import Blanks

LIBRARIES = "flashinfer", "cutlass", "quack", "tilelang", "torchvision", "cuda"
EXTENSIONS = "_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"


class Gpu:
    capability = 9, 0


def pretend():
    for name in "transformers.processing_utils", "xgrammar":  # they must see what is absent
        import_module(name)
    sys.meta_path.insert(0, Blanks(LIBRARIES))
    sys.modules.update({f"vllm.{name}": MagicMock() for name in EXTENSIONS})
    torch.ops._C = torch.library.register_fake = MagicMock()
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": lambda device_id=0: DeviceCapability(*Gpu.capability),
        "get_device_name": lambda device_id=0: "GPU",
        "get_device_total_memory": lambda device_id=0: 80 << 30,
        "device_count": lambda: 1,
        "is_pin_memory_available": lambda: False,
        "import_kernels": lambda: None,
    }
    members = {name: staticmethod(answer) for name, answer in answers.items()}
    platforms._current_platform = type("Pretended", (CudaPlatformBase,), members)()
    from vllm import config
    from vllm.model_executor.models import registry
    from vllm.utils import flashinfer

    config.vllm.HAS_TRITON = True
    layer = import_module("vllm.v1.attention.backends.flashinfer")
    layer._get_multi_ctas_kv_counter_buffer = MagicMock()  # which 0.35 allocates on the GPU
    flashinfer.has_nvidia_artifactory = lambda: True  # which would ask the network
    registry._run_in_subprocess = lambda inspect: inspect()  # which would lack all of this


def forget_gpu():
    """vLLM remembers its answers about the GPU."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.v1.attention", "vllm.utils.flashinfer")):
            for value in list(vars(module).values()):
                if hasattr(value.__class__, "cache_clear"):
                    value.cache_clear()


def configure(case):
    from vllm.engine.arg_utils import EngineArgs

    options = {"skip_tokenizer_init": True, "enforce_eager": True} | case["options"]
    config = EngineArgs(case["model"], **options).create_engine_config()
    config.device_config.device = torch.device("cpu")
    return config


def layers(config, kinds):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.compilation_config.static_forward_context = {}
    model = config.model_config
    sizes = model.hf_text_config.num_attention_heads, model.hf_text_config.num_key_value_heads
    with set_current_vllm_config(config), set_default_torch_dtype(model.dtype):
        return [
            Attention(
                sizes[0],
                kind["head_size"],
                1.0,
                sizes[1],
                [1.0] * sizes[0] if kind.get("alibi") else None,
                cache_config=config.cache_config,
                per_layer_sliding_window=kind.get("window"),
                prefix=f"model.layers.{index}.attn",
                **({"sinks": torch.zeros(sizes[0])} if kind.get("sinks") else {}),
            )
            for index, kind in enumerate(kinds)
        ]


def outcome(config, kinds):
    try:
        built = layers(config, kinds)
    except (ValueError, AssertionError, NotImplementedError) as error:
        return {"error": repr(error)}
    found = {"backends": [layer.attn_backend.get_name() for layer in built]}
    if "THRESHER" in os.environ:
        from thresher.integrations.vllm.selection import current_worker

        worker = current_worker(config)
        worker.keeps_copy()  # which makes it look at its layers
        found |= {"why": worker.obstacle, "ours": [layer.index for layer in worker.ours.values()]}
    return found


def main(cases, results):
    pretend()
    cases, configs, answers = json.loads(Path(cases).read_text()), {}, {}

    def walk(side):
        for name, case in cases.items():
            Gpu.capability = case["gpu"]
            forget_gpu()
            try:
                configs[name] = configs.get(name) or configure(case)
            except Exception as error:  # 0.26 cannot read today's config of Gemma 4
                answers.setdefault(name, {})[side] = {"error": repr(error)}
            else:
                answers.setdefault(name, {})[side] = outcome(configs[name], case["layers"])

    walk("stock")
    from thresher.integrations.vllm import plugin

    os.environ["THRESHER"] = "1"
    plugin.register()
    walk("ours")
    Path(results).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
