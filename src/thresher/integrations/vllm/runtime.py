"""A worker's layers and calibration, and the calls that the front end can make on them."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from vllm import __version__ as vllm_version
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from thresher.attention.options import NEVER, Routing, Skipping
from thresher.calibration.engine import Extras
from thresher.calibration.recorder import Recorder
from thresher.calibration.replay import Layer
from thresher.calibration.samples import Sample
from thresher.gpu.devices import is_hopper
from thresher.integrations.vllm import compat, routing
from thresher.integrations.vllm.layer import Served
from thresher.integrations.vllm.options import Options
from thresher.models.config import ModelConfig
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import Phase

logger = init_logger("vllm.thresher")


def served_layers(vllm_config: Any) -> dict[str, Any]:
    """vLLM's attention modules that use our backend, by name."""
    modules = vllm_config.compilation_config.static_forward_context
    return {n: m for n, m in modules.items() if hasattr(getattr(m, "impl", None), "served")}


def layer_index(name: str) -> int | None:
    numbers = re.findall(r"(?<![^.])\d+(?![^.])", name)
    return int(numbers[0]) if len(numbers) == 1 else None


class Runtime:
    """Made by a worker's first metadata builder, once all its layers exist."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self.config, self.device = vllm_config, device
        self.options, self.recorder = Options.from_environment(), Recorder()
        self.chunk = (0, 0)  # the positions being run while the recorder is active
        model = vllm_config.model_config
        self.model = ModelConfig(model.model, model.hf_config.to_dict())
        self.layers: dict[str, Served] = {}
        for name, module in served_layers(vllm_config).items():
            module.impl.runtime, module.impl.placeholder, served = self, None, module.impl.served
            served.obstacle = served.obstacle or self._obstacle(name, module)
            self.layers[name] = served
            if served.obstacle is None:
                first = get_tensor_model_parallel_rank() * served.num_q_heads
                heads = range(first, first + served.num_q_heads)
                served.layer = Layer(layer_index(name) or 0, name, heads)
        self.eligible = [served for served in self.layers.values() if served.layer]
        self.use(None if self.options.calibrating else self.options.policy(self.model))
        if warning := compat.version_warning(vllm_version):
            logger.warning(warning)
        if self.policy is not None:
            logger.info(self.summary())

    @classmethod
    def of(cls, vllm_config: Any, device: torch.device) -> "Runtime":
        existing = (module.impl.runtime for module in served_layers(vllm_config).values())
        return next(filter(None, existing), None) or cls(vllm_config, device)

    def _obstacle(self, name: str, module: Any) -> str | None:
        shape, served, index = self.model.attention, module.impl.served, layer_index(name)
        if "is_thresher" not in vars(module.attn_backend):
            return "the model wraps its attention backend"
        if index is None or index >= shape.num_layers or "draft" in name or "mtp" in name:
            return "not a layer of the main model"
        heads = served.num_q_heads * self.config.parallel_config.tensor_parallel_size
        if (heads, served.head_dim) != (shape.num_q_heads, shape.head_dim):
            return "its heads differ from the model's"
        return compat.model_obstacle(self.config)

    def _break_even(self) -> routing.BreakEven:
        if self.options.calibrating or self.device.type != "cuda":
            return routing.ALWAYS
        if not is_hopper(self.device):
            return routing.TRITON
        return routing.HOPPER_FP8 if self.eligible[0].fp8 else routing.HOPPER

    def use(self, policy: Policy | None) -> None:
        self.policy, self.routing = policy, Routing(min_prefill_len=NEVER, min_decode_len=NEVER)
        max_len = self.config.model_config.max_model_len
        if policy is not None and self.eligible:
            first = self.eligible[0]
            self.routing = routing.choose_routing(
                policy,
                self._break_even(),
                first.num_q_heads,
                first.num_q_heads // first.num_kv_heads,
                compat.draft_tokens(self.config),
                max_len,
            )
        self.phases = tuple(phase for phase in Phase if self.routing.min_length(phase) < NEVER)
        for served in self.eligible:
            served.skipping = Skipping()
            served.repeats.clear()
            if policy is not None and (layer := served.layer):
                served.skipping = Skipping.from_policy(
                    policy, layer.index, layer.name, layer.heads, max_len, self.device
                )
            for phase in Phase:  # before any graph is captured
                served.stats.counters(phase, self.device)

    def summary(self) -> str:
        """Which layers are sped up, which are not, and why."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name, module in self.config.compilation_config.static_forward_context.items():
            if name in self.layers:
                served = self.layers[name]
                idle = None if served.skips_in(self.phases) else "skipping does not pay or is off"
                groups[served.obstacle or idle].append(name)
            elif hasattr(module, "get_kv_cache_spec"):
                groups[type(module).__name__].append(name)
        lines = [f"Thresher: {self.policy}.", f"{len(groups.pop(None, []))} layers skip tiles."]
        for phase in Phase:
            shortest = self.routing.min_length(phase)
            state = f"skips from {shortest} tokens on" if phase in self.phases else "is dense"
            lines.append(f"{phase.capitalize()} {state}.")
        for reason, names in groups.items():
            labels = (
                name if (index := layer_index(name)) is None else str(index) for name in names
            )
            lines.append(f"On vLLM's own kernel ({reason}): layers {', '.join(labels)}.")
        return "\n  ".join(lines)

    # The methods below are called by name from the front end, with plain data both ways.

    def counts(self) -> dict[str, list[int]]:
        """(seen, skipped) by phase. A layer left dense saw as many tiles as the others."""
        totals = {}
        for phase in Phase:
            pairs = [served.stats.counters(phase, self.device) for served in self.eligible]
            seen, skipped = torch.stack(pairs).T.tolist() if pairs else ([0], [0])
            totals[phase.value] = [max(seen) * len(seen), sum(skipped)]
        return totals

    def reset(self) -> None:
        for served in self.eligible:
            served.stats.reset()

    def use_document(self, document: dict[str, Any] | None) -> None:
        self.use(checkpoint.parse(document, "the calibration") if document else None)

    def watch(self, model: torch.nn.Module) -> None:
        """Shows the recorder each layer's residual stream and the logits it wants."""

        def project(linear: Any, x: Tensor) -> Tensor:
            return linear.quant_method.apply(linear, x)  # its forward would add up all ranks

        for path, module in model.named_modules():
            served = getattr(getattr(module, "impl", None), "served", None)
            if served and served.layer:
                block = path.rpartition(".")[0]
                decoder_layer = model.get_submodule(block.rpartition(".")[0])
                self.recorder.collector.watch(
                    served.layer.index, decoder_layer, model.get_submodule(block), project
                )

        def record(module: Any, _: object, hidden: object) -> None:
            # Only a pipeline's last stage returns a tensor.
            if self.recorder.active and isinstance(hidden, Tensor):
                rows = self.recorder.wanted(*self.chunk).to(hidden.device)
                if len(rows) and (logits := module.compute_logits(hidden[rows])) is not None:
                    self.recorder.record(logits)

        model.register_forward_hook(record)

    def begin(
        self, sample: dict[str, Any], document: dict[str, Any] | None, extras: dict[str, Any]
    ) -> None:
        policy = checkpoint.parse(document, "the calibration") if document else None
        self.recorder.begin(Sample.from_json(sample), policy, Extras(**extras))

    def finish(self) -> dict[str, Any]:
        return self.recorder.finish()

    def collected(self) -> list[dict[str, Any]]:
        return self.recorder.collector.collected()

    def forget(self) -> None:
        self.recorder.forget()


def call(worker: Any, method: str, *args: Any) -> Any:
    """`collective_rpc("thresher", args=(method, ...))` arrives here, on every worker."""
    runtime = Runtime.of(worker.vllm_config, worker.device)
    with torch.inference_mode():
        if method == "watch":
            return runtime.watch(worker.get_model())
        return getattr(runtime, method)(*args)
