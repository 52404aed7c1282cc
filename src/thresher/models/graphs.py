"""CUDA graphs for whole prefill chunks, which `thresher serve` asks of vLLM for a narrow model.

With its attention skipped, such a model's layer takes the GPU less time than Python takes to launch
it. vLLM captures batches of up to 512 tokens by itself.
"""

MAX_HIDDEN = 1024
LARGEST_OWN, LARGEST_CHUNK, CHUNK_STEP = 512, 8192, 1024


def sizes(largest: int, chunks: bool) -> list[int]:
    """vLLM's own up to `largest`. With `chunks`, ours take over past LARGEST_OWN."""
    own_end = LARGEST_OWN if chunks else largest
    own = 1, 2, 4, *range(8, 256, 8), *range(256, own_end + 1, 16)
    ours = range(CHUNK_STEP, LARGEST_CHUNK + 1, CHUNK_STEP) if chunks else ()
    return [size for size in (*own, *ours) if size <= largest]
