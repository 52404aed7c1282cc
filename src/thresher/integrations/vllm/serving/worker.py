"""What a worker's layers share: the options, the calibration and one `SparseAttention`."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, Self

import torch
from vllm import __version__ as vllm_version
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from thresher.attention import backends
from thresher.attention.api import SparseAttention
from thresher.attention.call import Spec
from thresher.attention.thresholds import Calibrated, Skipping
from thresher.calibration.coverage import not_verified, setup_of
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.memory import outside_pools
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serving import padding
from thresher.integrations.vllm.serving.layer import Layer
from thresher.models.config import ModelConfig, local_folder
from thresher.policy.checkpoint import Policy
from thresher.policy.routing import MAX_DECODE_ROWS, Routing
from thresher.policy.rule import SCREENED, DecodeScreen, Phase, Rule
from thresher.policy.workspace import engine_capacity

logger = init_logger("vllm.thresher")


def _modules(vllm_config: Any) -> dict[str, Any]:
    """vLLM's attention modules that use our backend, by name."""
    modules = vllm_config.compilation_config.static_forward_context
    return {n: m for n, m in modules.items() if hasattr(getattr(m, "impl", None), "worker")}


def layer_index(name: str) -> int | None:
    numbers = re.findall(r"(?<![^.])\d+(?![^.])", name)
    return int(numbers[0]) if len(numbers) == 1 else None


class Worker:
    """Made with a worker's first layer, and started once all of them exist."""

    def __init__(self, vllm_config: Any) -> None:
        self.config, self.options = vllm_config, Options.current()
        model = vllm_config.model_config
        self.model = ModelConfig(model.model, model.hf_config.to_dict())
        self._copy_obstacle, policy = padding.obstacle(vllm_config), self._first_policy()
        if policy and policy.rule.copies_keys and self._copy_obstacle:
            logger.warning("Thresher keeps no key copy with %s.", self._copy_obstacle)
            policy = policy.with_screen(DecodeScreen.EXACT)
        self.policy: Policy | None = policy
        self.layers: dict[str, Layer] = {}
        self.ours: dict[str, Layer] = {}  # those with no obstacle
        self._attentions: dict[object, SparseAttention] = {}  # by kind of layer, where any skips
        self._siblings: dict[object, SparseAttention] = {}

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        existing = (module.impl.worker for module in _modules(vllm_config).values())
        return next(existing, None) or cls(vllm_config)

    def _first_policy(self) -> Policy | None:
        return self.options.policy(self.model)

    @property
    def copies_keys(self) -> bool:
        return self.policy is not None and self.policy.rule.copies_keys

    def spec(self, layer: Layer, device: torch.device, rule: Rule) -> Spec:
        model, scheduler = self.config.model_config, self.config.scheduler_config
        batch = scheduler.max_num_seqs, scheduler.max_num_batched_tokens, model.max_model_len
        kv_dtype = torch.float8_e4m3fn if layer.fp8 else model.dtype
        return Spec(engine_capacity(layer.shape, *batch), rule, device, model.dtype, kv_dtype)

    def kernel_obstacle(self, layer: Layer) -> str | None:
        rule = self.policy.rule if self.policy else SCREENED
        try:
            backends.choose(self.spec(layer, self.config.device_config.device, rule))
        except ThresherError as error:
            return str(error)
        return None

    def start(self, device: torch.device) -> None:
        """The first call comes from the run by whose peak vLLM sizes its cache, so that counts our
        workspace. Later calls do nothing."""
        if self.layers:
            return
        self.device = device
        for name, module in _modules(self.config).items():
            layer = self.layers[name] = module.impl.own
            layer.obstacle = layer.obstacle or self._obstacle(name, module)
            if layer.obstacle is None:
                self.ours[name], layer.index = layer, layer_index(name) or 0
        self.use(self.policy)
        if warning := compat.version_warning(vllm_version):
            logger.warning(warning)
        if self.policy is not None:
            logger.info(self.summary())
            for difference in self._not_verified(self.policy):
                logger.warning("Thresher is beyond its calibration: %s.", difference)

    def _not_verified(self, policy: Policy) -> list[str]:
        model, cache = self.config.model_config, self.config.cache_config
        loaded = replace(self.model, folder=local_folder(model.model, model.revision))
        setup = setup_of(loaded, cache.cache_dtype, model.quantization)
        return not_verified(policy, setup, model.max_model_len, lora=bool(self.config.lora_config))

    def _obstacle(self, name: str, module: Any) -> str | None:
        shape, layer, index = self.model.attention, module.impl.own, layer_index(name)
        if "is_thresher" not in vars(module.attn_backend):
            return "the model wraps its attention backend"
        if index is None or index >= shape.num_layers or "draft" in name or "mtp" in name:
            return "not a layer of the main model"
        heads = layer.shape[0] * self.config.parallel_config.tensor_parallel_size
        if (heads, layer.shape[2]) != (shape.num_q_heads, shape.head_dim):
            return "its heads differ from the model's"
        return compat.model_obstacle(self.config)

    @staticmethod
    def heads_of(layer: Layer) -> range:
        first = get_tensor_model_parallel_rank() * layer.shape[0]
        return range(first, first + layer.shape[0])

    def _routing_for(self, spec: Spec, policy: Policy) -> Routing:
        capacity, drafts = spec.capacity, compat.draft_tokens(self.config)
        break_even = backends.choose(spec).kind.break_even(spec)
        routing = Routing.for_decode(capacity.group, drafts)
        if spec.device.type == "cuda":
            routing = Routing.for_engine(capacity.num_q_heads, capacity.group, drafts)
            if capacity.group > MAX_DECODE_ROWS:
                break_even = break_even._replace(decode=1.0)
        return routing.where_it_pays(policy, break_even, self.config.model_config.max_model_len)

    def use(self, policy: Policy | None) -> None:
        self.policy = policy
        self._siblings.clear()
        self._attentions.clear()
        outside_pools(self.device, self._allocate)

    def _allocate(self) -> None:
        """All our memory on the device, before any graph is captured."""
        kinds: dict[object, dict[int, str]] = defaultdict(dict)
        for name, layer in self.ours.items():
            kinds[layer.kind][layer.index], layer.skipping = name, Skipping()
            for phase in Phase:
                layer.stats.counters(phase, self.device)
        if self.policy is None:
            return
        max_len = self.config.model_config.max_model_len
        for kind, names in kinds.items():
            layers = [self.ours[name] for name in names.values()]
            spec = self.spec(layers[0], self.device, self.policy.rule)
            if not (routing := self._routing_for(spec, self.policy)).phases():
                continue
            heads = self.heads_of(layers[0])
            thresholds = Calibrated(self.policy, heads, max_len, self.device, names)
            self._attentions[kind] = SparseAttention.from_spec(spec, routing, thresholds)
            for layer in layers:
                layer.skipping = thresholds(layer.index)

    def attention_for(self, builder: object, layer: Layer) -> SparseAttention | None:
        """Each group of layers has a page table of its own, and so needs its own plan."""
        if builder not in self._siblings and layer.kind in self._attentions:
            sibling = self._attentions[layer.kind].sibling
            self._siblings[builder] = outside_pools(self.device, sibling)
        return self._siblings.get(builder)

    def summary(self) -> str:
        """Which layers are sped up, which are not, and why."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name, module in self.config.compilation_config.static_forward_context.items():
            if name in self.layers:
                layer = self.layers[name]
                attention = self._attentions.get(layer.kind)
                skips = attention and layer.skipping.skips_in(attention.routing.phases())
                idle = None if skips else "skipping does not pay or is off"
                groups[layer.obstacle or idle].append(name)
            elif hasattr(module, "get_kv_cache_spec"):
                groups[type(module).__name__].append(name)
        lines = [f"Thresher: {self.policy}.", f"{len(groups.pop(None, []))} layers skip tiles."]
        for attention in self._attentions.values():
            lines.append(f"Backend {attention.backend}.")
            lines.append(f"The workspace takes {attention.workspace_bytes / 2**20:.0f} MiB.")
            for phase in Phase:
                skipping = f"skips from {attention.routing.min_length(phase)} tokens on"
                state = skipping if phase in attention.routing.phases() else "is dense"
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
            pairs = [layer.stats.counters(phase, self.device) for layer in self.ours.values()]
            seen, skipped = torch.stack(pairs).T.tolist() if pairs else ([0], [0])
            totals[phase.value] = [max(seen) * len(seen), sum(skipped)]
        return totals

    def reset(self) -> None:
        for layer in self.ours.values():
            layer.stats.reset()


def call(vllm_worker: Any, method: str, *args: Any) -> Any:
    """`collective_rpc("thresher", args=(method, ...))` arrives here, on every worker."""
    worker = Worker.of(vllm_worker.vllm_config)
    worker.start(vllm_worker.device)
    with torch.inference_mode():
        if method == "watch":
            args = (vllm_worker.get_model(),)
        return getattr(worker, method)(*args)
