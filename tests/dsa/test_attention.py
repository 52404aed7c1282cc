import struct

import pytest
import torch
from dsa_cases import make_case
from torch.nn.functional import scaled_dot_product_attention

from thresher import ThresherError, dsa
from thresher.dsa import caches, operations, reference, warmup


def test_an_indexer_page_holds_all_values_and_then_all_scales():
    cache, keys = torch.zeros(2, 64, 132, dtype=torch.uint8), torch.zeros(3, 128)
    keys[0, :2], keys[1] = torch.tensor([1000.0, -4.0]), 7
    caches.write_index_keys(cache, torch.tensor([64 + 5, -1, 3]), keys)
    first, second = (bytes(page.flatten().tolist()) for page in cache)
    # 1000 / 448 rounds up to a scale of 4. In e4m3, 250 rounds to 256, 0x78, and -1 is 0xB8.
    assert second[5 * 128 :][:3] == b"\x78\xb8\0"
    assert struct.unpack_from("<f", second, 8192 + 4 * 5) == (4.0,)
    assert struct.unpack_from("<f", first, 8192 + 4 * 3) == (2.0**-22,)  # from the floor of 1e-4
    assert cache.count_nonzero() == 6


def test_an_fp8_mla_row_holds_values_scales_and_the_rotary_part():
    cache, row = torch.zeros(1, 64, 656, dtype=torch.uint8), torch.zeros(1, 576)
    row[0, 128], row[0, 512] = 1344, 1.5
    caches.write_latents(cache, torch.tensor([2]), row)
    stored = bytes(cache[0, 2].tolist())
    assert stored[128] == 0x7E  # 448
    assert struct.unpack_from("<4f", stored, 512) == (2.0**-126, 3.0, 2.0**-126, 2.0**-126)
    assert stored[528:530] == b"\xc0\x3f"
    assert torch.equal(caches.read_latents(cache, torch.tensor([2])), row)


@pytest.mark.parametrize("heads", [8, 24, 128])
@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-5), (True, 0.08)])
def test_holes_stale_tails_and_empty_rows_are_safe(heads, fp8, tolerance):
    torch.manual_seed(0)
    latents, q = torch.randn(128, 576).bfloat16(), torch.randn(4, heads, 576)
    cache = (
        torch.full((2, 64, 656), 255, dtype=torch.uint8)
        if fp8
        else latents.new_full((2, 64, 576), torch.nan)
    )
    # Slot 0 and the last one, which an index of -1 would reach, stay NaN.
    caches.write_latents(cache, torch.arange(1, 127), latents[1:127])
    slots = torch.stack([torch.randperm(126)[:40] + 1 for _ in range(4)])
    slots[1, :16], slots[2, 30:], slots[3] = -1, 0, -1
    out, lse = reference.sparse_mla(q, cache, slots, 0.05, torch.tensor([40, 40, 30, 40]))
    for row, real in enumerate([slots[0], slots[1, 16:], slots[2, :30]]):
        keys = latents[real].float()
        expected = scaled_dot_product_attention(q[row], keys, keys[:, :512], scale=0.05)
        assert (out[row] - expected).norm() / expected.norm() < tolerance
        torch.testing.assert_close(
            lse[row], (q[row] @ keys.T * 0.05).logsumexp(1), rtol=0, atol=tolerance
        )
    assert not out[3].any()
    assert lse[3].isneginf().all()


def test_a_failed_variant_is_named_and_the_others_go_on(monkeypatch, caplog):
    sizes = {"requests": 1, "new": 4, "length": 100}
    monkeypatch.setattr(warmup, "PREFILL", sizes)
    monkeypatch.setattr(warmup, "DECODE", sizes | {"requests": 2, "new": 1})
    select = operations.Indexer.select_locally

    def fails_on_prefill(indexer, q, *arguments):
        if len(q) == 4:
            raise RuntimeError("ptxas failed\nat length")
        select(indexer, q, *arguments)

    monkeypatch.setattr(operations.Indexer, "select_locally", fails_on_prefill)
    state = torch.get_rng_state()
    served = dsa.prewarm(8, 8, 16, shard=dsa.Shard(1, 2), device="cpu")
    assert list(served) == ["decode", "MLA prefill", "MLA decode", "DCP merge"]
    assert [message.split("DSA's ")[1] for message in caplog.messages] == [
        f"{kind} prefill; it compiles on demand: ptxas failed" for kind in ("paged", "contiguous")
    ]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("weights", lambda t: t[:, :3], r"weights must be float32 \[3, 8\]"),
        ("index_cache", lambda t: t[:, ::2], "each page of cache must be contiguous"),
        ("cu_seqlens_q", lambda t: t[:1], "cu_seqlens_q needs one entry more"),
        ("page_table", lambda t: t + 50, "names a page outside"),
        ("kv_lens", lambda t: t + 29, r"kv_lens\[0\] is 129, but page_table has room for 128 keys"),
        ("mla_q", lambda t: t[..., :512], r"q must be .* \[tokens, heads, 576\]"),
    ],
)
def test_bad_arguments_are_named(field, change, message):
    case = make_case([(3, 100)])
    setattr(case, field, change(getattr(case, field)))
    with pytest.raises(ThresherError, match=message):
        case.attend(case.select(8))


@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_refuse_a_length_that_one_has_no_room_for(rank):
    shard = dsa.Shard(rank, 2)
    case = make_case([(1, 128)], shard=shard, width=1)
    case.kv_lens += 1
    with pytest.raises(ThresherError, match="room for 64 keys on each rank"):
        case.select(8, shard=shard)


def test_a_slot_past_the_cache_is_refused():
    cache = torch.zeros(2, 64, 132, dtype=torch.uint8)
    with pytest.raises(ThresherError, match="outside the 2 pages"):
        dsa.write_index_keys(cache, torch.tensor([0, 128]), torch.ones(2, 128))
    assert not cache.any()


def test_queries_of_any_float_type_are_quantised():
    case = make_case([(3, 100), (1, 70)])
    expected = case.select(8)
    case.q = case.q.bfloat16() * 1024
    assert torch.equal(case.select(8), expected)
