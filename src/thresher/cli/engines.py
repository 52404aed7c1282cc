"""Chooses and starts the engine that `calibrate` and `eval` measure with."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thresher.calibration.coverage import setup_of
from thresher.calibration.engine import Engine
from thresher.calibration.selection import MIN_LENGTH
from thresher.cli.options import Dtype
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat
from thresher.models.config import ModelConfig
from thresher.policy.checkpoint import Policy
from thresher.policy.provenance import Setup
from thresher.policy.record import Goal
from thresher.policy.rule import DecodeScreen

if TYPE_CHECKING:
    from thresher.integrations.tokenizer import HubTokenizer


class EngineName(StrEnum):
    AUTO = "auto"
    TRANSFORMERS = "transformers"
    VLLM = "vllm"


class DenseBackend(StrEnum):
    FLASH_ATTN = "FLASH_ATTN"
    FLASHINFER = "FLASHINFER"


def _vllm_flag(name: str, meaning: str, **limits: Any) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel="With --engine vllm", **limits)


EngineFlag = Annotated[
    EngineName, typer.Option("--engine", help="auto is vllm where vLLM and a GPU are present.")
]
TensorParallelSize = Annotated[
    int | None, _vllm_flag("--tensor-parallel-size", "GPUs per layer.", min=1)
]
PipelineParallelSize = Annotated[
    int | None, _vllm_flag("--pipeline-parallel-size", "Stages of layers.", min=1)
]
GpuMemoryUtilization = Annotated[
    float | None, _vllm_flag("--gpu-memory-utilization", "Share of the GPU that vLLM may take.")
]
KvCacheDtype = Annotated[str | None, _vllm_flag("--kv-cache-dtype", "Such as fp8.")]
AttentionBackend = Annotated[
    DenseBackend | None, _vllm_flag("--attention-backend", "The dense backend beneath ours.")
]
EngineKwargs = Annotated[str | None, _vllm_flag("--engine-kwargs", "JSON object for vllm.LLM.")]

MEMORY_SHARE = 0.8
"""vLLM's default would leave no room for the logits and errors that calibration holds."""


def on_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def default_length(config: ModelConfig, policy: Policy | None = None) -> int:
    """The longest length that `policy` covers, or else what the machine measures in minutes."""
    if policy and policy.record and policy.record.trials:
        return min(config.max_len, max(row.length for row in policy.record.trials))
    return min(config.max_len, 32768 if on_gpu() else 4096)


def default_texts(goal: Goal | None = None) -> int:
    """Sparsity differs more between texts than KL does, and is tuned in one round."""
    return 2 if not on_gpu() else 18 if goal and goal.max_kl is None else 6


def load_tokenizer(model: str, trust_remote_code: bool) -> "HubTokenizer":
    from transformers.utils import logging

    from thresher.integrations.tokenizer import HubTokenizer

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return HubTokenizer(model, trust_remote_code)


def check_length(length: int, config: ModelConfig) -> int:
    if length < MIN_LENGTH:
        raise ThresherError(
            f"{length} tokens are too short to skip anything; {MIN_LENGTH} are needed"
        )
    if length > config.max_len:
        raise ThresherError(
            f"{length} tokens are more than the {config.max_len} that {config.name} takes"
        )
    return length


def vllm_arguments(engine_kwargs: str | None, **flags: object) -> dict[str, Any]:
    """The flags that were given, with `engine_kwargs` on top."""
    try:
        extra = json.loads(engine_kwargs or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise ThresherError(f"--engine-kwargs must be a JSON object; got {engine_kwargs}")
    arguments: dict[str, Any] = {k: v for k, v in flags.items() if v is not None} | extra
    share = arguments.get("gpu_memory_utilization", MEMORY_SHARE)
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise ThresherError(f"--gpu-memory-utilization must lie in (0, 1]; got {share}")
    return arguments


@dataclass(frozen=True)
class EngineChoice:
    config: ModelConfig
    name: EngineName
    dtype: Dtype
    trust_remote_code: bool
    arguments: dict[str, Any]  # from `vllm_arguments`
    decode_screen: DecodeScreen

    def __post_init__(self) -> None:
        if self.name is EngineName.TRANSFORMERS and self.arguments:
            flag = next(iter(self.arguments)).replace("_", "-")
            raise ThresherError(f"--{flag} needs --engine vllm")
        if self.name is EngineName.VLLM or self.arguments:
            compat.require()

    def setup(self) -> Setup:
        """Of the model as `start` runs it. One from the Hub has its weights only after that."""
        config, given = self.config, self.arguments
        if isinstance(overrides := given.get("hf_overrides"), dict):
            config = replace(config, document=config.document | overrides)
        return setup_of(config, given.get("kv_cache_dtype", "auto"), given.get("quantization"))

    @contextmanager
    def start(self, max_len: int) -> Iterator[Engine]:
        suits = self.name is EngineName.AUTO and compat.installed_version() and on_gpu()
        if not (self.name is EngineName.VLLM or self.arguments or suits):
            from torch import OutOfMemoryError

            from thresher.integrations.transformers_engine import TransformersEngine

            try:
                yield TransformersEngine(
                    self.config, self.dtype, self.trust_remote_code, self.decode_screen
                )
            except OutOfMemoryError:
                raise ThresherError(
                    f"the GPU ran out of memory at {max_len} tokens; lower --max-model-len, or use "
                    "--engine vllm with --tensor-parallel-size"
                ) from None
            return
        from thresher.integrations.vllm.calibrating.engine import VllmEngine

        arguments = {
            "max_model_len": max_len,
            "dtype": self.dtype.value,
            "trust_remote_code": self.trust_remote_code,
            "gpu_memory_utilization": MEMORY_SHARE,
            "max_num_seqs": 128,
        } | self.arguments
        dense = str(arguments.pop("attention_backend", DenseBackend.FLASH_ATTN))
        with closing(VllmEngine(self.config.name, dense, self.decode_screen, arguments)) as engine:
            yield engine
