"""A second plugin for tests, under which vLLM's engine runs a DSA model on a CPU.

The scheduler, the model that a GPU gets, its sparse MLA layers, ShardQ and the collectives stay
vLLM's own. This supplies Hopper's choice of backend, and PyTorch for the GPU kernels around ours.
"""

import math
import sys
from functools import cache
from importlib.util import find_spec
from unittest.mock import Mock

import torch
from torch.nn.functional import layer_norm, rms_norm
from wrapt import patch_function_wrapper, when_imported

from thresher.dsa import caches, reference, rows, warmup
from thresher.paging.tokens import requests_of

MLA = "vllm.v1.attention.backends.mla"


def _backend(selected, attn_selector_config, num_heads=None):
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    plain = get_current_vllm_config().parallel_config.decode_context_parallel_size == 1
    if plain and attn_selector_config.kv_cache_dtype == "auto":
        return f"{MLA}.flashattn_mla_sparse.FlashAttnMLASparseBackend"
    init_workspace_manager(torch.device("cpu"))
    return f"{MLA}.flashmla_sparse.FlashMLASparseBackend"


def _keeping_chunks(check, _, args, kwargs):
    """vLLM's CPU platform would turn off chunked prefill for MLA, and change its pages."""
    config = args[0]
    scheduler, pages = config.scheduler_config, config.cache_config
    before = scheduler.max_num_batched_tokens, pages.block_size
    check(*args, **kwargs)
    scheduler.enable_chunked_prefill = True
    scheduler.max_num_batched_tokens, pages.block_size = before


def _slots(pages, positions, page_size):
    """Under decode context parallelism a rank stores only its own positions."""
    from vllm.distributed import get_dcp_group

    world, rank, interleave = get_dcp_group().world_size, get_dcp_group().rank_in_group, _turn()
    turns, within = positions // interleave, positions % interleave
    local = turns // world * interleave + within
    slots = pages[local // page_size].long() * page_size + local % page_size
    return torch.where(turns % world == rank, slots, -1)


@cache
def _turn():
    """First called while a layer is built, when vLLM has a current config."""
    from vllm.config import get_current_vllm_config

    return get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size


def _quantise(q, *_, **__):
    values, scales = caches.quantise(q)
    return values, scales[:, None]


def _write_latents(latent, rope, cache, slots, **_):
    caches.write_latents(cache, slots, torch.cat([latent, rope], -1))


def _rotated(vectors, positions, table, interleaved=True):
    cos, sin = table[positions].view(-1, *[1] * (vectors.ndim - 2), 64).chunk(2, -1)
    return reference.rotate(vectors, cos, sin, interleaved=interleaved)


def _norm_rope(positions, q, q_gain, q_eps, latent, gain, eps, rope, table, key, *rest, **named):
    """0.35's fused kernel, which also writes both caches."""
    named["kv_c_out"][:] = latent = rms_norm(latent, gain.shape, gain, eps)
    named["k_pe_out"][:] = rope = _rotated(rope, positions, table)
    *norm, key_table, indices = rest
    if named["has_indexer"]:
        indices[: len(q)] = -1
    if named["slot_mapping"] is not None:
        _write_latents(latent, rope, named["mla_kv_cache"], named["slot_mapping"])
    if named["indexer_slot_mapping"] is not None:
        key = layer_norm(key, key.shape[1:], *norm)
        key = _rotated(key, positions, key_table, named["index_rope_interleave"])
        caches.write_index_keys(named["indexer_k_cache"], named["indexer_slot_mapping"], key)
    return rms_norm(q, q_gain.shape, q_gain, q_eps)


def _queries(positions, rope, table, q, q_table, _latent, _scale, weights, *scales, **named):
    if q is not None:
        q = _rotated(q, positions, q_table, named["index_rope_interleave"])
        q, weights = caches.quantise_queries(q, weights * math.prod(scales))
    return q, weights, _rotated(rope, positions, table)


def _correct(out, lses, rank, *_, **__):
    lse = lses.logsumexp(0)
    return out * (lses[rank] - lse).exp().nan_to_num()[..., None], lse


def _requests(starts, out, _, count):
    out[:count] = requests_of(starts, count)
    return out[:count]


def _next_tokens(count, starts, slots, computed, tokens):
    spans = zip(slots.tolist(), starts.diff().tolist(), strict=False)
    return torch.cat([tokens[slot, computed[slot] + 1 :][:new] for slot, new in spans]).long()


def _no_dense_prefill(_):
    raise ValueError("so short prompts go through sparse MLA too")


def _set(module, **names):
    when_imported(module)(lambda found: vars(found).update(names))


@cache
def register():
    from cpu_vllm import operators, platforms

    warmup.PREFILL = warmup.DECODE = {"requests": 2, "new": 1, "length": 200}
    rows.SECONDS_PER_DOT = 1e-6
    torch.accelerator.current_device_index = torch.accelerator.empty_cache = lambda: 0
    flash = sys.modules["vllm.vllm_flash_attn"] = Mock()
    sys.modules["vllm.vllm_flash_attn.flash_attn_interface"] = flash
    platforms.PlainCpu.get_attn_backend_cls = staticmethod(_backend)
    patch_function_wrapper(platforms, "PlainCpu.check_and_update_config")(_keeping_chunks)
    operators._cache_slots = _slots
    _set(
        "vllm.model_executor.layers.attention.mla_attention",
        get_mla_prefill_backend=_no_dense_prefill,
    )
    _set("vllm._custom_ops", concat_and_cache_mla=_write_latents)
    _set("vllm.model_executor.models.deepseek_v2", per_token_group_quant_fp8=_quantise)
    _set(
        f"{MLA}.flashmla_sparse",
        num_compute_units=lambda *_: 1,
        get_mla_metadata=lambda **_: (0, 0),
    )
    _set("vllm.v1.attention.ops.common", correct_attn_out=_correct)

    @when_imported("vllm.model_executor.layers.sparse_attn_indexer")
    def _(module):
        def forward(self, *args):
            return self.forward_cuda(*args)

        module.SparseAttnIndexer.forward_native = forward

        @patch_function_wrapper(module, "SparseAttnIndexer.__init__")
        def _(build, _, args, kwargs):
            _turn()
            build(*args, **kwargs)

    if find_spec("vllm._cpu_ops"):
        _for_0_35()
    else:  # its CPU runner refuses context parallelism, for want of such slots as ours

        @patch_function_wrapper("vllm.utils.cpu_triton_utils", "compute_slot_mapping_kernel.func")
        def _(compute, _, args, kwargs):
            compute(*args, **kwargs | {"TOTAL_CP_WORLD_SIZE": 1})


def _for_0_35():
    from vllm import ModelRegistry
    from vllm.config import VllmConfig

    package = "vllm.models.deepseek_v32"
    ModelRegistry.register_model(
        "GlmMoeDsaForCausalLM", f"{package}.nvidia.model:DeepseekV32ForCausalLM"
    )
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    _set(f"{package}.attention", fused_norm_rope=_norm_rope, fused_q=_queries)
    _set(f"{package}.nvidia.model", has_full_vocab_on_rank=lambda _: False)  # a fused embedding
    _set("vllm._cpu_ops", get_prompt_logprobs_token_ids_cpu=_next_tokens)
    _set("vllm.v1.attention.ops.dcp", correct_attn_out=_correct)
    _set("vllm.v1.attention.ops.metadata", compute_token_to_req_indices=_requests)
