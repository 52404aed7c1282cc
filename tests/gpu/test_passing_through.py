"""What spares the host in a step that passes through changes no bit of its result."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from thresher.gpu.devices import is_hopper
from thresher.integrations.vllm.serving.beneath import Rest, splits_nothing
from thresher.integrations.vllm.serving.layer import Layer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
HEADS, KV_HEADS, PAGE, PAGES, SPLITS, PADDING = 16, 4, 16, 256, 32, 5
CACHES = pytest.mark.parametrize("cache", ["auto", "fp8"])


class Step(SimpleNamespace):
    """FlashAttention's metadata, whose other fields differ between versions of vLLM."""

    def __getattr__(self, _):
        return None


class Attention:
    def __init__(self, cache, head_size=128, softcap=None, sinks=None, heads_first=False):
        from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

        if not is_hopper(torch.device("cuda")):
            pytest.skip("needs a Hopper GPU")
        torch.manual_seed(0)
        self.dtype = torch.float8_e4m3fn if cache == "fp8" else torch.bfloat16
        sizes = HEADS, head_size, head_size**-0.5, KV_HEADS
        self.impl = FlashAttentionImpl(*sizes, None, None, cache, softcap, sinks=sinks)
        self.own = Layer((HEADS, KV_HEADS, head_size), 1, 0, None, cache == "fp8", Rest, None)
        self.module = SimpleNamespace()
        for name, scale in zip("qkv", (0.5, 1.5, 2.0), strict=True):
            setattr(self.module, f"_{name}_scale", torch.tensor(scale, device="cuda"))
            setattr(self.module, f"_{name}_scale_float", scale)
        pages = self.random(PAGES, PAGE, KV_HEADS, 2 * head_size).transpose(1, 2)
        pages = pages.contiguous() if heads_first else pages
        self.cache = pages.view(torch.uint8) if cache == "fp8" else pages
        self.query = self.random(1024, HEADS, head_size)
        self.table = torch.randint(PAGES, (1024, PAGES), dtype=torch.int32, device="cuda")

    def random(self, *shape):
        return torch.randn(shape, device="cuda").to(self.dtype)

    def step(self, q_lens, kv_lens):
        from vllm.vllm_flash_attn import get_scheduler_metadata

        starts = torch.tensor([0, *q_lens], device="cuda").cumsum(0).int()
        lengths = torch.tensor(kv_lens, device="cuda").int()
        sizes = len(q_lens), max(q_lens), max(kv_lens), *self.own.shape
        options = {"page_size": PAGE, "causal": True, "num_splits": SPLITS}
        return Step(
            num_actual_tokens=sum(q_lens),
            query_start_loc=starts,
            max_query_len=max(q_lens),
            seq_lens=lengths,
            max_seq_len=max(kv_lens),
            block_table=self.table[: len(q_lens)],
            scheduler_metadata=get_scheduler_metadata(
                *sizes, lengths, self.dtype, cu_seqlens_q=starts, **options
            ),
            max_num_splits=SPLITS,
            causal=True,
        )

    def result(self, step, ours):
        from thresher.integrations.vllm.serving import flash

        query = self.query[: step.num_actual_tokens + PADDING]
        output = torch.zeros_like(query, dtype=torch.bfloat16)
        if ours:
            pages = self.own.pages(self.module, self.cache)
            flash.attend(self.impl, self.module, query, pages, step, output)
        else:
            self.impl.forward(self.module, query, None, None, self.cache, step, output)
        assert output[:-PADDING].any(-1).all()
        return output


@CACHES
@pytest.mark.parametrize("kind", ["plain", "softcap", "sinks", "heads_first"])
def test_our_call_equals_that_of_vllm_s_layer(cache, kind):
    sinks = torch.linspace(0, 4, HEADS, dtype=torch.bfloat16, device="cuda")
    options = {"softcap": 2.0, "sinks": sinks, "heads_first": True}
    attention = Attention(cache, **{name: options[name] for name in options.keys() & {kind}})
    for lengths in ([1], [3000]), ([4, 4], [700, 90]), ([1, 300, 40], [900, 4000, 40]):
        step = attention.step(*lengths)
        assert torch.equal(attention.result(step, True), attention.result(step, False))


@CACHES
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_schedule_that_splits_nothing_serves_other_lengths(cache, head_size, rows):
    """One batch is the emptiest that is sure not to be split, and the other is split."""
    attention, q_lens = Attention(cache, head_size), [rows] * 200
    batches = ([4000] + [n] * 199 for n in range(4, 4000))
    emptiest = next(lengths for lengths in batches if splits_nothing(lengths, KV_HEADS))
    kept = attention.step(q_lens, list(range(3801, 4001))).scheduler_metadata
    for kv_lens in emptiest, [4000] + [4] * 199:
        step = attention.step(q_lens, kv_lens)
        fresh = attention.result(step, False)
        step.scheduler_metadata = kept
        stale = attention.result(step, True)
        torch.testing.assert_close(stale, fresh, atol=0.05, rtol=0.05)
        assert torch.equal(stale, fresh) == splits_nothing(kv_lens, KV_HEADS)
