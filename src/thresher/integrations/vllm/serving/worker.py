"""What a worker's layers share: the options, the calibration and one `SparseAttention`."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from vllm import __version__ as vllm_version
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from wrapt import wrap_function_wrapper

from thresher.attention import backends
from thresher.attention.api import SparseAttention
from thresher.attention.call import Spec
from thresher.attention.thresholds import Calibrated, Skipping
from thresher.calibration.coverage import not_verified, setup_of
from thresher.errors import ThresherError
from thresher.gpu.switches import switched_graphs
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.memory import outside_pools
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serving import obstacles, padding, racing
from thresher.integrations.vllm.serving.between import Between
from thresher.integrations.vllm.serving.layer import Layer, layer_index
from thresher.integrations.vllm.serving.summary import summary
from thresher.integrations.vllm.serving.traffic import Traffic
from thresher.models.config import local_folder
from thresher.paging import key_copy
from thresher.policy.calibration import Calibration
from thresher.policy.checkpoint import Policy
from thresher.policy.lead import Lead
from thresher.policy.pace import Pace
from thresher.policy.routing import Routing
from thresher.policy.rule import BLOCK_ROWS, MAX_DECODE_ROWS, SCREENED, DecodeScreen, Phase, Rule
from thresher.policy.workspace import engine_capacity

logger = init_logger("vllm.thresher")


def _modules(vllm_config: Any) -> dict[str, Any]:
    """vLLM's attention modules that use our backend, by name."""
    modules = vllm_config.compilation_config.static_forward_context
    return {n: m for n, m in modules.items() if hasattr(getattr(m, "impl", None), "worker")}


class Worker:
    """Made with vLLM's worker or its first layer, and started once all its layers exist."""

    _by_layers: ClassVar[WeakValueDictionary[int, Any]] = WeakValueDictionary()

    def __init__(self, vllm_config: Any) -> None:
        self.config, self.options = vllm_config, Options.current()
        self.model, self.traffic = obstacles.model_of(vllm_config), Traffic()
        self.obstacle: str | None = None  # why the whole engine is stock vLLM
        self.policy: Policy | None = self._first_policy()
        self.layers: dict[str, Layer] = {}
        self.ours: dict[str, Layer] = {}  # those with no obstacle
        self.attentions: dict[object, SparseAttention] = {}  # by kind of layer, where any skips
        self.leads: dict[object, Lead | None] = {}  # the same, None without a race
        self.paces: dict[object, Pace] = {}  # of those with a race, once vLLM has warmed up
        self.between = Between()
        self._siblings: dict[object, SparseAttention] = {}
        self._copy_bits = self._wanted_bits()  # 0 without a key copy
        self.no_copy: str | None = None  # why it keeps no key copy, though its rule has one
        self._started = self._followed = False

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        """A draft model has a config of its own, but shares the table of layers."""
        key = id(vllm_config.compilation_config.static_forward_context)
        return cls._by_layers.get(key) or cls._by_layers.setdefault(key, cls(vllm_config))

    def follow(self, vllm_worker: Any) -> None:
        """From now on it sees each step's requests. The runner's wrappers keep it alive."""

        def load(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> None:
            method(*args, **kwargs)
            if compat.writes_its_cache(vllm_worker.get_model()):
                self._drop_copy("a model that writes its cache itself")

        def profile(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            self._survey()  # a race must not count in the peak that sizes the cache
            self._race(vllm_worker.device)
            return method(*args, **kwargs)

        def capture(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            with switched_graphs():
                return method(*args, **kwargs)

        def warm_up(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            modules = _modules(self.config)
            with self.between.timing({own.index: modules[n].impl for n, own in self.ours.items()}):
                result = method(*args, **kwargs)
            self._find_paces()
            return result

        self._followed = True
        if vllm_worker.device.type == "cuda":
            wrap_function_wrapper(vllm_worker, "determine_available_memory", profile)
            wrap_function_wrapper(vllm_worker.model_runner, "capture_model", capture)
        wrap_function_wrapper(vllm_worker, "load_model", load)
        wrap_function_wrapper(vllm_worker, "compile_or_warm_up_model", warm_up)
        compat.after_inputs(vllm_worker.model_runner, self.traffic.begin)
        compat.copy_with_pages(vllm_worker.model_runner, self._key_copies)

    def _first_policy(self) -> Policy | None:
        found = obstacles.policy_or_obstacle(self.config, self.options)
        if not isinstance(found, str):
            return found
        self.obstacle = found
        return None

    def _wanted_bits(self) -> int:
        return self.policy.rule.decode_screen.bits if self.policy else 0

    def _drop_copy(self, reason: str | None) -> None:
        if reason and self._copy_bits:
            self._copy_bits, self.no_copy = 0, reason
            self.policy = self.policy and self.policy.with_screen(DecodeScreen.EXACT)
            for layer in self.layers.values():
                layer.copy_keys(0)

    def _key_copies(self) -> list[Tensor]:
        modules = _modules(self.config)
        copying = (name for name, layer in self.layers.items() if layer.copy_bits)
        return [key_copy.in_padding(modules[name].kv_cache, self._copy_bits) for name in copying]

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

    def _survey(self) -> None:
        """Decides which layers are ours, and whether they keep a key copy. It allocates nothing."""
        modules = _modules(self.config)
        if len(modules) == len(self.layers):
            return
        for name, module in modules.items():
            layer = self.layers[name] = module.impl.own
            layer.obstacle = layer.obstacle or self.obstacle or self._obstacle(name, module)
            if layer.obstacle is None:
                self.ours[name], layer.index = layer, layer_index(name) or 0
        self._drop_copy(padding.obstacle(self.config))
        self._drop_copy(self._layers_obstacle())
        if self._copy_bits and not self._copy_is_read():
            self._drop_copy("decode that is dense anyway")
        for layer in self.ours.values():
            layer.copy_keys(self._copy_bits)

    def _layers_obstacle(self) -> str | None:
        """vLLM wants pages of one size, so every layer's kernel must take the copy's padding."""
        for name, module in self.config.compilation_config.static_forward_context.items():
            ours = name in self.layers and self.layers[name].rest_type.takes_padding
            if hasattr(module, "attn_backend") and hasattr(module, "impl") and not ours:
                return f"the {module.attn_backend.get_name()} backend"
        return None

    def _copy_is_read(self) -> bool:
        """All stages of a pipeline must agree, whichever layers each one has."""
        assert self.policy is not None
        staged = self.config.parallel_config.pipeline_parallel_size > 1
        kinds = {layer.kind: layer for layer in (self.layers if staged else self.ours).values()}
        device, rule = self.config.device_config.device, self.policy.rule
        return any(
            Phase.DECODE
            in self._routing_for(layer, self.spec(layer, device, rule), self.policy).phases()
            for layer in kinds.values()
            if self.kernel_obstacle(layer) is None
        )

    def start(self, device: torch.device) -> None:
        """The first call comes from the run by whose peak vLLM sizes its cache, so that counts our
        workspace. Later calls do nothing."""
        if self._started:
            return
        self._started, self.device = True, device
        self._survey()
        outside_pools(device, self._allocate)
        if not self._followed:
            self.announce()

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
        if module.head_size_v != module.head_size:
            return "its keys and values differ in size"
        return obstacles.of_fp8() if layer.fp8 else None  # a checkpoint can bring its own type

    @staticmethod
    def heads_of(layer: Layer) -> range:
        first = get_tensor_model_parallel_rank() * layer.shape[0]
        return range(first, first + layer.shape[0])

    def _routing_for(self, layer: Layer, spec: Spec, policy: Policy) -> Routing:
        capacity, drafts = spec.capacity, compat.draft_tokens(self.config)
        break_even = backends.choose(spec).kind.break_even(spec)
        routing = Routing.for_decode(spec.rule, capacity.group, drafts)
        if spec.device.type == "cuda":
            routing = Routing.for_engine(spec.rule, capacity.group, drafts)
            if spec.rule.team_heads(capacity.group, 1) > MAX_DECODE_ROWS:
                break_even = break_even._replace(decode=1.0)
            elif spec.rule.splits_groups:
                heads = spec.rule.team_heads(capacity.group, routing.max_decode_rows)
                break_even = break_even.with_teams(capacity.group // heads)
        routing = routing.where_it_pays(policy, break_even, self.config.model_config.max_model_len)
        return layer.rest_type.narrowed(routing, drafts)

    def _races(self, layer: Layer) -> bool:
        return self.options.race and layer.rest_type.is_raced

    def _race(self, device: torch.device) -> None:
        """ModelOpt's files promise decisions and not a speed, so they are not raced."""
        self.leads.clear()
        if device.type != "cuda" or not isinstance(policy := self.policy, Calibration):
            return
        for kind, layer in {layer.kind: layer for layer in self.ours.values()}.items():
            spec = self.spec(layer, device, policy.rule)
            if self._races(layer) and (routing := self._routing_for(layer, spec, policy)).phases():
                layers = sum(other.kind == kind for other in self.ours.values())
                # An FP8 query is widened into new memory, so its launches may not repeat.
                graphed = 0 if layer.fp8 else compat.graphed_tokens(self.config)
                self.leads[kind] = racing.lead(spec, routing, policy, layers, graphed)
        torch.cuda.empty_cache()

    def _find_paces(self) -> None:
        """A calibrating engine has no race yet, and so is not judged by its eager steps."""
        for kind, lead in self.leads.items():
            if lead and (between := self.between.usual()):
                hidden_size = self.config.model_config.get_hidden_size()
                full = self.config.scheduler_config.max_num_batched_tokens
                graphed = compat.graphed_tokens(self.config)
                self.paces[kind] = Pace(lead.costs, *between, hidden_size, graphed, full)

    def use(self, policy: Policy | None) -> None:
        self.policy = policy
        self._race(self.device)
        self._siblings.clear()
        self.attentions.clear()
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
            if not (routing := self._routing_for(layers[0], spec, self.policy)).phases():
                continue
            # A routing that takes every chunk, as on a CPU, stays so.
            if not self.leads.setdefault(kind, None) and routing.min_prefill_rows >= BLOCK_ROWS:
                routing = routing.unraced(spec.capacity.num_q_heads)
            heads = self.heads_of(layers[0])
            thresholds = Calibrated(self.policy, heads, max_len, self.device, names)
            self.attentions[kind] = SparseAttention.from_spec(spec, routing, thresholds)
            for layer in layers:
                layer.skipping = thresholds(layer.index)

    def attention_for(self, builder: object, layer: Layer) -> SparseAttention | None:
        """Each group of layers has a page table of its own, and so needs its own plan."""
        if builder not in self._siblings and layer.kind in self.attentions:
            sibling = self.attentions[layer.kind].sibling
            self._siblings[builder] = outside_pools(self.device, sibling)
        return self._siblings.get(builder)

    # The methods below are called by name from the front end, with plain data both ways.

    def keeps_copy(self) -> int:
        """The bits of its codes, or 0."""
        self._survey()
        return self._copy_bits

    def give_up_copy(self) -> None:
        self._drop_copy("a cache that would then not hold the longest request")
        self.use(self.policy)

    def give_up(self) -> int:
        """Leaves all to vLLM's kernels. Returns the bytes that its cache gains."""
        if self.config.cache_config.kv_cache_memory_bytes or not self.attentions:
            return 0
        freed = sum(attention.workspace_bytes for attention in self.attentions.values())
        self.obstacle = "the longest request would not fit beside Thresher's workspace"
        self.use(None)
        return freed

    def announce(self) -> None:
        if warning := compat.version_warning(vllm_version):
            logger.warning(warning)
        if self.obstacle:
            logger.warning("Thresher leaves this engine to stock vLLM: %s.", self.obstacle)
        if self.policy is None:
            return
        logger.info(summary(self))
        if self.no_copy:
            logger.warning("Thresher keeps no key copy with %s.", self.no_copy)
        for difference in self._not_verified(self.policy):
            logger.warning("Thresher is beyond its calibration: %s.", difference)

    def counts(self) -> dict[str, Any]:
        """Tiles (seen, skipped) by phase, and tokens by where they went. A layer left dense saw
        as many tiles as the others."""
        totals: dict[str, Any] = {"tokens": self.traffic.counts()}
        for phase in Phase:
            pairs = [layer.stats.counters(phase, self.device) for layer in self.ours.values()]
            seen, skipped = torch.stack(pairs).T.tolist() if pairs else ([0], [0])
            totals[phase.value] = [max(seen) * len(seen), sum(skipped)]
        return totals

    def reset(self) -> None:
        self.traffic.reset()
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
