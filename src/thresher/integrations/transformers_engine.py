"""Calibration's engine on transformers, on one GPU or on the CPU."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicLayer

from thresher.attention.api import with_key_copy
from thresher.attention.softmax import Softmax
from thresher.calibration.chat import Decoding, Tree
from thresher.calibration.engine import NO_EXTRAS, Extras, Progress
from thresher.calibration.recorder import Recorder
from thresher.calibration.replay import Layer
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError, first_line
from thresher.integrations import transformers_answers as answers
from thresher.integrations.transformers import (
    NAME,
    attach,
    attention_modules,
    hand_over,
    layer_names,
)
from thresher.models.config import ModelConfig
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen, Phase

CPU_CACHE_BYTES = 1 << 29

Tap = Callable[[Layer, Tensor, PagedKV, Softmax, Tensor], bool]
"""Sees (layer, q, kv, softmax, out) of one unpadded sequence; returns whether it wrote `out`."""


@dataclass(frozen=True)
class _Tapped:
    """The `Handler` that shows every layer to a tap."""

    tap: Tap
    names: dict[int, str]

    def min_length(self, phase: Phase) -> int:
        return 0

    def attend(
        self, layer: int, phase: Phase, q: Tensor, kv: PagedKV, batch: RaggedBatch, softmax: Softmax
    ) -> Tensor | None:
        own, out = Layer(layer, self.names[layer], range(q.shape[1])), q.new_zeros(q.shape)
        return out if self.tap(own, q, kv, softmax, out) else None


def load_model(config: ModelConfig, dtype: str = "auto", trust_remote_code: bool = False) -> Any:
    """On the GPU if there is one. "auto" is float32 on a CPU, and else the checkpoint's 16 bits."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if dtype == "auto":
        stored = config.text.get("dtype") or config.text.get("torch_dtype")
        dtype = "float32" if device == "cpu" else "float16" if stored == "float16" else "bfloat16"
    source: dict[str, Any] = {"revision": config.revision, "trust_remote_code": trust_remote_code}
    try:
        if config.edited:
            stored_config = AutoConfig.from_pretrained(config.name, **source)
            source["config"] = stored_config.from_dict(deepcopy(config.document))
        model: Any = AutoModelForCausalLM.from_pretrained(
            config.name,
            dtype=getattr(torch, dtype),
            attn_implementation=NAME,
            use_safetensors=True,
            use_kernels=False,  # or it may fetch code from the Hub, and run it
            **source,
        )
    except (ImportError, KeyError, OSError, SafetensorError, ValueError) as error:
        raise ThresherError(
            f"cannot load {config.name} as a causal language model: {first_line(error)}"
        ) from None
    return model.to(device).eval()


class TransformersEngine:
    """See `calibration.engine.Engine`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str = "auto",
        trust_remote_code: bool = False,
        decode_screen: DecodeScreen = DecodeScreen.EXACT,
    ) -> None:
        self.decode_screen = decode_screen
        self.model, self._shape = load_model(config, dtype, trust_remote_code), config.attention
        self._recorder = Recorder(decode_screen)
        self._page = torch.zeros(1, dtype=torch.int32, device=self.model.device)
        for name, module in attention_modules(self.model).items():
            decoder_layer = self.model.get_submodule(name.rpartition(".")[0])
            self._recorder.collector.watch(
                module.layer_idx, decoder_layer, module, lambda linear, x: linear(x)
            )
        seen: list[Layer] = []
        self.tap([0] * 8, lambda layer, *_: bool(seen.append(layer)))  # type: ignore[func-returns-value]
        if not seen:
            raise ThresherError(
                f"{config.name} has no full causal attention that Thresher can take"
            )
        self._layers_seen = len(seen)

    @torch.inference_mode()
    def tap(self, tokens: list[int], tap: Tap, rows: Tensor | int = 1) -> Tensor:
        """Runs `tokens`, showing each layer's attention to `tap`. Returns the logits of `rows`."""
        hand_over(self.model, _Tapped(tap, layer_names(self.model)))
        ids = torch.tensor([tokens], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=rows).logits[0]

    def run(
        self, sample: Sample, policy: Policy | None = None, extras: Extras = NO_EXTRAS
    ) -> list[dict[str, Any]]:
        def replay(layer: Layer, q: Tensor, kv: PagedKV, softmax: Softmax, out: Tensor) -> bool:
            kv = with_key_copy(kv, self.decode_screen.bits)
            return self._recorder.attend(layer, q, kv, self._page, 0, softmax, out)

        self._recorder.begin(sample, policy, extras)
        rows = self._recorder.wanted(0, len(sample.tokens)).to(self.model.device)
        logits = self.tap(sample.tokens, replay, rows if len(rows) else 1)
        if len(rows):
            self._recorder.record(logits)
        return [self._recorder.finish()]

    def collected(self) -> list[list[dict[str, Any]]]:
        return [self._recorder.collector.collected()]

    def forget(self) -> None:
        self._recorder.forget()

    def _cache_tokens(self) -> int:
        """How many tokens' keys and values fit comfortably."""
        shape, model, room = self._shape, self.model, CPU_CACHE_BYTES
        if model.device.type == "cuda":
            idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            room = (torch.cuda.mem_get_info()[0] + idle) // 2
        per_layer = 2 * shape.num_kv_heads * shape.head_dim * model.dtype.itemsize
        return room // (shape.num_layers * per_layer)

    @cached_property
    @torch.inference_mode()
    def shares_pages(self) -> bool:
        """Whether all that the model keeps of earlier tokens passes through our attention."""
        attach(self.model, None)
        ids = torch.zeros(1, 2, dtype=torch.long, device=self.model.device)
        cache = getattr(self.model(ids, use_cache=True), "past_key_values", None)
        kinds = [type(layer) for layer in getattr(cache, "layers", ())]
        return kinds == [DynamicLayer] * self._layers_seen

    @torch.inference_mode()
    def generate(
        self, trees: Sequence[Tree], decoding: Decoding, policy: Policy | None, progress: Progress
    ) -> list[list[list[int]]]:
        model, room = self.model, self._cache_tokens()
        if not self.shares_pages:
            return [
                answers.on_copies(model, t, decoding, policy, room // 2) for t in progress(trees)
            ]
        batches = progress(list(answers.batches(trees, room)))
        return [own for b in batches for own in answers.on_shared_pages(model, b, decoding, policy)]
