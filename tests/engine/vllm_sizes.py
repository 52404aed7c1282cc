"""Asks vLLM for its own sizes: python vllm_sizes.py cases.json results.json

vLLM builds each model on the meta device as one rank of its layout, with its draft and its slots
for adapters, and its own functions turn the layers' caches into pages.
"""

import gc
import json
import sys
import tempfile
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch

from thresher.collect.meta import stand_in


def with_draft(config, stage):
    """The draft's own parameters: those that it does not share with the target."""
    from vllm.config import replace
    from vllm.model_executor.model_loader.utils import initialize_model

    from thresher.collect.meta import model

    speculation = config.speculative_config
    if speculation.method == "ngram":
        return stage, 0
    own = speculation.draft_model_config
    if speculation.method == "draft_model":
        draft = initialize_model(replace(config, model_config=own), prefix="draft_model")
        shared = ()
    else:
        draft = initialize_model(config, model_config=own)
        shared = "embed_tokens", "shared_head.head", *["lm_head"] * (speculation.method != "eagle3")
    sizes = (p.nbytes for name, p in draft.named_parameters() if not any(s in name for s in shared))
    return model.cached_layers(config, stage.model), sum(sizes)


def adapter_bytes(config, model):
    from vllm.lora import model_manager
    from vllm.lora.layers.fused_moe import FusedMoEKernelModularImpl, LoRAExpertsMixin

    model_manager.get_punica_wrapper = MagicMock()
    for module in model.modules():
        if hasattr(module, "moe_kernel"):  # the experts' adapters wrap their kernel
            module.moe_kernel = MagicMock(is_monolithic=False)
            module.moe_kernel.impl.__class__ = FusedMoEKernelModularImpl
            module.moe_kernel.fused_experts.__class__ = LoRAExpertsMixin
    manager = model_manager.create_lora_manager(
        model,
        max_num_seqs=1,
        max_num_batched_tokens=1,
        vocab_size=config.model_config.get_vocab_size(),
        lora_config=config.lora_config,
        vllm_config=config,
        device=torch.device("meta"),
    )
    slots = {}
    for module in manager.modules.values():
        for name, value in vars(module).items():
            if name.endswith("_stacked") and not isinstance(value, list):
                slots |= {id(t): t.nbytes for t in (value if isinstance(value, tuple) else [value])}
    return sum(slots.values())


def sizes(case, folder):
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from thresher.collect.meta import model

    (folder / "config.json").write_text(json.dumps(case["config"]))
    config = model.configure(str(folder), case["options"])
    answer = {"max_model_len": config.model_config.max_model_len}
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        count = config.parallel_config.pipeline_parallel_size
        stages = [model.build(config, stage) for stage in range(count)]
        answer["parameter_bytes"] = [sum(p.nbytes for p in s.model.parameters()) for s in stages]
        with torch.device("meta"):
            if config.speculative_config:
                stages[-1], answer["draft_bytes"] = with_draft(config, stages[-1])
            if config.lora_config:
                answer["adapter_bytes"] = adapter_bytes(config, stages[0].model)
        return answer | model.capacity(config, stages, case["options"]["kv_cache_memory_bytes"])


def server_flags():
    """Each spelling of each flag of `vllm serve`, and whether it takes a value."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    folder = Path(find_spec("vllm").origin).with_name("entrypoints")
    package = "common" if (folder / "common/cli_args.py").exists() else "openai"
    parser = import_module(f"vllm.entrypoints.{package}.cli_args").make_arg_parser(
        FlexibleArgumentParser()
    )
    return {name: one.nargs != 0 for one in parser._actions for name in one.option_strings}


def main(cases, results):
    stand_in.install(Path(results).parent)
    gc.disable()
    answers = {"flags": server_flags()}
    for name, case in json.loads(Path(cases).read_text()).items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                answers[name] = sizes(case, Path(folder))
            except Exception:
                answers[name] = {"error": traceback.format_exc()}
    Path(results).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
