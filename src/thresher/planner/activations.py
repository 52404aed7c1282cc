"""The peak of vLLM's profiling run: a full batch through the model, then through the sampler.

Each function counts the tensors that are alive at the fullest moment of one sublayer, as vLLM's
model code and torch.compile leave them. Widths are values per token.
"""

from itertools import chain
from typing import NamedTuple

from thresher.integers import round_up
from thresher.models.architecture import Origin
from thresher.models.quantization import MXFP4
from thresher.models.sublayers import (
    Attention,
    Compressed,
    Experts,
    Latent,
    Mlp,
    Recurrent,
    Sublayer,
)
from thresher.planner.estimate import MIB, Estimate
from thresher.planner.parameters import scheme_of
from thresher.planner.releases import Change
from thresher.planner.scenario import Scenario
from thresher.planner.weights import sparse_workspace

CUBLAS_BYTES = 32 * MIB
_INDEXER_LOGITS_BYTES = 512 * MIB
# A first start tunes kernels, and clears the GPU's cache between timings with these.
_INDUCTOR_TUNING_BYTES, _TRITON_TUNING_BYTES = 60 * MIB, 256 * MIB
_MULTIPROCESSORS = 132

_FREES_GATE = ("glm4", "granitemoehybrid", "llama", "llama4_text", "ministral3", "mistral", "phi3")
_NORMS_OUT_OF_PLACE = ("gemma", "gemma2", "gemma3_text", "qwen3_next")
_NORMS_QK = ("gemma3_text", "olmo3", "olmoe", "qwen3", "qwen3_moe")


class Peak(NamedTuple):
    estimate: Estimate
    kept: int  # the part that stays allocated


def _hidden_states(scenario: Scenario) -> int:
    """Those alive as an MLP starts: the residual, the layer's input and the attention's output."""
    model = scenario.model
    if streams := model.fields.optional("hc_mult"):  # a residual of several streams, old and new
        return (2 * streams + 1) * model.hidden
    if scenario.compiles:
        return 2 * model.hidden
    return (3 + (model.model_type in _NORMS_OUT_OF_PLACE)) * model.hidden


def _attention(scenario: Scenario, sublayer: Attention) -> int:
    model, q, kv = scenario.model, sublayer.q_width, sublayer.kv_width
    normed = model.model_type in _NORMS_QK or (
        model.model_type == "glm4_moe" and model.fields.flag("use_qk_norm")
    )
    if scenario.compiles:  # the output of the layer before is still there
        return sublayer.qkv_width + kv + (2 + normed + sublayer.gated) * q
    if sublayer.gated:  # normed and rotated copies, the gate, its sigmoid and the product
        return sublayer.qkv_width + kv + 5 * q
    if model.model_type == "minimax_m2":  # norms all heads as one, in float32
        return sublayer.qkv_width + 6 * q + 2 * kv - model.hidden
    return sublayer.qkv_width + q + normed * (q + kv)


def _recurrent(scenario: Scenario, sublayer: Recurrent) -> int:
    conv, width = sublayer.conv_width, sublayer.width
    projected = conv + width
    if not sublayer.delta:  # two copies of the convolution's input, or a norm of groups in float32
        in_float32 = not scenario.compiles and sublayer.num_groups > 1
        tuning = _TRITON_TUNING_BYTES // (scenario.batch_tokens * scenario.dtype_bytes)
        return projected + width + max(2 * conv, 4 * width * in_float32, tuning)
    if scenario.model.name == "Qwen3NextForCausalLM":  # its heads are interleaved, and get sorted
        return projected + 4 * width + conv + scenario.model.hidden
    return projected + 3 * width


def context_bytes(scenario: Scenario, sublayer: Latent) -> int:
    """The keys and values of a chunk of context. A run without a batch allocates as much."""
    slots = scenario.batch_requests * (scenario.settings.block_size or scenario.release.page_size)
    chunk = max(min(max(8 * scenario.max_len, 4 * slots), 64 * 1024), slots)
    return chunk * sublayer.up_projection.outputs * scenario.dtype_bytes


def _latent_bytes(scenario: Scenario, sublayer: Latent) -> int:
    """Beside the queries, either the keys of a chunk of context or the indexer's scores."""
    size, hidden = scenario.dtype_bytes, scenario.model.hidden
    row, alive = scenario.batch_tokens * size, hidden + sublayer.q_width + sublayer.latent_width
    if not scenario.compiles:  # the layer's input, and the latents before their norms
        alive += hidden + 2 * sublayer.q_rank + sublayer.kv_rank
    attending = row * sublayer.num_q_heads * sublayer.v_dim + context_bytes(scenario, sublayer)
    scoring = 0
    if sublayer.indexer:  # its queries, and their FP8 copy
        queries = scenario.batch_tokens * sublayer.indexer.num_heads * sublayer.indexer.head_dim
        scoring = _INDEXER_LOGITS_BYTES + queries * (scenario.dtype_bytes + 1)
    return row * alive + max(attending, scoring)


def _compressed_bytes(scenario: Scenario, sublayer: Compressed) -> int:
    """Queries and outputs, for heads that FlashMLA pads to 64, and the indexer's scores."""
    width = 2 * round_up(sublayer.num_q_heads, 64) * sublayer.head_dim + sublayer.out_width
    width += _hidden_states(scenario)
    scoring = _INDEXER_LOGITS_BYTES * bool(sublayer.indexer)
    return width * scenario.batch_tokens * scenario.dtype_bytes + scoring


def _mlp(scenario: Scenario, sublayer: Mlp) -> int:
    model, fp8_copy = scenario.model, sublayer.width // 2 * scenario.quantization.has_fp8
    if not scenario.compiles:  # the gate may still be there as the product is projected
        projecting = (model.hidden + fp8_copy) * (model.model_type not in _FREES_GATE)
        return sublayer.up_width + sublayer.width + projecting
    # The attention's output is still there, and an ungated activation works in place.
    first = scenario.layers[0][0]
    attended = first.q_width if isinstance(first, Attention) else model.hidden
    return (
        attended
        + sublayer.up_width
        + ((fp8_copy or sublayer.width) if sublayer.gated else model.hidden)
    )


def _fuses_experts(scenario: Scenario, sublayer: Experts) -> bool:
    """Triton's MXFP4 kernel allocates as it goes. The others use a workspace that stays."""
    scheme = scheme_of(scenario.quantization, len(scenario.layers) - 1, sublayer.routed(1)[0])
    return scheme == MXFP4 and scenario.hopper_kernels


def _experts(scenario: Scenario, sublayer: Experts) -> int:
    """Data-parallel replicas gather their batches, and each runs its experts on all of them."""
    hidden, replicas = scenario.model.hidden, scenario.settings.data_parallel_size
    routed = hidden if replicas == 1 else 2 * replicas * hidden
    if _fuses_experts(scenario, sublayer):
        routed += replicas * sublayer.topk * (sublayer.expert.width + hidden)
        routed += 2 * hidden * scenario.compiles
    return max(routed, _mlp(scenario, sublayer.shared) if sublayer.shared else 0)


def _sublayer_bytes(scenario: Scenario, sublayer: Sublayer) -> int:
    if isinstance(sublayer, Latent):
        return _latent_bytes(scenario, sublayer)
    if isinstance(sublayer, Attention):
        width = _attention(scenario, sublayer)
    elif isinstance(sublayer, Recurrent):
        width = _recurrent(scenario, sublayer)
    elif isinstance(sublayer, Compressed):
        return _compressed_bytes(scenario, sublayer)
    elif isinstance(sublayer, Experts):
        width = _experts(scenario, sublayer)
    else:
        width = _mlp(scenario, sublayer) if isinstance(sublayer, Mlp) else 0
    return (_hidden_states(scenario) + width) * scenario.batch_tokens * scenario.dtype_bytes


def _workspace_bytes(scenario: Scenario, sublayer: Sublayer) -> int:
    """Experts and indexers share one workspace, which grows to the largest demand."""
    if isinstance(sublayer, Latent) and sublayer.indexer:
        return 8 * scenario.sparse_prefill_tokens * (sublayer.indexer.head_dim + 4)
    if isinstance(sublayer, Compressed) and sublayer.indexer:
        keys = 8 * scenario.sparse_prefill_tokens // sublayer.ratio
        return keys * (sublayer.indexer.head_dim + 4)
    if not isinstance(sublayer, Experts) or _fuses_experts(scenario, sublayer):
        return 0
    hidden, expert = sublayer.latent or scenario.model.hidden, sublayer.expert
    rows = scenario.batch_tokens * scenario.settings.data_parallel_size * sublayer.topk
    return rows * (max(expert.width, hidden) + max(expert.up_width, hidden)) * scenario.dtype_bytes


def _forward_bytes(scenario: Scenario, layers: range) -> tuple[int, int]:
    """What stays allocated, and the peak. Layers before the first experts have no workspace yet."""
    sublayers = scenario.sublayers_of(layers)
    needs = {
        id(b): (_workspace_bytes(scenario, b), _sublayer_bytes(scenario, b)) for b in sublayers
    }
    workspace = loaded = sparse_workspace(scenario, sublayers[0])  # counted with the weights
    most = 0
    for sublayer in chain.from_iterable(scenario.layers[layers.start : layers.stop]):
        wanted, alive = needs[id(sublayer)]
        workspace = max(workspace, wanted)
        most = max(most, workspace + alive)
    return CUBLAS_BYTES + workspace - loaded, CUBLAS_BYTES + most - loaded


def _with_draft(scenario: Scenario, kept: int, forward: int) -> tuple[int, int]:
    """The draft runs while the target's output, and the inner states that it reads, are alive."""
    if not (scenario.draft and (drafter := scenario.drafter)):
        return kept, forward
    state = scenario.batch_tokens * scenario.model.hidden * scenario.dtype_bytes
    tapped = scenario.draft.taps * state
    its_kept, its_forward = _forward_bytes(drafter, range(len(drafter.layers)))
    kept = max(kept, its_kept)  # they share one workspace
    drafting = kept + state + tapped + max(its_forward - its_kept, tapped + state)
    return kept, max(forward + tapped, drafting)


def _first_sampler_bytes(scenario: Scenario) -> int:
    requests, size = scenario.batch_requests, scenario.dtype_bytes
    if not scenario.release.has(Change.UNSORTED_LOGITS):
        # Sorted values and their indices, masks and running sums.
        return requests * scenario.model.vocab_size * (size + 36)
    # In float32: the logits, their softmax and noise. Checking a draft token takes the logits of
    # two positions and a copy of one; then in float32 three more copies, a softmax and two noises.
    per_logit = 3 * size + 6 * 4 if scenario.draft else size + 3 * 4
    top_k = min(requests, _MULTIPROCESSORS) * 4  # a row for each multiprocessor
    return scenario.model.vocab_size * (requests * per_logit + top_k)


def _sampler_bytes(scenario: Scenario) -> int:
    model, requests, size = scenario.model, scenario.batch_requests, scenario.dtype_bytes
    hidden = (scenario.batch_tokens + 2 * requests) * model.hidden * size
    if not scenario.second_runner:
        return hidden + _first_sampler_bytes(scenario)
    # Ranks gather their shares, and the result is put in order.
    copies = 1 if scenario.settings.tensor_parallel_size == 1 else 2.5
    return hidden + int(requests * model.vocab_size * size * copies)


def warm_up_bytes(scenario: Scenario) -> int:
    """What sampling a full batch takes once the cache and the graphs are in place.

    The second runner profiles only the logits. It warms up with a float32 copy of them, for every
    draft token too, and a softmax.
    """
    if not scenario.second_runner:
        return _first_sampler_bytes(scenario)
    rows = min(scenario.batch_requests * (1 + scenario.draft_tokens), scenario.batch_tokens)
    row_bytes = rows * (scenario.dtype_bytes + 4) + scenario.batch_requests * 4
    return row_bytes * scenario.model.vocab_size


def received_bytes(scenario: Scenario, layers: range) -> int:
    """A later pipeline stage keeps a buffer for the hidden states and the residual."""
    states = 2 * scenario.batch_tokens * scenario.model.hidden * scenario.dtype_bytes
    return states if layers.start else 0


def _tower_bytes(scenario: Scenario) -> tuple[int, int]:
    """Encoding as many of the largest images as a batch takes, and what that leaves behind."""
    tower, (per_request, each) = scenario.tower, scenario.images
    unprofiled = scenario.second_runner and not scenario.release.has(Change.PROFILES_IMAGES)
    if tower is None or scenario.settings.skip_mm_profiling or unprofiled:
        return 0, 0
    allowed = scenario.batch_requests * max(min(per_request, scenario.max_len // each), 1)
    tokens = max(min(scenario.batch_tokens // each, allowed), 1) * each
    inner = max(tower.mlp.up_width + tower.mlp.width, 8 * tower.hidden) // scenario.tower_ranks
    width = tower.patch_values + 4 * tower.hidden + inner
    return (
        tokens * tower.patches_per_token * width * scenario.dtype_bytes,
        tokens * scenario.model.hidden * scenario.dtype_bytes,
    )


def _compiling_bytes(scenario: Scenario) -> int:
    """Inductor tunes its first kernel on a random stand-in for the embeddings."""
    model = scenario.model
    rows = model.vocab_size // scenario.settings.tensor_parallel_size + scenario.batch_tokens
    return rows * model.embedding_width * scenario.dtype_bytes + _INDUCTOR_TUNING_BYTES


def _spread(scenario: Scenario) -> tuple[float, float]:
    """The ends of the range, as shares. It is narrowest for what real starts have confirmed."""
    if scenario.model.origin is not Origin.FAMILY:
        return 0.5, 2
    one_hopper = scenario.hopper and scenario.settings.gpus == 1
    plain = not (scenario.draft or scenario.settings.enable_lora)
    return (
        (0.7, 1.25) if one_hopper and plain and scenario.release.number == (0, 26) else (0.5, 1.6)
    )


def peak(scenario: Scenario, layers: range) -> Peak:
    compiled, last = scenario.compiles, layers.stop == len(scenario.layers)
    kept, forward = _forward_bytes(scenario, layers)
    if last:
        kept, forward = _with_draft(scenario, kept, forward)
    if compiled and not scenario.model.has(Latent):
        forward += _INDUCTOR_TUNING_BYTES
    sampler = _sampler_bytes(scenario) if last else 0
    received = 0 if scenario.second_runner else received_bytes(scenario, layers)
    encoding, images = _tower_bytes(scenario)
    size = max(images + received + max(forward, kept + sampler), CUBLAS_BYTES + encoding)
    first_start = max(size, _compiling_bytes(scenario) if compiled and not layers.start else 0)
    if compiled and last and (drafter := scenario.drafter):
        state = scenario.batch_tokens * scenario.model.hidden * scenario.dtype_bytes
        first_start = max(first_start, kept + state + _compiling_bytes(drafter))
    low, high = _spread(scenario)
    return Peak(Estimate(first_start, int(low * size), int(high * first_start)), kept + received)
