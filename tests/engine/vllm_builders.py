"""Runs our builder over vLLM's own for CUDA, without their kernels: python vllm_builders.py MODEL

It fails by an assertion. See vllm_backends.py for what is pretended.
"""

import os
import sys
from importlib import import_module
from inspect import signature
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import vllm_backends

from thresher.integrations.vllm import compat, plugin
from thresher.paging import key_copy
from thresher.paging.cache import location

# New and all tokens. The third is ours between two that are not, and the last is ours.
Q_LENS, KV_LENS = [1, 40, 600, 300, 700], [90, 50, 3000, 3500, 4000]


class Blank(MagicMock):
    """A class, since vLLM asks whether an object is of it."""

    def __init__(self, *_, **__):
        super().__init__()

    def _get_child_mock(self, **_):
        return MagicMock()


def builder_over(model, backend, sinks=False, **options):
    from vllm.config import set_current_vllm_config

    options |= {"attention_backend": backend, "max_model_len": 4096, "dtype": "bfloat16"}
    config = vllm_backends.configure({"model": model, "options": options})
    config.cache_config.kv_cache_layout = "LBNHC"
    (layer,) = vllm_backends.layers(config, [{"head_size": 128, "sinks": sinks}])
    with set_current_vllm_config(config):
        older = hasattr(layer, "get_kv_cache_spec")
        spec = layer.get_kv_cache_spec(config) if older else layer.get_kv_cache_config(config).spec
        given = spec, [layer.layer_name], config, torch.device("cpu")
        return layer.attn_backend.get_builder_cls()(*given), layer.attn_backend


def begin(builder, q_lens, new=()):
    scheduled = SimpleNamespace(
        total_num_scheduled_tokens=sum(q_lens), scheduled_new_reqs=new, num_scheduled_tokens=q_lens
    )
    builder.worker.traffic.begin(scheduled, range(len(q_lens)), range(len(q_lens)))


def build(builder, q_lens, kv_lens, buffers=None):
    """Without `begin`, it is a dummy run. With `buffers`, its tensors stay in their places."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts, lengths = torch.tensor([0, *q_lens]).cumsum(0).int(), torch.tensor(kv_lens).int()
    table = torch.zeros(len(q_lens), 256, dtype=torch.int32)
    tensors = starts, lengths, table, torch.zeros(sum(q_lens), dtype=torch.int64)
    if buffers is not None:
        tensors = [
            buffers.setdefault((n, len(own)), own).copy_(own) for n, own in enumerate(tensors)
        ]
    starts, lengths, table, slots = tensors
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths.clone(),
        num_reqs=len(q_lens),
        num_actual_tokens=sum(q_lens),
        max_query_len=max(q_lens),
        max_seq_len=max(kv_lens),
        block_table_tensor=table,
        slot_mapping=slots,
    )
    with set_current_vllm_config(builder.vllm_config):
        metadata = builder.build(0, common)
    assert common.seq_lens.tolist() == kv_lens == common.seq_lens_cpu_upper_bound.tolist()
    return metadata


def arrival(row, **extras):
    asking = SimpleNamespace(extra_args=extras)
    return SimpleNamespace(
        req_id=row, sampling_params=asking, prompt_token_ids=[], num_computed_tokens=0
    )


def mixed_step(builder):
    """The fourth request asks for dense attention."""
    begin(builder, Q_LENS, [arrival(3, thresher="dense")])
    return build(builder, Q_LENS, KV_LENS).thresher.rest


def check_what_a_graph_reads(model):
    """A replay ignores the step's metadata, and reads what was captured."""
    with patch.object(compat, "graphed_rows", return_value=1):
        builder, _ = builder_over(model, "FLASH_ATTN")
    kernels, held = builder._attention()._kernels, torch.zeros(2, dtype=torch.int32)
    plan = kernels.plan  # a GPU's keeps its address, and takes nothing of so short a batch
    kernels.plan = MagicMock(
        side_effect=lambda step: held.copy_(
            plan(step) if step.max_kv_len > 1 else step.batch.kv_lens
        )
    )
    build(builder, [1, 1], [1, 1])
    captured = build(builder, [1, 1], [1, 1]).thresher
    steps = [
        ([50, 60], [50, 60], [True, False], 0),
        ([51, 3000], [51, 0], [True, True], 1),
        ([52, 62], [52, 62], [True, False], 1),
        ([53, 63], [53, 63], [True, False], 0),
        ([3000, 3001], [0, 0], [False, True], 1),
        ([54, 64], [54, 64], [True, False], 1),
    ]
    for kv_lens, left, on, plans in steps:
        kernels.plan.reset_mock()
        begin(builder, [1, 1])
        assert build(builder, [1, 1], kv_lens).seq_lens.tolist() == left
        assert captured.rest.seq_lens.tolist() == left
        assert [switch.on for switch in captured.switches] == on
        assert kernels.plan.call_count == plans
    assert build(builder, [1, 1], [1, 1]).thresher.rest.seq_lens is held


def check_a_schedule_is_kept_while_it_would_be_the_same(model):
    from vllm.v1.attention.backends import flash_attn

    with patch.object(compat, "graphed_rows", return_value=2):
        builder, _ = builder_over(model, "FLASH_ATTN")
    dense = builder._rest.builder
    dense.aot_schedule, dense.use_full_cuda_graph, dense.aot_sliding_window = True, False, (-1, -1)
    build(builder, [1, 1], [1, 1])
    build(builder, [2, 1], [2, 1])
    steps = [
        ([1, 1], [46, 60], True),
        ([1, 1], [47, 61], False),
        ([1, 1], [48, 62], False),
        ([1, 1], [49, 63], True),
        ([2, 1], [51, 64], True),
        ([1, 2], [52, 64], True),
        ([1, 1], [53, 64], True),
        ([1, 1], [54, 3000], True),  # the second is ours
        ([1, 1], [55, 64], True),
        ([1, 1], [56, 64], True),  # and the step before was planned
        ([1, 1], [57, 64], False),
    ]
    buffers, last = {}, None
    with patch.object(flash_attn, "get_scheduler_metadata", lambda **_: torch.zeros(1)):
        for q_lens, kv_lens, is_new in steps:
            begin(builder, q_lens)
            metadata = build(builder, q_lens, kv_lens, buffers)
            assert metadata.scheduler_metadata is not None
            assert (metadata.scheduler_metadata is not last) == is_new, kv_lens
            assert metadata.max_seq_len == max(kv_lens)
            assert metadata.query_start_loc.diff().tolist() == q_lens
            assert metadata.seq_lens[0] == kv_lens[0]
            last = metadata.scheduler_metadata
        begin(builder, [1, 1], [arrival(0)])  # the engine may have slept
        woken = build(builder, [1, 1], [58, 64], buffers)
        assert woken.scheduler_metadata is not last
        begin(builder, [1, 1])
        assert build(builder, [1, 1], [59, 64], buffers) is woken
        begin(builder, [1, 1])  # with tensors in other places
        assert build(builder, [1, 1], [60, 64]).seq_lens.tolist() == [60, 64]


def check_a_large_batch_keeps_its_schedule_while_nothing_is_split(model):
    with patch.object(compat, "graphed_rows", return_value=1):
        builder, _ = builder_over(model, "FLASH_ATTN")
    buffers, last, ones = {}, None, [1] * 400

    def is_kept(kv_lens, q_lens=ones):
        nonlocal last
        begin(builder, q_lens)
        before, last = last, build(builder, q_lens, kv_lens, buffers)
        assert (last.seq_lens.tolist(), last.max_seq_len) == (kv_lens, max(kv_lens))
        return last is before

    build(builder, ones, ones)
    grown = [is_kept([n, n - 5] * 200) for n in range(79, 83)]
    assert grown == [False, True, False, True]  # the longest begins a block
    assert not is_kept([83] * 399 + [0], [*ones[1:], 0])
    assert [is_kept([n] + [5] * 399) for n in (84, 85)] == [False, False]  # it may be split


def check_our_call_is_that_of_vllm_s_layer(model, **options):
    from vllm.v1.attention.backends import fa_utils, flash_attn

    builder, _ = builder_over(model, "FLASH_ATTN", **options)
    (layer,) = builder.vllm_config.compilation_config.static_forward_context.values()
    impl, is_fp8 = layer.impl, layer.impl.own.fp8
    impl.own.copy_keys(0)
    impl.logits_soft_cap, impl.scale = 5.0, 0.3
    begin(builder, [1, 40])
    step = build(builder, [1, 40], [90, 50])
    step.scheduler_metadata, step.max_num_splits = torch.zeros(1), 32
    cache = torch.zeros(4, 2, 16, 256, dtype=torch.uint8 if is_fp8 else torch.bfloat16)
    query, output = torch.zeros(2, 48, 8, 128)  # with a graph's padding
    defaults = signature(fa_utils.flash_attn_varlen_func).parameters

    def passed(module):
        with patch.object(module, "flash_attn_varlen_func") as kernel:
            impl.forward(layer, query, None, None, cache, step, output)
        given = {name: own.default for name, own in defaults.items()} | kernel.call_args.kwargs
        given["window_size"] = given["window_size"] or [-1, -1]
        read = (name for name in given if is_fp8 or "descale" not in name)
        return {n: location(given[n]) if torch.is_tensor(given[n]) else given[n] for n in read}

    ours = passed(fa_utils)
    del step.is_plain
    assert ours == passed(flash_attn)


def check_like_steps_share_their_metadata(model, graphed_rows):
    with patch.object(compat, "graphed_rows", return_value=graphed_rows):
        builder, _ = builder_over(model, "FLASH_ATTN")
    buffers, last = {}, None

    def is_kept(kv_lens, new=(), is_step=True):
        nonlocal last
        if is_step:
            begin(builder, [1, 1], new)
        before, last = last, build(builder, [1, 1], kv_lens, buffers)
        if rest := last.thresher.rest:
            asked = builder.worker.traffic._rows["dense"]
            left = [n * (n < 1000 or row in asked) for row, n in enumerate(kv_lens)]
            assert (rest.seq_lens.tolist(), rest.max_seq_len) == (left, max(kv_lens))
        return last is before

    assert [is_kept([50 + n, 3006 + n]) for n in range(5)] == [False, True, True, False, True]
    assert not is_kept([3011, 55])
    assert [is_kept([3012 + n, 2000 + n]) for n in range(2)] == [False, True]
    assert not is_kept([3014, 2002], [arrival(1)])
    assert not is_kept([3015, 2003], is_step=False)
    assert [is_kept([3015 + n, 2003 + n]) for n in range(2)] == [False, True]
    buffers.pop((1, 2))
    assert [is_kept([3017 + n, 2005 + n]) for n in range(2)] == [False, True]
    assert not is_kept([3019, 2007], [arrival(1, thresher="dense")])
    assert not is_kept([3020, 2008])


def check_flash_attention(model):
    from vllm.v1.attention.backends import flash_attn

    flash_attn.get_scheduler_metadata = MagicMock()
    builder, backend = builder_over(model, "FLASH_ATTN")
    assert mixed_step(builder).seq_lens.tolist() == [90, 50, 0, 3500, 0]
    begin(builder, [1, 700])
    assert build(builder, [1, 700], [90, 4000]).thresher.phases == ("prefill",)
    assert not backend.supports_kv_cache_update_bypass
    if hasattr(builder.dense_type, "get_varlen_cudagraph_max_query_len"):
        from vllm.v1.worker.gpu.attn_utils import get_varlen_cudagraph_unsupported_backend

        config = builder.vllm_config
        config.speculative_config = SimpleNamespace(num_speculative_tokens=3)
        group = MagicMock(get_metadata_builder=lambda _: builder, backend=backend)
        assert get_varlen_cudagraph_unsupported_backend([[group]], config, 4) is None
        assert get_varlen_cudagraph_unsupported_backend([[group]], config, 5)


def check_triton(model):
    builder, _ = builder_over(model, "TRITON_ATTN")
    assert mixed_step(builder).seq_lens.tolist() == [90, 50, 0, 3500, 0]


def check_flashinfer(model):
    module = import_module("vllm.v1.attention.backends.flashinfer")
    module._copy_page_indices_kernel, module.fast_plan_decode = MagicMock(), MagicMock()
    module.BatchPrefillWithPagedKVCacheWrapper = torch.cuda.Event = Blank
    builder, _ = builder_over(model, "FLASHINFER")
    rest = mixed_step(builder)
    assert (rest.num_decodes, rest.num_prefills, rest.num_actual_tokens) == (1, 3, sum(Q_LENS[:4]))
    plan = rest.prefill.wrapper.plan.call_args.kwargs
    lengths = (
        plan["page_size"] * (plan["paged_kv_indptr"].diff() - 1) + plan["paged_kv_last_page_len"]
    )
    assert lengths.tolist() == [50, 600, 3500], plan


def check_a_shared_page_s_copy():
    """Two layers lie in one allocation, so vLLM copies each page without its padding."""
    from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

    pages, shape = 4, (2, 16, 128)
    memory = torch.randn(2, pages, 2 * 16 * (128 + 18)).bfloat16()
    cache = memory[1, :, : 2 * 16 * 128].unflatten(1, shape)
    copy = key_copy.in_padding(cache, 4)
    runner = SimpleNamespace(kv_cache_config=SimpleNamespace(num_blocks=pages))
    runner.update_requests = lambda step: copy_kv_cache_blocks_inplace(
        [cache], pages, step.kv_cache_block_copies
    )
    step = SimpleNamespace(kv_cache_block_copies=[(1, 3)])
    runner.update_requests(step)
    assert torch.equal(cache[3], cache[1])
    assert not torch.equal(copy[3], copy[1])
    compat.copy_with_pages(runner, lambda: [copy])
    runner.update_requests(step)
    assert torch.equal(copy[3], copy[1])


def main(model):
    vllm_backends.pretend()
    os.environ["THRESHER"] = "1"
    plugin.register()
    import_module("vllm.distributed.parallel_state")._TP = SimpleNamespace(rank_in_group=0)
    for check in check_flash_attention, check_what_a_graph_reads, check_triton, check_flashinfer:
        check(model)
    check_a_schedule_is_kept_while_it_would_be_the_same(model)
    check_a_large_batch_keeps_its_schedule_while_nothing_is_split(model)
    check_our_call_is_that_of_vllm_s_layer(model, sinks=True)
    check_our_call_is_that_of_vllm_s_layer(model, kv_cache_dtype="fp8")
    for graphed_rows in 0, 1:
        check_like_steps_share_their_metadata(model, graphed_rows)
    if compat.installed_version().startswith("0.35"):
        check_a_shared_page_s_copy()


if __name__ == "__main__":
    main(*sys.argv[1:])
