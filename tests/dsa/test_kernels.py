"""Each kernel against its reference: on a GPU if there is one, else in Triton's interpreter."""

import math

import pytest
import torch
from dsa_cases import PAGE_SIZE, RAGGED, expected_indices, make_case
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")
from thresher.dsa import Shard, caches, device, reference, selection
from thresher.dsa.backends.sm90 import launch
from thresher.dsa.backends.triton import writes
from thresher.dsa.backends.triton.indexer import gather_keys
from thresher.dsa.backends.triton.plan import Plan
from thresher.dsa.backends.triton.slots import find_slots
from thresher.dsa.scorer import Scorer
from thresher.paging.tokens import slots_of, tokens_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# The interpreter multiplies no bfloat16.
Q_DTYPE, TOLERANCE = (torch.bfloat16, 0.01) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
FEW = settings(
    max_examples=40 if DEVICE.type == "cuda" else 5,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    if request.param == "triton":
        monkeypatch.setattr(launch, "is_hopper", lambda _: False)
    elif not launch.is_hopper(DEVICE):
        pytest.skip("needs a Hopper")


def select(case, k, scratch_bytes=1 << 28, shard=None):
    case = case.to(DEVICE)
    plan = Plan(len(case.q), case.q.shape[1], shard or Shard(), scratch_bytes, DEVICE)
    plan.fill(case.batch, len(case.q), case.page_table.shape[1] * PAGE_SIZE)
    indices = case.page_table.new_full((len(case.q) + 1, k), -7)
    scores = case.weights.new_empty(len(case.q), k)
    device.select(case.q, case.weights, case.index_cache, Scorer(plan), indices, best_scores=scores)
    assert (indices[-1] == -7).all()
    return scores.cpu(), indices[:-1].cpu()


@pytest.mark.parametrize(("lengths", "padding"), RAGGED.values(), ids=RAGGED)
def test_each_token_gets_what_it_would_alone(kernels, lengths, padding):
    case = make_case(lengths, padding, heads=64)
    assert select(case, 32)[1].tolist() == expected_indices(case, lengths, 32)


@FEW
@given(
    st.lists(st.tuples(st.integers(0, 14), st.integers(0, 700)), min_size=1, max_size=4),
    st.sampled_from([32, 64, 24]),
    st.sampled_from([1, 1 << 17, 1 << 28]),
    st.sampled_from([Shard(), Shard(1, 2, 4)]),
)
def test_any_ragged_batch_budget_and_shard(kernels, lengths, heads, scratch_bytes, shard):
    case = make_case([*lengths, (7, 333)], 2, shard, heads=heads)
    tokens = tokens_of(case.batch, len(case.q))
    tokens = tokens._replace(visible=shard.local_length(tokens.visible))
    expected = reference.select(case.q, case.weights, case.index_cache, case.page_table, tokens, 40)
    torch.testing.assert_close(select(case, 40, scratch_bytes, shard), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
def test_long_requests_that_many_blocks_share(kernels, heads):
    lengths = [(1, 40000), (3, 9000), (0, 0), (1100, 12001), (2, 20000)]
    case = make_case(lengths, 3, heads=heads).to(DEVICE)
    tokens = tokens_of(case.batch, len(case.q))
    _, expected = reference.select(
        case.q, case.weights, case.index_cache, case.page_table, tokens, 2048
    )
    assert torch.equal(case.select(2048, scratch_bytes=64 << 20), expected)


@pytest.mark.gpu
def test_pages_past_two_gibibytes(kernels):
    case, pitch, page = make_case([(1, 60)], heads=64).to(DEVICE), 1_002_240, 2143
    storage = torch.empty((page + 1) * pitch, dtype=torch.uint8, device=DEVICE)
    slots = torch.arange(60, device=DEVICE, dtype=torch.int32) + page * 64
    case.index_cache = storage.as_strided((page + 1, 64, 132), (pitch, 132, 1))
    case.page_table = slots.new_tensor([[page]])
    writes.write_index_keys(case.index_cache, slots, case.keys[0].to(DEVICE))
    assert select(case, 8)[1].tolist() == expected_indices(case.to("cpu"), [(1, 60)], 8)
    cache = storage.as_strided((page + 1, 64, 656), (pitch, 656, 1))
    writes.write_latents(cache, slots, case.latents[0].to(DEVICE))
    check_mla(case.mla_q.to(Q_DTYPE), cache, slots[None], slots.new_tensor([60]))


def hard_values(rows, columns):
    """Every e4m3 value and every tie between two, then all sizes down to zero."""
    torch.manual_seed(0)
    values = torch.randn(rows, columns) * torch.logspace(-9, 5, rows)[:, None]
    exact = torch.arange(127, dtype=torch.uint8).view(caches.FP8).float()
    values[:3] = 0
    values[0, :127], values[1, :126], values[1, 127] = exact, -(exact[1:] + exact[:-1]) / 2, 448
    return values.bfloat16()


@pytest.mark.parametrize(
    ("name", "columns", "size", "dtype"),
    [
        ("write_index_keys", 128, 132, torch.uint8),
        ("write_latents", 576, 656, torch.uint8),
        ("write_latents", 576, 576, torch.bfloat16),
    ],
)
def test_writes_give_the_reference_s_bytes(name, columns, size, dtype):
    rows, slots = hard_values(37, columns), torch.randperm(192)[:37]
    slots[[5, 36]] = -1
    expected = torch.full((3, 64, size), 9, dtype=dtype)
    cache = expected.to(DEVICE, copy=True)
    getattr(caches, name)(expected, slots, rows)
    getattr(writes, name)(cache, slots.to(DEVICE), rows.to(DEVICE))
    assert torch.equal(cache.cpu(), expected)


def test_queries_are_quantised_as_the_reference_s():
    q, weights = hard_values(36, 128).view(3, 12, 128), torch.randn(3, 12)
    codes, folded = writes.quantise_queries(q.to(DEVICE), weights.to(DEVICE))
    expected = caches.quantise_queries(q, weights)
    assert torch.equal(codes.cpu().float(), expected[0].float())
    assert torch.equal(folded.cpu(), expected[1])


def test_gathered_keys_end_in_zeros():
    case = make_case([(1, 150)]).to(DEVICE)
    values, scales = gather_keys(case.index_cache, case.page_table[0], case.kv_lens, 256)
    keys = (values.float() * scales[:, None]).cpu()
    assert torch.equal(keys, torch.cat([case.keys[0], torch.zeros(106, 128)]))


@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2, 1), Shard(2, 4, 64)])
@pytest.mark.parametrize("k", [40, 2100])
def test_slots_are_the_reference_s_without_holes(shard, k):
    torch.manual_seed(0)
    table, requests = torch.randperm(15).view(3, 5).int(), torch.tensor([2, 0, 1, 1]).int()
    positions = torch.randint(-50, 400 * shard.world, (4, k)).int()
    positions[3], counter = -1, torch.zeros(1, dtype=torch.int64, device=DEVICE)
    moved = (tensor.to(DEVICE) for tensor in (positions, table, requests))
    slots, lengths = find_slots(*moved, 64, shard, counter)
    rows = slots_of(shard.to_local(positions), table[requests], 64)
    expected = [row[row >= 0].tolist() for row in rows]
    assert slots.tolist() == [row + [-1] * (k - len(row)) for row in expected]
    assert lengths.tolist() == [len(row) for row in expected]
    assert counter == 3


def check_mla(q, cache, slots, lengths):
    out, lse = device.sparse_mla(q.split([512, 64], -1), cache, slots, lengths, 0.05)
    expected, expected_lse = reference.sparse_mla(q.float(), cache, slots, 0.05, lengths)
    assert ((out - expected).norm(dim=2) <= 3 * TOLERANCE * expected.norm(dim=2)).all()
    assert (out - expected).norm() <= TOLERANCE * expected.norm()
    torch.testing.assert_close(lse, expected_lse, rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "multiprocessors"),
    [
        (8, 1),
        (24, 132),
        *(
            pytest.param(h, n, marks=pytest.mark.gpu)
            for h, n in [(16, 1), (40, 1), (128, 1), (128, 132)]
        ),
    ],
)
def test_mla_with_holes_stale_tails_and_empty_rows(
    kernels, heads, fp8, multiprocessors, monkeypatch
):
    monkeypatch.setattr(device, "multiprocessors", lambda _: multiprocessors)
    torch.manual_seed(0)
    k = 600 if DEVICE.type == "cuda" else 150
    size, dtype = (656, torch.uint8) if fp8 else (576, torch.bfloat16)
    cache = torch.empty(12, 70, size, dtype=dtype)[:, :64]  # padded pages
    cache.view(torch.uint8).fill_(255)  # slot 0 and the last one stay NaN
    # Sizes grow along the slots, so that in row 4 later keys keep raising the maximum.
    latents = torch.randn(766, 576) * torch.linspace(0.1, 2, 766)[:, None]
    caches.write_latents(cache, torch.arange(1, 767), latents.bfloat16())
    slots = torch.stack([torch.randperm(766)[:k] + 1 for _ in range(6)]).int()
    slots[1, :70], slots[2, 30:], slots[3], slots[4] = -1, 0, -1, slots[4].sort().values
    q = torch.randn(heads, 6, 576).transpose(0, 1)
    q[4] *= 3
    cache = cache.as_strided((12, 70, size), cache.stride()).to(DEVICE)[:, :64]
    lengths = torch.tensor([k, k, 30, k, k, 0], dtype=torch.int32)
    check_mla(q.to(DEVICE, Q_DTYPE), cache, slots.to(DEVICE), lengths.to(DEVICE))


def hard_rows(n):
    torch.manual_seed(n)
    noise, steps = torch.randn(n), torch.arange(n).float()
    sampled = torch.zeros(n // 4 * 4).view(-1, 4)
    sampled[torch.arange(1024) * len(sampled) // 1024] = (
        1  # the very scores that the kernel samples
    )
    sampled = torch.cat([sampled.flatten(), torch.zeros(n % 4)])
    rows = [
        noise,
        1 + 0.245 * torch.rand(n),
        steps,
        -steps,
        0 * noise,
        noise.round(),
        noise * 1e-42,
    ]
    rows += [noise * 1e38, noise.cumsum(0), (8 * noise).exp(), noise[::4].repeat_interleave(4)[:n]]
    rows += [noise + 100 * sampled, steps - 1e7 * sampled, noise.masked_fill(sampled > 0, math.nan)]
    for value in (math.nan, math.inf, -math.inf):
        rows += [noise.masked_fill(torch.rand(n) < share, value) for share in (0.01, 0.99, 2)]
    return torch.stack(rows)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [5, 2047, 8192, 8193, 16385, 131072, 400_001])
@pytest.mark.parametrize("k", [1, 512, 2048, 4096, 5000])
def test_topk_is_exact_on_hard_rows(n, k):
    scores = hard_rows(n).repeat(6, 1).to(DEVICE)
    lengths = torch.full((len(scores),), n + 1, dtype=torch.int32)
    lengths[len(scores) // 2 :] = torch.randint(-n // 8, n, (len(scores) // 2,))
    labels = torch.stack([torch.randperm(n, device=DEVICE).int() - n // 4 for _ in scores])
    for name, values in {"lengths": lengths.to(DEVICE), "labels": labels}.items():

        def result(fill, rows, name=name, values=values):
            indices, best = labels.new_full((len(scores), k), -7), scores.new_zeros(len(scores), k)
            for parts in zip(
                *(t.split(rows) for t in (scores, indices, best, values)), strict=True
            ):
                fill(*parts[:2], best_scores=parts[2], **{name: parts[3]})
            return indices, best

        expected = result(selection.fill_best, len(scores))
        for rows in (7, 23, 46, 92, 138):  # each runs on clusters of another size, or on none
            torch.testing.assert_close(result(device.topk, rows), expected, rtol=0, atol=0)
