"""Which of vLLM's other flags a plan can pass over. It names the rest, which may touch memory."""

import re
from collections.abc import Iterable

_HARMLESS = (
    # The server and its protocols.
    r"host|port|uds|root-path|middleware|api-key|api-server-count|asc|headless.*|grpc.*|config",
    r"ssl-.*|allowed-.*|allow-credentials|h11-.*|sse-.*|fingerprint-.*|cohere-.*|anthropic-.*",
    r"served-model-name|response-role|tokens-only|return-tokens-as-token-ids|shutdown-timeout",
    r".*-docs|.*-headers|.*-endpoint|.*include-usage|.*-details|ssl-refresh|trust-request-.*",
    # Prompts, tools and sampling.
    r".*chat-template.*|.*tool.*|reasoning-.*|structured-outputs-config|guided-decoding-.*",
    r"tokenizer.*|skip-tokenizer-init|(override-)?generation-config|seed|max-logprobs",
    r"media-io-kwargs|interleave-mm-strings|mm-(processor|shm)-cache-.*|mm-preprocessor-cache",
    r"renderer-num-workers|lora-modules|max-cpu-loras",
    # Logs and metrics.
    r"(.*-)?log(ging)?(-.*)?|.*metrics.*|otlp-.*|collect-detailed-traces|.*-tracking|.*-tracing",
    r"kv-events-config|profiler-config|jit-monitor-.*|use-tqdm-on-load",
    # Loading, processes and the network.
    r"download-dir|load-format|safetensors-.*|hf-token|code-revision|ignore-patterns",
    r"model-loader-extra-config|max-parallel-loading-workers|distributed-.*|master-.*|numa-.*",
    r"nnodes|n|node-rank|r|device-ids|data-parallel-.*|dp[a-z]+|dp-supervisor-.*|swap-space",
    # The order of requests.
    r"scheduling-policy|long-prefill-.*|max-(num|long)-partial-prefills|stream-interval|watermark",
    r"max-num-queued-.*|prefix-caching-hash-algo|cascade-attn|calculate-kv-scales",
    # Thresher's own, and those that make a difference of a few MiB.
    r"max-kl|target-sparse-ratio|custom-all-reduce",
)
_PASSED_OVER = re.compile(rf"(no-)?(enable-|disable-)?({'|'.join(_HARMLESS)})")
_VARIABLES = re.compile(
    r"(VLLM|PYTORCH|NCCL)_(?!.*(LOG|API_KEY|STATS|HOST|PORT|IFNAME|DEBUG|LONG))"
)


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def is_harmless(flag: str) -> bool:
    name = re.split("[.=]", flag.lstrip("-"), maxsplit=1)[0].replace("_", "-")
    return bool(_PASSED_OVER.fullmatch(name))


def _note(names: Iterable[str]) -> list[str]:
    listed = ", ".join(dict.fromkeys(names))
    return [f"Not modelled, and may change the memory: {listed}."] if listed else []


def notes(words: Iterable[str]) -> list[str]:
    """On those of these words that are flags which may touch memory."""
    return _note(word.split("=")[0] for word in words if is_flag(word) and not is_harmless(word))


def variable_notes(names: Iterable[str]) -> list[str]:
    """The same for the environment variables that a command sets."""
    return _note(filter(_VARIABLES.match, names))
