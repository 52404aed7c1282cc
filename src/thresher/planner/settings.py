"""vLLM's own flags, as far as they bear on memory."""

from dataclasses import dataclass, fields
from typing import Self

from thresher.errors import ThresherError
from thresher.validation import count, number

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
}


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

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and (name, value) != ("max_model_len", LONGEST):
                object.__setattr__(self, name, count(value, flag(name), high=limit))
        share = self.gpu_memory_utilization
        if share is not None and not number(share, "--gpu-memory-utilization", high=1):
            raise ThresherError("--gpu-memory-utilization must be above 0")
        if self.kv_offloading_size is not None:
            size = number(self.kv_offloading_size, "--kv-offloading-size", high=MAX_BYTES >> 30)
            object.__setattr__(self, "kv_offloading_size", size or None)
        for name, known in ("dtype", DTYPE_BYTES), ("kv_cache_dtype", KV_DTYPES):
            value = str(getattr(self, name)).lower()
            if value not in known:
                raise ThresherError(
                    f"{flag(name)} must be one of {', '.join(known)}; got {value!r}"
                )
            object.__setattr__(self, name, value)

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    def flags(self, base: Self | None = None) -> list[str]:
        """The command line that sets these, as far as they differ from `base`."""
        words = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value == getattr(base, field.name, field.default):
                continue
            if isinstance(value, bool):
                words.append(flag(field.name if value else f"no_{field.name}"))
            else:
                words += flag(field.name), str(value)
        return words
