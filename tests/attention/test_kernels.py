"""Every kernel against the reference: compiled on a GPU, in Triton's interpreter without one."""

from dataclasses import replace

import oracles
import pytest
import torch

from thresher.attention import functional as attention
from thresher.attention.backends.cpu import reference
from thresher.attention.options import Routing, Scoring, Skipping, Thresholds
from thresher.attention.stats import TileStats
from thresher.bench.cases import planted
from thresher.paging import key_copy as sketch
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.rule import Phase, Rule

pytest.importorskip("triton")
from thresher.attention import device
from thresher.attention.backends.triton import listing, order, padding, plan
from thresher.attention.key_copy.launch import Writer

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# Chunks that start and end off every boundary, decode rows, and requests that only pad.
MIXED = [(1, 1100), (300, 811), (0, 0), (1, 1), (129, 129), (1, 577), (7, 700)]
LONG = [(1, 9000), (1531, 9777), (1, 130), (4097, 4097), (255, 5000), (0, 0)]


def shape(q_heads, kv_heads, head_dim, page_size, dtype, lengths, *, gpu=True, **more):
    options = {"num_q_heads": q_heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    options |= {"page_size": page_size, "dtype": dtype, "lengths": lengths, **more}
    name = f"{q_heads}q-{kv_heads}kv-d{head_dim}-page{page_size}-{str(dtype)[6:]}"
    return pytest.param(options, id=name, marks=[pytest.mark.gpu] * gpu)


SHAPES = [
    shape(3, 1, 64, 48, torch.float16, MIXED, gpu=False),
    shape(2, 2, 128, 16, torch.float16, MIXED[:4], gpu=False, heads_first=True),
    shape(32, 8, 128, 16, torch.bfloat16, LONG),
    shape(16, 4, 64, 1040, torch.bfloat16, LONG, heads_first=True),
    shape(8, 1, 256, 32, torch.bfloat16, LONG),
    shape(40, 2, 64, 16, torch.float16, MIXED),
]
SMALL = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 64, "dtype": torch.float16}


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    if request.param == "triton":
        monkeypatch.setattr(device, "is_hopper", lambda _: False)
    elif not device.is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")


def make_call(problem, scoring=None, routing=None):
    scoring = scoring or Scoring(problem.q.shape[-1] ** -0.5)
    return device.planned(problem.q, problem.kv, problem.batch, scoring, routing or Routing())


def skipping_at(rule, heads, value=1e-3):
    thresholds = Thresholds(torch.full((1, heads), value, device=DEVICE))
    return Skipping(rule, thresholds, thresholds)


def assert_matches_reference(call, skipping):
    """Returns the output and the counts. Rows that no kernel owns must stay untouched."""
    out, stats = torch.full_like(call.q, 7.0), TileStats()
    expected, expected_stats = out.float(), TileStats()
    device.attend(call, out, skipping, stats)
    options = {"skipping": skipping, "scoring": call.scoring, "routing": call.plan.routing}
    reference.attend(call.q, call.kv, call.batch, expected, **options, stats=expected_stats)
    assert oracles.row_error(out, expected) < 1.5 * torch.finfo(out.dtype).eps
    assert [stats.tiles(p) for p in Phase] == [expected_stats.tiles(p) for p in Phase]
    return out, stats


@pytest.mark.parametrize("options", SHAPES)
def test_with_skipping_off_error_is_within_twice_pytorchs(options, kernels):
    problem = planted(**options, device=DEVICE)
    out = torch.full_like(problem.q, torch.nan)
    device.attend(make_call(problem), out, Skipping())
    exact, rounded = oracles.dense(problem), oracles.dense(problem, problem.q.dtype)
    assert oracles.row_error(out, exact) <= 2 * oracles.row_error(rounded, exact)
    assert (out - exact).abs().max() <= 2 * (rounded - exact).abs().max()


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("options", SHAPES)
def test_planted_tiles_are_skipped(options, rule, kernels):
    problem = planted(**options, sparsity=0.7, device=DEVICE)
    out, stats = assert_matches_reference(make_call(problem), skipping_at(rule, problem.q.shape[1]))
    assert stats.sparsity_of("prefill") > 0.1
    assert stats.sparsity_of("decode") > 0.1
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.parametrize(
    ("rule", "stride"), [(Rule.SCREENED, 8), (Rule.SCREENED, 16), (Rule.BLASST, 8)]
)
@pytest.mark.parametrize("options", SHAPES)
def test_weights_and_lists_match_but_for_ties(options, rule, stride, kernels):
    problem = planted(**options, device=DEVICE, seed=1)
    call = make_call(problem, Scoring(0.4), Routing(query_stride=stride))
    weights = device.screen(call, rule)
    expected = reference.screen(
        problem.q,
        problem.kv,
        problem.batch,
        rule=rule,
        scoring=call.scoring,
        routing=call.plan.routing,
        max_tiles=call.plan.capacity.max_tiles,
    )
    for phase in Phase:
        torch.testing.assert_close(weights[phase], expected[phase], rtol=1e-3, atol=1e-30)

    # The median weight splits the tiles in half, the hardest threshold to agree on.
    expected = expected[Phase.PREFILL]
    bar = expected[expected.isfinite() & (expected > 0)].median()
    thresholds = skipping_at(rule, call.num_q_heads, float(bar)).prefill
    listing.make_lists(call, 0, len(expected), rule, thresholds, None)
    lists, counts = call.plan.lists[: len(expected)].long(), call.plan.counts[: len(expected)]
    used = torch.arange(lists.shape[-1], device=DEVICE) < counts[..., None]
    assert (lists[..., :-1] > lists[..., 1:])[used[..., 1:]].all()
    listed = torch.zeros_like(lists).scatter_add_(-1, lists * used, used.long())
    clear = (expected / bar - 1).abs() > 2e-3
    assert torch.equal(listed[clear], (expected >= bar).long()[clear])


@pytest.mark.parametrize("rule", Rule)
def test_soft_cap_and_sinks(rule, kernels):
    problem = planted([(270, 1500), (1, 1400)], sparsity=0.6, **SMALL, device=DEVICE)
    sinks = torch.tensor([-3.0, 0.0, 5.0, 8.0], device=DEVICE)
    call = make_call(problem, Scoring(0.125, softcap=30.0, sinks=sinks))
    out, stats = assert_matches_reference(call, skipping_at(rule, 4))
    assert stats.sparsity > 0.2
    assert oracles.row_error(out, oracles.dense(problem, softcap=30.0, sinks=sinks)) < 2e-3


@pytest.mark.parametrize("rule", Rule)
def test_fp8_cache_with_scales_per_head(rule):
    problem = planted([(270, 1500), (1, 1400)], sparsity=0.6, **SMALL, device=DEVICE)
    k_scale, v_scale = torch.tensor([[0.5, 0.1], [0.03, 2.0]], device=DEVICE)
    k = (problem.kv.k / k_scale[:, None]).to(torch.float8_e4m3fn)
    v = (problem.kv.v / v_scale[:, None]).to(torch.float8_e4m3fn)
    call = make_call(replace(problem, kv=PagedKV(k, v, k_scale, v_scale)))
    out, stats = assert_matches_reference(call, skipping_at(rule, 4))
    assert stats.sparsity > 0.2
    assert oracles.row_error(out, oracles.dense(problem)) < 0.15


@pytest.mark.parametrize("rule", Rule)
def test_routing_takes_speculative_rows_and_leaves_short_requests(rule, kernels):
    lengths = [(3, 1025), (1, 100), (2, 900), (40, 900), (200, 200), (130, 640)]
    problem = planted(lengths, sparsity=0.6, **SMALL, device=DEVICE)
    routing = Routing(3, min_prefill_rows=128, min_prefill_len=512, min_decode_len=512)
    call = make_call(problem, routing=routing)
    _, stats = assert_matches_reference(call, skipping_at(rule, 4))
    assert stats.sparsity_of("decode") > 0.3
    assert call.plan.dense_kv_lens[:6].tolist() == [0, 100, 0, 900, 200, 0]


@pytest.mark.parametrize("per_key", [False, True])
def test_thresholds_follow_head_and_length(per_key, kernels):
    problem = planted([(400, 900), (1, 500), (1, 1000)], sparsity=0.7, **SMALL, device=DEVICE)
    # Heads 2 and 3 never skip. The others do from 768 keys on, or past 600 under `per_key`.
    table = torch.zeros(1 if per_key else 4, 4, device=DEVICE)
    table[-1, :2] = 600 if per_key else 1e-3
    thresholds = Thresholds(table, per_key)
    rule = Rule.BLASST if per_key else Rule.SCREENED
    _, stats = assert_matches_reference(make_call(problem), Skipping(rule, thresholds, thresholds))
    assert 0 < stats.sparsity < 0.4


@pytest.mark.parametrize("stride", [8, 16])
def test_a_batch_larger_than_the_scratch_goes_in_passes(monkeypatch, stride, kernels):
    monkeypatch.setattr(plan, "PREFILL_SCRATCH_BYTES", 1000)
    problem = planted([(390, 900), (140, 600)], sparsity=0.7, **SMALL, device=DEVICE)
    call = make_call(problem, routing=Routing(query_stride=stride))
    assert call.plan.pass_blocks == 1
    assert_matches_reference(call, skipping_at(Rule.SCREENED, 4))


def test_a_contiguous_cache_is_one_page_of_any_size(kernels):
    problem = planted([(200, 777), (1, 650)], sparsity=0.7, **SMALL, page_size=777, device=DEVICE)
    assert_matches_reference(make_call(problem), skipping_at(Rule.SCREENED, 4))


def test_a_plan_is_emptied_when_only_short_requests_follow():
    problem = planted([(1, 900), (1, 100)], **SMALL, device=DEVICE)
    plan = make_call(problem, routing=Routing(min_prefill_len=512, min_decode_len=512)).plan
    for longest in (300, 301, 900, 302):
        problem.batch.kv_lens[0] = longest
        plan.fill(problem.batch, longest)
        assert (plan.num_splits[0] > 0) == (longest == 900)
        assert plan.dense_kv_lens[:2].tolist() == [longest % 900, 100]


def test_only_rows_of_no_request_are_cleared():
    out = torch.ones(12, 3, 1500, device=DEVICE)
    starts, kv_lens = (out.new_tensor(x).int() for x in ([1, 3, 3, 6, 9], [50, 0, 0, 3]))
    padding.clear_padding(out, RaggedBatch(starts[:4, None], starts, kv_lens))
    assert out.flatten(1).mean(1).tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("first_block", [0, 2])
def test_items_go_longest_first_and_else_by_kv_head(first_block):
    call = make_call(planted([(128 * 9, 1200)], **SMALL, device=DEVICE))
    blocks, counts = 9 - first_block, call.plan.counts.fill_(1)
    counts[1, 3], counts[6, 0], counts[0, 1] = 900, 200, 500
    order.sort_items(call, first_block, workers=4)
    long = [(1, 3), (0, 1), (6, 0)]
    rest = [(b, h + g) for h in (0, 2) for b in reversed(range(blocks)) for g in (0, 1)]
    items = [divmod(item, 4) for item in call.plan.order[: 4 * blocks].tolist()]
    assert items == long + [item for item in rest if item not in long]


@pytest.mark.gpu
@pytest.mark.parametrize("nats", [5, 9, 19, 25, 200])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_old_keys_may_tower_over_the_newest(dtype, head_dim, nats):
    """Attend meets the newest keys first, and moves its reference only to avoid an overflow."""
    problem = planted(
        [(300, 3000)], **SMALL | {"dtype": dtype, "head_dim": head_dim}, device=DEVICE
    )
    page, row = problem.kv.places(problem.batch.page_table[0], 3000)
    problem.q[::3, :, 0] = 0
    for key, share in (2000, 0.5), (1100, 1), (1101, 1), (3, 0.99):
        problem.kv.k[page[key], row[key], :, 0] = share * nats * head_dim**0.5 / problem.q[1, 0, 0]
    assert_matches_reference(make_call(problem), Skipping())


@pytest.mark.gpu
def test_repeated_launches_serve_another_batch_of_the_same_size():
    problem = planted([(300, 4000), (1, 4000)], sparsity=0.7, **SMALL, device=DEVICE)
    call = make_call(replace(problem, kv=attention.sketched(problem.kv)))
    skipping, out = skipping_at(Rule.SCREENED, 4), torch.empty_like(call.q)
    launches = device.attend(call, out, skipping)
    if launches is None:
        pytest.skip("only Hopper's launches repeat")
    call.batch.cu_seqlens_q[1] = 1
    call.batch.kv_lens.copy_(torch.tensor([2500, 3100]))
    call.plan.fill(call.batch, 3100)
    for launch in launches:
        launch(torch.cuda.current_stream().cuda_stream)
    assert torch.equal(out, assert_matches_reference(call, skipping)[0])


def sketched_call(options, rows, scoring=None, **more):
    lengths = [(rows, 9000), (1, 130), (0, 0), (1, 1), (300, 811), (1, 4097), (rows, 577)]
    problem = planted(**options | {"lengths": lengths}, device=DEVICE, **more)
    problem = replace(problem, kv=attention.sketched(problem.kv))
    return problem, make_call(problem, scoring, Routing(max_decode_rows=rows))


@pytest.mark.gpu
@pytest.mark.parametrize("options", SHAPES)
def test_pages_and_sketch_get_the_reference_s_bytes(options):
    kv = planted(**options, device=DEVICE).kv
    kv = replace(kv, sketch=sketch.empty(kv.k).fill_(9))
    new = torch.randn(700, 3, *kv.k.shape[2:], dtype=kv.k.dtype, device=DEVICE)
    _, keys, values = new.unbind(1)
    slots = torch.randperm(len(kv.k) * kv.page_size, device=DEVICE)[:699]
    slots[::7] = -1
    k, v, copy = kv.k.nan_to_num_().clone(), kv.v.nan_to_num_().clone(), kv.sketch.clone()
    Writer(kv)(slots, keys, values)
    sketch.write(copy, kv.page_size, slots, keys)
    (real,) = torch.where(slots >= 0)
    places = slots[real] // kv.page_size, slots[real] % kv.page_size
    k[places], v[places] = keys[real], values[real]
    assert torch.equal(kv.sketch, copy) and torch.equal(kv.k, k) and torch.equal(kv.v, v)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("options", SHAPES)
def test_decode_screened_from_the_sketch(options, rows, kernels):
    problem, call = sketched_call(options, rows, sparsity=0.7)
    out, stats = assert_matches_reference(call, skipping_at(Rule.SCREENED, call.num_q_heads))
    assert stats.sparsity_of("decode") > 0.55
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[140_000], [70_000, 1, 64, 3000], range(1, 6000, 19)], ids=len)
def test_sketched_lists_of_very_uneven_length(lengths, kernels):
    problem = planted([(1, n) for n in lengths], sparsity=0.98, **SMALL, device=DEVICE)
    call = make_call(replace(problem, kv=attention.sketched(problem.kv)))
    skipping = skipping_at(Rule.SCREENED, 4)
    skipping.decode.table[:, 2] = 0  # so the second KV head lists every tile
    out, stats = assert_matches_reference(call, skipping)
    assert 0.35 < stats.sparsity < 0.5
    device.attend(call, again := torch.empty_like(out), skipping)
    assert torch.equal(again, out)


@pytest.mark.gpu
@pytest.mark.parametrize("softcap", [0.0, 20.0])
@pytest.mark.parametrize("options", SHAPES)
def test_weights_from_the_sketch_are_the_reference_s(options, softcap):
    problem, call = sketched_call(options, 2, Scoring(0.3, softcap), seed=1)
    settings = {"scoring": call.scoring, "routing": call.plan.routing, "rule": Rule.SCREENED}
    width = call.plan.capacity.max_tiles
    expected = reference.screen(problem.q, problem.kv, problem.batch, **settings, max_tiles=width)
    weights = device.screen(call, Rule.SCREENED)
    torch.testing.assert_close(weights[Phase.DECODE], expected[Phase.DECODE], rtol=0.03, atol=1e-30)
