"""Stands in for the MLA backends and DSA's kernels, so that their layers can be built on a CPU."""

from types import SimpleNamespace

from cpu_vllm.dense import DenseBackend, DenseBuilder
from vllm.model_executor.layers.attention import mla_attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend


class Builder(DenseBuilder):
    def __init__(self, *args, **_):
        super().__init__(*args)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        return SimpleNamespace(
            num_actual_tokens=common.num_actual_tokens,
            num_decode_tokens=common.num_actual_tokens,
            num_decodes=common.num_reqs,
            num_prefills=0,
            decode=True,
            prefill=None,
            pages=common.block_table_tensor[:, 0].long(),
        )


class Impl(MLAAttentionImpl):
    """Every query gets the mean of its request's first page."""

    def __init__(self, num_heads, kv_lora_rank, **_):
        self.num_heads, self.rank = num_heads, kv_lora_rank

    def do_kv_cache_update(self, *_):
        pass

    def forward_mha(self, *_):
        raise NotImplementedError

    def forward_mqa(self, q, cache, metadata, layer):
        rows = cache[metadata.pages].flatten(1, -2).mean(1)[:, None, : self.rank]
        repeats = metadata.num_actual_tokens // len(rows)
        return rows.repeat_interleave(repeats, 0).repeat(1, self.num_heads, 1), None


class Backend(DenseBackend):
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
    is_mla = classmethod(lambda _: True)
    get_kv_cache_shape = staticmethod(lambda blocks, size, _, width, **__: (blocks, size, width))
    get_kv_cache_stride_order = staticmethod(lambda *_, **__: (0, 1, 2))


class SparseImpl(Impl):
    is_sparse = True


class SparseBackend(Backend):
    get_impl_cls = staticmethod(lambda: SparseImpl)
    is_sparse = classmethod(lambda _: True)


def install():
    dense = current_platform.get_attn_backend_cls

    def choose(selected, attn_selector_config, **_):
        name = "SparseBackend" if attn_selector_config.use_sparse else "Backend"
        return f"{__name__}.{name}" if attn_selector_config.use_mla else dense(selected)

    type(current_platform).get_attn_backend_cls = staticmethod(choose)
    mla_attention.get_mla_prefill_backend = lambda _: SimpleNamespace
    DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: Builder)
    DeepseekV32IndexerBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [16, 64])
