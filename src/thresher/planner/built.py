"""Asks the installed vLLM for the weights and caches of a model of no known family.

vLLM builds it in a process of its own, `thresher.collect.meta`, so this one needs no torch. It is
built once, for one GPU, and the planner divides it for each layout.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from thresher.errors import ThresherError
from thresher.models import standard
from thresher.models.architecture import Architecture, Origin, read_architecture
from thresher.models.config import ModelConfig
from thresher.models.quantization import Quantization
from thresher.models.sublayers import (
    Attention,
    Built,
    Cache,
    Latent,
    Layer,
    Linear,
    Matrices,
    Pages,
    State,
)
from thresher.planner.cache import make_pool
from thresher.planner.releases import Release
from thresher.planner.scenario import Scenario
from thresher.planner.settings import EngineSettings

COMMAND = [sys.executable, "-m", "thresher.collect.meta"]
QUESTION, ANSWER, FAILURE = "question.json", "answer.json", "failure.txt"
BUDGET = 1 << 44
"""For which vLLM and the planner each count the tokens, to compare them."""

_SECONDS = 300
_PASSED_ON = (
    *("dtype", "kv_cache_dtype", "block_size", "enable_prefix_caching"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype"),
)
_BATCH: dict[str, Any] = {
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 16,
    "async_scheduling": True,
}
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_PLUGINS": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
}


class NotBuilt(Exception):
    """vLLM gave no answer. The message says why."""


@dataclass
class Question:
    model: str
    options: dict[str, Any]  # of vLLM's EngineArgs


@dataclass
class BuiltLayer:
    whole: list[Linear] = field(default_factory=list)
    sliced: list[Linear] = field(default_factory=list)
    routed: list[Linear] = field(default_factory=list)
    pages: list[Pages] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    latents: list[Latent] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    def as_sublayer(self) -> Built:
        caches: list[Cache] = [*self.pages, *self.attention, *self.latents, *self.states]
        return Built(tuple(self.whole), tuple(self.sliced), tuple(self.routed), tuple(caches))


@dataclass
class Answer:
    layers: list[BuiltLayer]
    rest: BuiltLayer  # the weights outside the layers
    tied: bool
    page_size: int
    packed: bool
    kv_tokens: int  # in BUDGET


def _question(config: ModelConfig, settings: EngineSettings, folder: Path) -> Question:
    """Unless the model's own code is trusted, vLLM reads a copy of the config that names none."""
    options = {name: getattr(settings, name) for name in _PASSED_ON}
    options |= _BATCH | {"language_model_only": True}
    if settings.trust_remote_code:
        options |= {"trust_remote_code": True, "revision": settings.revision}
        options |= {"hf_overrides": settings.hf_overrides or {}}
        is_file = Path(config.name).is_file()
        return Question(str(Path(config.name).parent) if is_file else config.name, options)

    def without_code(part: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in part.items() if name != "auto_map"}
        return {name: without_code(v) if isinstance(v, dict) else v for name, v in kept.items()}

    (folder / "config.json").write_text(json.dumps(without_code(config.document)))
    return Question(str(folder), options)


def _ask(config: ModelConfig, settings: EngineSettings) -> Answer:
    with tempfile.TemporaryDirectory(prefix="thresher-") as name:
        folder = Path(name)
        (folder / QUESTION).write_bytes(msgspec.json.encode(_question(config, settings, folder)))
        try:
            done = subprocess.run(
                [*COMMAND, name],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise NotBuilt(f"it took more than {_SECONDS} s") from None
        if (folder / ANSWER).exists():
            return msgspec.json.decode((folder / ANSWER).read_bytes(), type=Answer)
        failure = folder / FAILURE
        cause = failure.read_text() if failure.exists() else f"exit status {done.returncode}"
        if "auto_map" in config.document and "does not recognize" in cause:
            raise NotBuilt("its config needs the model's own code, which --trust-remote-code runs")
        raise NotBuilt(cause.split(". ")[0].replace(name, config.name)[:200])


def _computing(config: ModelConfig, answer: Answer, read: Architecture | None) -> list[Layer]:
    """Each layer's sublayers as far as they are known, from which activations are estimated."""
    if read and len(read.layers) == len(answer.layers):
        return list(read.layers)
    fields = standard.in_common_words(config.text | {"num_hidden_layers": len(answer.layers)})
    pairs = zip(answer.layers, standard.feed_forward(fields), strict=True)
    return [(*layer.attention, *mlp) for layer, mlp in pairs]


def _tokens(model: Architecture, settings: EngineSettings, release: Release) -> int:
    """What the planner makes of BUDGET, under the settings that vLLM was asked with."""
    asked = EngineSettings(**{name: getattr(settings, name) for name in _PASSED_ON} | _BATCH)
    scenario = Scenario(model, Quantization(), release, asked, None)
    pool = make_pool(scenario)
    requests = BUDGET // pool.page_bytes[0] / pool.logged_request_pages(scenario.max_len)
    return int(requests * scenario.max_len)


def ask_vllm(
    config: ModelConfig, settings: EngineSettings, release: Release
) -> tuple[Architecture, float]:
    """The model, and by what share the planner's count of its tokens exceeds vLLM's own."""
    read = None
    with suppress(ThresherError):
        read = read_architecture(config)
    settings = settings.fitted_to(read) if read else settings
    answer = _ask(config, settings)
    pairs = zip(_computing(config, answer, read), answer.layers, strict=True)
    model = read_architecture(config, [(*known, built.as_sublayer()) for known, built in pairs])
    chosen = not (settings.block_size or model.has(State)) and answer.page_size != release.page_size
    model = replace(
        model,
        origin=Origin.VLLM,
        tied=answer.tied,
        page_size=answer.page_size if chosen else model.page_size,
        packed=answer.packed,
        rest=Matrices(tuple(answer.rest.whole), tuple(answer.rest.sliced)),
    )
    return model, _tokens(model, settings, release) / answer.kv_tokens - 1
