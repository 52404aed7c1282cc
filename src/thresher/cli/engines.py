"""Chooses and starts the engine that `calibrate` and `eval` measure with."""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from thresher.calibration.coverage import setup_of
from thresher.calibration.engine import Engine
from thresher.calibration.selection import MIN_LENGTH
from thresher.cli import options
from thresher.cli.options import Dtype
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat, flags
from thresher.integrations.vllm.calibrating.arguments import engine_arguments
from thresher.models.config import ModelConfig
from thresher.planner.settings import flag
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
    TRITON_ATTN = "TRITON_ATTN"


def _vllm_flag(name: str, meaning: str, *short: str, **limits: Any) -> Any:
    return typer.Option(name, *short, help=meaning, rich_help_panel="With --engine vllm", **limits)


EngineFlag = Annotated[
    EngineName, typer.Option("--engine", help="auto is vllm where vLLM and a GPU are present.")
]
TensorParallelSize = Annotated[
    int | None, _vllm_flag("--tensor-parallel-size", "GPUs per layer.", "-tp", min=1)
]
PipelineParallelSize = Annotated[
    int | None, _vllm_flag("--pipeline-parallel-size", "Stages of layers.", "-pp", min=1)
]
GpuMemoryUtilization = Annotated[
    float | None, _vllm_flag("--gpu-memory-utilization", "Share of the GPU that vLLM may take.")
]
KvCacheDtype = Annotated[str | None, _vllm_flag("--kv-cache-dtype", "Such as fp8.")]
AttentionBackend = Annotated[
    DenseBackend | None, _vllm_flag("--attention-backend", "The dense backend beneath ours.")
]
EngineKwargs = Annotated[str | None, _vllm_flag("--engine-kwargs", "JSON object for vllm.LLM.")]

CONTEXT = options.VLLM_FLAGS_PASS | {"allow_extra_args": True}

MEMORY_SHARE = 0.8
"""vLLM's default would leave no room for the logits and errors that calibration holds."""

SERVED_ALIKE = (
    *("revision", "hf_overrides", "tokenizer", "quantization", "dtype", "trust_remote_code"),
    *("tensor_parallel_size", "pipeline_parallel_size", "kv_cache_dtype"),
)
"""The settings that the command to serve repeats."""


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


def load_tokenizer(model: str, trust_remote_code: bool, **settings: Any) -> "HubTokenizer":
    from transformers.utils import logging

    from thresher.integrations.tokenizer import HubTokenizer

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return HubTokenizer(model, trust_remote_code, **settings)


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


def _object(name: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ThresherError(f"{name} must be a JSON object; got {text}")
    return value


def _as_words(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if value:
            yield flag(name)
            if value is not True:
                yield json.dumps(value) if isinstance(value, dict) else str(value)


def _refuse_others(context: typer.Context, given: flags.Flags, engine: EngineName) -> None:
    """For flags that only vLLM's parser could take, and none of which it will see."""
    own = [name for parameter in context.command.params for name in parameter.opts]
    for name in (word.partition("=")[0] for word in given.others):
        if close := difflib.get_close_matches(name, own, 1, 0.85):
            raise ThresherError(f"there is no flag {name}; did you mean {close[0]}?")
        lacking = "--engine vllm" if engine is EngineName.TRANSFORMERS else "vLLM to be installed"
        raise ThresherError(
            f"{name} is no flag of this command; if it is vLLM's, it needs {lacking}"
        )


@dataclass(frozen=True)
class EngineChoice:
    """A model, and how it is to be run."""

    config: ModelConfig
    name: EngineName
    settings: dict[str, Any]  # by vLLM's names
    serve_flags: list[str]  # with which a server runs the same model
    max_model_len: int | None

    @classmethod
    def of(
        cls,
        context: typer.Context,
        model: str | None,
        engine: EngineName,
        engine_kwargs: str | None,
        max_model_len: int | None,
        **own: Any,
    ) -> Self:
        """`own` are the command's flags that vLLM has too. They go over a `--config` file."""
        given = flags.read(options.vllm_words(context, model))
        unset = None, Dtype.AUTO
        own = {k: v for k, v in own.items() if v not in unset and v is not False}
        extra, settings = _object("--engine-kwargs", engine_kwargs), dict(given.settings)
        for name in sorted(own.keys() & extra.keys()):
            if own[name] != extra[name]:
                raise ThresherError(
                    f"{flag(name)} is {own[name]}, but --engine-kwargs makes it {extra[name]}"
                )
        length = settings.pop("max_model_len", "auto")
        if max_model_len is None and length not in ("auto", "-1"):
            max_model_len = options.token_count(length)
        if engine is EngineName.TRANSFORMERS or not compat.installed_version():
            _refuse_others(context, given, engine)
        elif given.words:
            settings |= engine_arguments(given)
        settings |= own | extra
        share = settings.get("gpu_memory_utilization", MEMORY_SHARE)
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ThresherError(f"--gpu-memory-utilization must lie in (0, 1]; got {share}")
        if needing := [*extra, *(name for name in settings if name not in flags.ANY_ENGINE)]:
            if engine is EngineName.TRANSFORMERS:
                raise ThresherError(f"{flag(needing[0])} needs --engine vllm")
            engine = EngineName.VLLM
        if engine is EngineName.VLLM:
            compat.require()
        served = {name: value for name, value in (own | extra).items() if name in SERVED_ALIKE}
        serve_flags = [*given.words, *_as_words(served)]
        return cls(
            flags.config_of(given.model, settings), engine, settings, serve_flags, max_model_len
        )

    @property
    def _trusts(self) -> bool:
        return bool(self.settings.get("trust_remote_code"))

    def tokenizer(self) -> "HubTokenizer":
        """As in vLLM, another tokenizer takes the model's revision unless it has its own."""
        given = self.settings.get
        template, defaults = given("chat_template"), "default_chat_template_kwargs"
        return load_tokenizer(
            given("tokenizer") or self.config.name,
            self._trusts,
            revision=given("tokenizer_revision") or given("revision"),
            chat_template=template and flags.chat_template(template),
            template_options=_object(flag(defaults), given(defaults)),
        )

    def setup(self) -> Setup:
        """Of the model as `start` runs it. One from the Hub has its weights only after that."""
        given = self.settings.get
        return setup_of(self.config, given("kv_cache_dtype", "auto"), given("quantization"))

    @contextmanager
    def start(self, max_len: int, decode_screen: DecodeScreen) -> Iterator[Engine]:
        suits = self.name is EngineName.AUTO and compat.installed_version() and on_gpu()
        if not (self.name is EngineName.VLLM or suits):
            from torch import OutOfMemoryError

            from thresher.integrations.transformers_engine import TransformersEngine

            dtype = self.settings.get("dtype", Dtype.AUTO)
            if dtype not in list(Dtype):
                raise ThresherError(f"--dtype must be one of {', '.join(Dtype)}; got {dtype}")
            try:
                yield TransformersEngine(self.config, dtype, self._trusts, decode_screen)
            except OutOfMemoryError:
                raise ThresherError(
                    f"the GPU ran out of memory at {max_len} tokens; lower --max-model-len, or use "
                    "--engine vllm with --tensor-parallel-size"
                ) from None
            return
        from thresher.integrations.vllm.calibrating.engine import VllmEngine

        arguments = {
            "max_model_len": max_len,
            "gpu_memory_utilization": MEMORY_SHARE,
            "max_num_seqs": 128,
        } | {
            name: value.value if isinstance(value, StrEnum) else value
            for name, value in self.settings.items()
            if "chat_template" not in name  # the engine is given tokens
        }
        if isinstance(limit := arguments["max_model_len"], int) and 0 < limit < max_len:
            raise ThresherError(f"--engine-kwargs allows {limit} tokens, and {max_len} are needed")
        dense = str(arguments.pop("attention_backend", "")) or None
        with closing(VllmEngine(self.config.name, dense, decode_screen, arguments)) as engine:
            yield engine
