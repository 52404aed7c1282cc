"""Runs a ragged batch through the places where vLLM calls DSA: `python dsa_layers.py MODEL`.

vLLM cannot run this model on a CPU, so its layers' calls are made here, with its real config,
plugin loader, metadata and forward context.
"""

import inspect
import sys
from importlib import import_module
from types import SimpleNamespace

import torch
import vllm
from dsa_cases import PAGE_SIZE, expected_indices, make_case
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerBase

from thresher.dsa import warmup, write_index_keys
from thresher.paging.tokens import slots_of, tokens_of

LENGTHS, K = [(1, 600), (2, 70), (3, 700), (20, 530)], 512


def call(function, parameters, **known):
    """With None for the required parameters that the plugin has no use for."""
    required = [name for name, p in parameters.items() if p.default is p.empty]
    return function(*(known.get(name) for name in required))


def main(model):
    load_general_plugins()
    from vllm.model_executor.layers import sparse_attn_indexer as operator
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    warmup.PREFILL = warmup.DECODE = {"requests": 2, "new": 1, "length": 600}
    config = EngineArgs(model, block_size=64, max_model_len=1024).create_engine_config()
    case = make_case(LENGTHS, heads=64)
    count, buffer = len(case.q), torch.full((40, K), -7, dtype=torch.int32)
    requests, visible = tokens_of(case.batch, count)
    slots = slots_of(visible[:, None] - 1, case.page_table[requests], PAGE_SIZE)[:, 0]
    keys = torch.stack([case.keys[r][n - 1] for r, n in zip(requests, visible, strict=True)])
    write_index_keys(case.index_cache, slots, 0 * keys)  # for the plugin to write
    common = CommonAttentionMetadata(
        query_start_loc=case.cu_seqlens_q,
        query_start_loc_cpu=case.cu_seqlens_q,
        seq_lens=case.kv_lens,
        num_reqs=len(LENGTHS),
        num_actual_tokens=count,
        max_query_len=20,
        max_seq_len=700,
        block_table_tensor=case.page_table,
        slot_mapping=slots,
    )
    with set_current_vllm_config(config):
        impl = make_impl(buffer)
        layer = DeepseekV32IndexerCache(132, torch.uint8, "cache", config.cache_config)
        spec = SimpleNamespace(block_size=PAGE_SIZE)
        builder = layer.get_attn_backend().get_builder_cls()(spec, ["cache"], config, slots.device)
    known = {"k_cache_prefix": "cache", "kv_cache": case.index_cache, "q_quant": case.q, "k": keys}
    known |= {"weights": case.weights, "topk_tokens": K, "topk_indices_buffer": buffer}
    parameters = inspect.signature(operator.sparse_attn_indexer).parameters
    neutral = {int: 0, bool: False, torch.Tensor: keys}
    known = {name: neutral.get(p.annotation) for name, p in parameters.items()} | known
    entries = [torch.ops.vllm.sparse_attn_indexer]
    if not vllm.__version__.startswith("0.26"):
        entries.append(import_module("vllm.models.deepseek_v32.attention").sparse_attn_indexer)
    for name in ("k_cache_prefix", "dense_mha_metadata_layer_name"):
        known[name] = operator._encode_layer_name("cache")
    for entry in entries:
        buffer.fill_(-7)
        with set_forward_context({"cache": builder.build(0, common)}, config):
            call(entry, parameters, **known)
        assert buffer[:count].tolist() == expected_indices(case, LENGTHS, K)
        assert (buffer[count:] == -7).all()

    metadata = SimpleNamespace(block_table=case.page_table, req_id_per_token=requests.int())
    out, _ = impl.forward_mqa(case.mla_q.split([512, 64], -1), case.mla_cache, metadata, None)
    torch.testing.assert_close(out, case.attend(buffer[:count])[0])
    counts = WorkerBase.thresher("counts")
    assert counts == {"indexer": count * len(entries), "attention": count}


def make_impl(buffer):
    """vLLM's constructor, less what it asks of a GPU."""
    from vllm.v1.attention.backends.mla import flashmla_sparse
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(buffer.device)
    flashmla_sparse.num_compute_units = lambda *_: 1
    torch.accelerator.current_device_index = torch.accelerator.empty_cache = lambda: 0
    base = sys.modules[flashmla_sparse.SparseMLACommonImpl.__module__]
    base.get_tensor_model_parallel_world_size = lambda: 1
    sizes = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"qk_rope_head_dim": 64, "qk_head_dim": 192, "kv_b_proj": None}
    impl = AttentionBackendEnum.FLASHMLA_SPARSE.get_class().get_impl_cls()
    kinds = None, None, "auto", None, "decoder", None
    return impl(8, 576, 0.05, 1, *kinds, topk_indices_buffer=buffer, **sizes)


if __name__ == "__main__":
    main(sys.argv[1])
