"""A worker that starts with no calibration, and takes orders from `VllmEngine`."""

from typing import Any

import torch
from torch import Tensor

from thresher.attention.call import Spec
from thresher.calibration.engine import Extras
from thresher.calibration.recorder import Recorder
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.calibrating.rehearsal import Rehearsal
from thresher.integrations.vllm.serving import obstacles
from thresher.integrations.vllm.serving.layer import Layer
from thresher.integrations.vllm.serving.worker import Worker
from thresher.policy import checkpoint
from thresher.policy.checkpoint import Policy
from thresher.policy.routing import BreakEven, Routing
from thresher.policy.rule import DecodeScreen


def _policy(document: dict[str, Any] | None) -> Policy | None:
    return checkpoint.parse(document, "the calibration") if document else None


class CalibratingWorker(Worker):
    def __init__(self, vllm_config: Any) -> None:
        super().__init__(vllm_config)
        self.recorder = Recorder(self.options.decode_screen or DecodeScreen.EXACT)
        self.chunk = (0, 0)  # the positions being run while the recorder is active
        self.rehearsal: Rehearsal | None = None  # while the engine is timed as a server

    def _first_policy(self) -> None:
        self.obstacle = obstacles.of_settings(self.config)

    def _wanted_bits(self) -> int:
        return (self.options.decode_screen or DecodeScreen.EXACT).bits

    def _copy_is_read(self) -> bool:
        return True

    def _layers_obstacle(self) -> None:
        """Quality must be measured with the screen that was asked for."""

    def give_up_copy(self) -> None:
        raise ThresherError(
            "the cache is too small for the key copy; lower --max-model-len, or pass "
            "--decode-screen exact"
        )

    def _races(self, layer: Layer) -> bool:
        return self.rehearsal is not None and super()._races(layer)

    def _routing_for(self, layer: Layer, spec: Spec, policy: Policy) -> Routing:
        """Quality is measured wherever the policy skips, whether or not that is faster."""
        if self.rehearsal:
            return super()._routing_for(layer, spec, policy)
        routing = Routing.for_decode(
            spec.rule, spec.capacity.group, compat.draft_tokens(self.config)
        )
        return routing.where_it_pays(policy, BreakEven(0, 0), spec.capacity.max_kv_len)

    # The methods below are called by name from the front end, with plain data both ways.

    def use_document(self, document: dict[str, Any] | None) -> None:
        self.rehearsal = None
        self.use(_policy(document))

    def serve_document(self, document: dict[str, Any] | None) -> str:
        """Returns the device's name."""
        self.rehearsal = Rehearsal(self.config, self.device)
        self.use(_policy(document))
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def rehearse(self, method: str, *args: Any) -> Any:
        return getattr(self.rehearsal, method)(*args)

    def watch(self, model: torch.nn.Module) -> None:
        """Shows the recorder each layer's residual stream and the logits it wants."""

        def project(linear: Any, x: Tensor) -> Tensor:
            return linear.quant_method.apply(linear, x)  # its forward would add up all ranks

        for index, decoder_layer, attention in self._attention_modules(model):
            self.recorder.collector.watch(index, decoder_layer, attention, project)

        def record(module: Any, _: object, hidden: object) -> None:
            # Only a pipeline's last stage returns a tensor.
            if self.recorder.active and isinstance(hidden, Tensor):
                rows = self.recorder.wanted(*self.chunk).to(hidden.device)
                if len(rows) and (logits := module.compute_logits(hidden[rows])) is not None:
                    self.recorder.record(logits)

        def note(*call: Any) -> None:
            if self.rehearsal:
                self.rehearsal.note_model(*call)

        model.register_forward_hook(record)
        model.register_forward_pre_hook(note, with_kwargs=True)

    def _attention_modules(self, model: torch.nn.Module) -> list[tuple[int, Any, Any]]:
        """Each of our layers' index, its decoder layer and the module with its projections."""
        paths = {}
        for path, module in model.named_modules():
            if layer := getattr(getattr(module, "impl", None), "own", None):
                paths[layer.index] = path.rpartition(".")[0]
            elif hasattr(module, "is_causal") and hasattr(module, "layer_idx"):
                paths[module.layer_idx] = path  # vLLM's Transformers backend keeps ours elsewhere
        return [
            (index, model.get_submodule(path.rpartition(".")[0]), model.get_submodule(path))
            for index, path in paths.items()
            if any(layer.index == index for layer in self.ours.values())
        ]

    def begin(
        self, sample: dict[str, Any], document: dict[str, Any] | None, extras: dict[str, Any]
    ) -> None:
        self.recorder.begin(Sample.from_json(sample), _policy(document), Extras(**extras))

    def finish(self) -> dict[str, Any]:
        return self.recorder.finish()

    def collected(self) -> list[dict[str, Any]]:
        return self.recorder.collector.collected()

    def forget(self) -> None:
        self.recorder.forget()
