"""vLLM's own flags, as far as they bear on memory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from thresher.errors import ThresherError
from thresher.models.architecture import Architecture
from thresher.models.sublayers import Compressed
from thresher.validation import convert, count, named, number

DTYPE_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "half": 2, "float32": 4, "float": 4}
FP8_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")
PER_TOKEN_DTYPES = ("fp8_per_token_head", "int8_per_token_head", "int4_per_token_head")
SPARSE_MLA_DTYPES = ("fp8_ds_mla", "nvfp4_ds_mla")
KV_DTYPES = (
    "auto",
    "bfloat16",
    "float16",
    *FP8_DTYPES,
    *PER_TOKEN_DTYPES,
    *SPARSE_MLA_DTYPES,
    "nvfp4",
)

STATE_BYTES = {"auto": 0, "bfloat16": 2, "float16": 2, "float32": 4}

LONGEST = -1
"""As `max_model_len`, the longest that fits."""

MAX_RANKS, MAX_TOKENS, MAX_BYTES = 1024, 1 << 30, 1 << 50
_LIMITS = {
    "tensor_parallel_size": MAX_RANKS,
    "pipeline_parallel_size": MAX_RANKS,
    "decode_context_parallel_size": MAX_RANKS,
    "data_parallel_size": MAX_RANKS,
    "block_size": MAX_TOKENS,
    "max_model_len": MAX_TOKENS,
    "max_num_batched_tokens": MAX_TOKENS,
    "max_num_seqs": MAX_TOKENS,
    "kv_cache_memory_bytes": MAX_BYTES,
    "num_gpu_blocks_override": MAX_TOKENS,
    "max_cudagraph_capture_size": MAX_TOKENS,
    "max_loras": MAX_RANKS,
    "max_lora_rank": MAX_RANKS,
}
_CHOICES = {
    "dtype": DTYPE_BYTES,
    "kv_cache_dtype": KV_DTYPES,
    "mamba_cache_dtype": STATE_BYTES,
    "mamba_ssm_cache_dtype": STATE_BYTES,
    "mamba_cache_mode": ("none", "align", "all"),
    "mm_encoder_tp_mode": ("weights", "data"),
}
OBJECTS = (
    *("hf_overrides", "speculative_config", "compilation_config"),
    *("limit_mm_per_prompt", "mm_processor_kwargs"),
)
"""The settings that are JSON objects."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The arguments of `vllm serve` of these names. None leaves one to vLLM's default."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    block_size: int | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    kv_offloading_size: float | None = None  # GiB
    enforce_eager: bool = False
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    language_model_only: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    hf_overrides: Mapping[str, Any] | None = field(default=None, hash=False)
    quantization: str | None = None
    cpu_offload_gb: float | None = None  # GiB
    speculative_config: Mapping[str, Any] | None = field(default=None, hash=False)
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    fully_sharded_loras: bool = False
    mamba_cache_dtype: str = "auto"
    mamba_ssm_cache_dtype: str = "auto"
    mamba_cache_mode: str = "none"
    limit_mm_per_prompt: Mapping[str, Any] | None = field(default=None, hash=False)
    mm_processor_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    mm_encoder_tp_mode: str = "weights"
    skip_mm_profiling: bool = False
    num_gpu_blocks_override: int | None = None
    disable_hybrid_kv_cache_manager: bool = False
    async_scheduling: bool | None = None
    max_cudagraph_capture_size: int | None = None
    compilation_config: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and (name, value) != ("max_model_len", LONGEST):
                object.__setattr__(self, name, count(value, flag(name), high=limit))
        share = self.gpu_memory_utilization
        if share is not None and not number(share, "--gpu-memory-utilization", high=1):
            raise ThresherError("--gpu-memory-utilization must be above 0")
        for name in "kv_offloading_size", "cpu_offload_gb":
            if getattr(self, name) is not None:
                size = number(getattr(self, name), flag(name), high=MAX_BYTES >> 30)
                object.__setattr__(self, name, size or None)
        for name in OBJECTS:
            with named(flag(name)):
                given = convert(getattr(self, name), dict[str, Any] | None)
            object.__setattr__(self, name, given or None)
        method = str(self.quantization).lower()
        object.__setattr__(self, "quantization", None if method == "none" else method)
        for name, known in _CHOICES.items():
            value = str(getattr(self, name)).lower()
            if value not in known:
                raise ThresherError(
                    f"{flag(name)} must be one of {', '.join(known)}; got {value!r}"
                )
            object.__setattr__(self, name, value)

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def sizes_cache(self) -> bool:
        """Whether the cache's size is given, and is not what a utilization leaves."""
        return bool(self.kv_cache_memory_bytes or self.num_gpu_blocks_override)

    def fitted_to(self, model: Architecture) -> Self:
        """With what the model's kernels demand, which some releases do not choose themselves."""
        fp8 = model.has(Compressed) and self.kv_cache_dtype == "auto"
        return replace(
            self,
            kv_cache_dtype="fp8" if fp8 else self.kv_cache_dtype,
            block_size=self.block_size or model.page_size or None,
        )

    def flags(self, base: Self | None = None) -> list[str]:
        """The command line that sets these, as far as they differ from `base`."""
        words = []
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if value == getattr(base, name, setting.default):
                continue
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            else:
                words += flag(name), json.dumps(value) if name in OBJECTS else str(value)
        return words
