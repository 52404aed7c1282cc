"""What differs between vLLM's releases."""

from dataclasses import dataclass
from enum import Enum
from importlib import metadata

from packaging.version import InvalidVersion, Version

from thresher.errors import ThresherError

CHECKED = ((0, 26), (0, 35))
"""The releases that the tests compare plans with."""

READ = (0, 19), (0, 35)
"""The first and the last release whose source these rules follow."""


class Change(Enum):
    """A change to how vLLM uses memory: the release that made it, and what it does since."""

    NEW_ENGINE = (0, 8), "chunks every prompt, and no longer swaps to the CPU"
    HOPPER_KERNELS = (0, 12), "runs 4-bit weights on Machete and Triton on a Hopper, not on Marlin"
    UNSORTED_LOGITS = (0, 17), "finds the top k and top p without sorting every row"
    BUDGETS_GRAPHS = (0, 20), "takes the first runner's CUDA graphs out of the budget"
    HIGHER_UTILIZATION = (0, 20), "defaults to a utilization of 0.92"
    LOGS_REQUEST_TOKENS = (0, 21), "logs as the cache's size what whole requests hold"
    SECOND_RUNNER_FOR_QWEN3 = (0, 22), "runs an unquantized Qwen3 by its second model runner"
    SECOND_RUNNER_FOR_LLAMA = (0, 23), "does so for Llama and Mistral"
    SECOND_RUNNER_FOR_SOME_MOE = (0, 24), "does so if they are quantized, and for three MoE models"
    SECOND_RUNNER_FOR_DENSE = (0, 25), "does so for every dense model that is no hybrid"
    BATCHES_IN_FLIGHT = (0, 26), "gives a sliding window pages for each batch in flight"
    ONE_COMMUNICATOR = (0, 26), "gathers logits through the communicator that its layers use"
    SMALL_WINDOW_PAGES = (0, 26), "gives a sliding window the kernel's smallest page"
    CHARGES_BUFFERS = (0, 27), "charges all that the engine holds, its runner's buffers included"
    PROFILES_IMAGES = (0, 27), "encodes images in the second runner's profiling run too"
    PACKS_BY_GROUP = (0, 27), "makes a packed page as large as the largest group of layers"
    WIDE_MLA_HYBRID_PAGES = (0, 27), "rounds the pages of a hybrid with MLA to 128 tokens"
    CACHES_HYBRID_PREFIXES = (0, 28), "caches a hybrid's prefixes, with one state for each"
    LARGER_BATCHES = (0, 28), "has larger batches and graphs on Blackwell"
    SECOND_RUNNER_FOR_ALL = (0, 29), "runs every model by the second runner"
    BUDGETS_ALL_GRAPHS = (0, 29), "takes the second runner's graphs out of the budget too"
    KEEPS_NULL_PAGE = (0, 29), "checks that a request fits beside the page that it keeps empty"
    PACKS_UNPADDED = (0, 29), "packs caches of unlike sizes without padding them"
    YARN_IS_SCALED = (0, 30), "takes max_position_embeddings to include YaRN's factor"
    FULL_WINDOW_PAGES = (0, 30), "gives a sliding window pages of the usual size again"
    NVFP4_LATENTS = (0, 30), "has the cache type nvfp4_ds_mla"
    UNSPLIT_PROFILE = (0, 31), "keeps small tensors from pinning freed activations as it profiles"
    SMALL_SPARSE_WORKSPACE = (0, 32), "reserves less for DSA's prefill past 256K tokens"
    MAMBA_CHECKPOINTS = (0, 32), "keeps one more Mamba state for prefix caching, and never all"
    DELTA_CHECKPOINTS = (0, 33), "keeps one more state of DeltaNet too"
    SMALL_BATCHES_ON_GB10 = (0, 33), "treats a GB10 as a small GPU"
    MEASURES = (0, 34), "gives the cache what is left after warm-up, in pages of 64 tokens"
    NO_EMBEDDING_ADAPTERS = (0, 35), "reserves no adapters for the embeddings and the head"
    ENDS_ONCE = (0, 35), "gives only one pipeline stage the embeddings of most models"


SECOND_RUNNER_DRAFTS = {
    "draft_model": (0, 31),
    "ngram": (0, 32),
    "ngram_gpu": (0, 32),
    "medusa": (0, 33),
    "mlp_speculator": (0, 33),
    "suffix": (0, 34),
}
"""Before these releases, these methods of speculation need the first runner."""


@dataclass(frozen=True)
class Release:
    number: tuple[int, int]

    def __str__(self) -> str:
        return "{}.{}".format(*self.number)

    def has(self, change: Change) -> bool:
        return self.number >= change.value[0]

    @property
    def first_engine(self) -> bool:
        """Swaps to the CPU, and runs a prompt of up to 32K tokens in one batch."""
        return not self.has(Change.NEW_ENGINE)

    @property
    def measures(self) -> bool:
        return self.has(Change.MEASURES)

    @property
    def utilization(self) -> float:
        return 1.0 if self.measures else 0.92 if self.has(Change.HIGHER_UTILIZATION) else 0.9

    @property
    def page_size(self) -> int:
        return 64 if self.measures else 16


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def find_release(version: str | None) -> Release:
    """By default the installed one, or else the one that real starts confirmed."""
    if not (version := version or installed_version()):
        return Release(CHECKED[0])
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise ThresherError(f"{version!r} is not a version of vLLM, such as 0.26") from None
    return Release((parsed.major, parsed.minor))
