"""CUDA graphs for whole prefill chunks, which `thresher serve` asks of vLLM for a narrow model.

With its attention skipped, such a model's layer takes the GPU less time than Python takes to launch
it. vLLM captures batches of up to 512 tokens by itself.
"""

from thresher.models.config import ModelConfig

MAX_HIDDEN = 1024
SMALL_SIZES = 1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)
CHUNK_SIZES = range(1024, 8193, 1024)
"""vLLM drops those past `--max-num-batched-tokens`."""


def is_narrow(config: ModelConfig) -> bool:
    return config.size("hidden_size", "n_embd", default=MAX_HIDDEN + 1) <= MAX_HIDDEN
