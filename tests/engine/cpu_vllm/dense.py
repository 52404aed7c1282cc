"""A dense backend with FlashAttention's cache and its way with requests that have no keys."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class DenseBuilder(AttentionMetadataBuilder):
    def __init__(self, *args):
        super().__init__(*args)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        batch = common.query_start_loc, common.seq_lens, common.block_table_tensor
        return SimpleNamespace(batch=batch, max_seq_len=common.max_seq_len)


class DenseImpl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, _alibi, window, cache_dtype, *_):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.window, self.kv_cache_dtype = window, cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (rows,) = torch.where(slot_mapping >= 0)
        slots, page_size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // page_size, :, slots % page_size] = torch.cat([key, value], -1)[rows]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        output.zero_()
        starts, lengths, table = attn_metadata.batch if attn_metadata else torch.empty(3, 0)
        spans = pairwise(starts.tolist())
        for (start, end), kv_len, pages in zip(spans, lengths.tolist(), table, strict=False):
            assert kv_len <= attn_metadata.max_seq_len
            if kv_len == 0:
                continue
            keys = torch.arange(kv_len)
            rows = kv_cache[pages[keys // kv_cache.shape[2]].long(), :, keys % kv_cache.shape[2]]
            distance = keys[start - end :, None] - keys
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(0, 1)[None] for x in (query[start:end], *rows.chunk(2, -1))),
                attn_mask=(distance >= 0) & (distance < (self.window or kv_len)),
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class DenseBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float32,)

    @staticmethod
    def get_name():
        return "FLASH_ATTN"

    @staticmethod
    def get_impl_cls():
        return DenseImpl

    @staticmethod
    def get_builder_cls():
        return DenseBuilder

    @classmethod
    def supports_sliding_window(cls):
        return True

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


class HostBuilder(DenseBuilder):
    """As FlashInfer's, it plans by the host's lengths and wants a key for each query."""

    def _get_workspace_buffer(self):
        return torch.empty(0)

    def set_workspace_buffer(self, buffer):
        self.workspace = buffer

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        older = hasattr(common, "_seq_lens_cpu")
        host = common.seq_lens_cpu if older else common.seq_lens_cpu_upper_bound
        assert torch.equal(host, common.seq_lens)
        assert (common.seq_lens >= common.query_start_loc.diff()).all()
        return super().build(common_prefix_len, common, fast_build)


class HeadsFirstBackend(DenseBackend):
    """Stands in for FlashInfer with the other order in memory, where vLLM leaves it the choice."""

    @staticmethod
    def get_name():
        return "FLASHINFER"

    @staticmethod
    def get_builder_cls():
        return HostBuilder

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension=False):
        return tuple(range(4 + include_num_layers_dimension))
