"""Every kernel against the reference: compiled on a GPU, in Triton's interpreter without one."""

import math
from dataclasses import replace
from itertools import pairwise

import oracles
import pytest
import torch
from attention_cases import DEVICE, INT4, SHAPES, SMALL, Layer, skipping_at

from thresher.attention.api import with_key_copy
from thresher.attention.call import Call, Step
from thresher.attention.softmax import Softmax
from thresher.attention.thresholds import Skipping, Thresholds
from thresher.attention.workspace import Workspace
from thresher.bench.cases import planted
from thresher.paging import key_copy
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy import workspace
from thresher.policy.routing import Routing
from thresher.policy.rule import BLASST, SAMPLED, SCREENED, Phase

pytest.importorskip("triton")
from thresher.attention.backends.key_copy.launch import write
from thresher.attention.backends.sm90.launch import merge_parts
from thresher.attention.backends.triton import backend as triton_backend
from thresher.attention.backends.triton import items, listing, order, padding, planning
from thresher.attention.backends.triton.passes import Pass

every_rule = pytest.mark.parametrize("rule", [SCREENED, BLASST], ids=lambda rule: rule.name)


def call_of(layer):
    q, kv, batch = layer.problem.q, layer.problem.kv, layer.problem.batch
    return Call(q, kv, q, Step(batch, tuple(Phase), 0), layer.softmax, layer.skipping, {})


@pytest.mark.parametrize("options", SHAPES)
def test_with_skipping_off_error_is_within_twice_pytorchs(options, backend):
    problem = planted(**options, device=DEVICE)
    out = torch.full_like(problem.q, torch.nan)
    Layer(problem, backend).attend(out)
    exact, rounded = oracles.dense(problem), oracles.dense(problem, problem.q.dtype)
    assert oracles.row_error(out, exact) <= 2 * oracles.row_error(rounded, exact)
    assert (out - exact).abs().max() <= 2 * (rounded - exact).abs().max()


@every_rule
@pytest.mark.parametrize("options", SHAPES)
def test_planted_tiles_are_skipped(options, rule, backend):
    problem = planted(**options, sparsity=0.7, device=DEVICE)
    out, stats = Layer(problem, backend, rule, 1e-3).assert_matches_reference()
    assert stats.sparsity_of("prefill") > 0.1
    assert stats.sparsity_of("decode") > 0.1
    assert oracles.row_error(out, oracles.dense(problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.parametrize("rule", [SCREENED, SCREENED.with_settings(16), BLASST], ids=str)
@pytest.mark.parametrize("options", SHAPES)
def test_scores_and_lists_match_but_for_ties(options, rule, backend):
    layer = Layer(planted(**options, device=DEVICE, seed=1), backend, rule, softmax=Softmax(0.4))
    scores, expected = layer.screen(), layer.reference.screen()
    for phase in Phase:
        torch.testing.assert_close(scores[phase], expected[phase], rtol=1e-3, atol=1e-30)

    # The median score splits the tiles in half, the hardest threshold to agree on.
    expected = expected[Phase.PREFILL]
    bar = expected[expected.isfinite() & (expected > 0)].median()
    layer.skipping = skipping_at(layer.problem.q.shape[1], float(bar))
    listing.make_lists(call_of(layer), layer.space, Pass(0, len(expected), 0))
    counts = layer.space.counts[: len(expected)]
    lists = layer.space.lists.view(*layer.space.counts.shape, -1)[: len(expected)].long()
    used = torch.arange(lists.shape[-1], device=DEVICE) < counts[..., None]
    assert (lists[..., :-1] > lists[..., 1:])[used[..., 1:]].all()
    listed = torch.zeros_like(lists).scatter_add_(-1, lists * used, used.long())
    clear = (expected / bar - 1).abs() > 2e-3
    assert torch.equal(listed[clear], (expected >= bar).long()[clear])


@every_rule
def test_soft_cap_and_sinks(rule, backend):
    problem = planted([(270, 1500), (1, 1400)], sparsity=0.6, **SMALL, device=DEVICE)
    sinks = torch.tensor([-3.0, 0.0, 5.0, 8.0], device=DEVICE)
    layer = Layer(problem, backend, rule, 1e-3, Softmax(0.125, softcap=30.0, sinks=sinks))
    out, stats = layer.assert_matches_reference()
    assert stats.sparsity > 0.2
    assert oracles.row_error(out, oracles.dense(problem, softcap=30.0, sinks=sinks)) < 2e-3


@every_rule
def test_fp8_cache_with_scales_per_head(rule):
    problem = planted([(270, 1500), (1, 1400)], sparsity=0.6, **SMALL, device=DEVICE)
    k_scale, v_scale = torch.tensor([[0.5, 0.1], [0.03, 2.0]], device=DEVICE)
    k = (problem.kv.k / k_scale[:, None]).to(torch.float8_e4m3fn)
    v = (problem.kv.v / v_scale[:, None]).to(torch.float8_e4m3fn)
    layer = Layer(replace(problem, kv=PagedKV(k, v, k_scale, v_scale)), "triton", rule, 1e-3)
    out, stats = layer.assert_matches_reference()
    assert stats.sparsity > 0.2
    assert oracles.row_error(out, oracles.dense(problem)) < 0.15


@every_rule
def test_routing_takes_speculative_rows_and_leaves_short_requests(rule, backend):
    lengths = [(3, 1025), (1, 100), (2, 900), (40, 900), (200, 200), (130, 640)]
    problem = planted(lengths, sparsity=0.6, **SMALL, device=DEVICE)
    routing = Routing(3, min_prefill_rows=128, min_prefill_len=512, min_decode_len=512)
    layer = Layer(problem, backend, rule, 1e-3, routing=routing)
    _, stats = layer.assert_matches_reference()
    assert stats.sparsity_of("decode") > 0.3
    assert layer.space.left_kv_lens[:6].tolist() == [0, 100, 0, 900, 200, 0]


@pytest.mark.parametrize("per_key", [False, True])
def test_thresholds_follow_head_and_length(per_key, backend):
    problem = planted([(400, 900), (1, 500), (1, 1000)], sparsity=0.7, **SMALL, device=DEVICE)
    # Heads 2 and 3 never skip. The others do from 768 keys on, or past 600 under `per_key`.
    table = torch.zeros(1 if per_key else 4, 4, device=DEVICE)
    table[-1, :2] = 600 if per_key else 1e-3
    thresholds = Thresholds(table, per_key)
    layer = Layer(
        problem, backend, BLASST if per_key else SCREENED, Skipping(thresholds, thresholds)
    )
    _, stats = layer.assert_matches_reference()
    assert 0 < stats.sparsity < 0.4


@pytest.mark.parametrize("stride", [8, 16])
def test_a_batch_larger_than_the_scratch_goes_in_passes(monkeypatch, stride, backend):
    monkeypatch.setattr(workspace, "PREFILL_SCRATCH_BYTES", 1000)
    monkeypatch.setattr(triton_backend, "_sizes", workspace.Sizes)
    problem = planted([(390, 900), (140, 600)], sparsity=0.7, **SMALL, device=DEVICE)
    layer = Layer(problem, backend, SCREENED.with_settings(stride), 1e-3)
    assert layer.space.sizes.pass_blocks == 1
    layer.assert_matches_reference()


def test_a_contiguous_cache_is_one_page_of_any_size(backend):
    problem = planted([(200, 777), (1, 650)], sparsity=0.7, **SMALL, page_size=777, device=DEVICE)
    Layer(problem, backend, SCREENED, 1e-3).assert_matches_reference()


def test_a_plan_is_emptied_when_only_short_requests_follow():
    problem = planted([(1, 900), (1, 100)], **SMALL, device=DEVICE)
    layer = Layer(problem, "triton", routing=Routing(min_prefill_len=512, min_decode_len=512))
    for longest in (300, 301, 900, 302):
        problem.batch.kv_lens[0] = longest
        left = layer.attention.plan_step(Step(problem.batch, tuple(Phase), longest))
        assert layer.space.totals.any() == (longest == 900)
        assert left.tolist() == [longest % 900, 100]


def test_only_rows_of_no_request_are_cleared():
    out = torch.ones(12, 3, 1500, device=DEVICE)
    starts, kv_lens = (out.new_tensor(x).int() for x in ([1, 3, 3, 6, 9], [50, 0, 0, 3]))
    padding.clear_padding(out, RaggedBatch(starts[:4, None], starts, kv_lens), 50)
    assert out.flatten(1).mean(1).tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0]
    padding.clear_padding(out[:8], RaggedBatch(starts[:4, None], starts, kv_lens), 49)
    assert out.flatten(1).mean(1).nonzero().tolist() == [[8]]  # past a limit is no request


@pytest.mark.parametrize("first_block", [0, 2])
def test_items_go_longest_first_and_else_by_kv_head(first_block):
    layer = Layer(planted([(128 * 9, 1200)], **SMALL, device=DEVICE), "triton")
    blocks, counts = 9 - first_block, layer.space.counts.fill_(1)
    counts[1, 3], counts[6, 0], counts[0, 1] = 900, 200, 500
    order.sort_items(call_of(layer), layer.space, Pass(first_block, blocks, 0), workers=4)
    long = [(1, 3), (0, 1), (6, 0)]
    rest = [(b, h + g) for h in (0, 2) for b in reversed(range(blocks)) for g in (0, 1)]
    items = [divmod(item, 4) for item in layer.space.order[: 4 * blocks].tolist()]
    assert items == long + [item for item in rest if item not in long]


def cut_lists(seed):
    """12 lists of random lengths, in a workspace for Hopper. Returns the call too."""
    torch.manual_seed(seed)
    problem, workers = planted([(300, 1200)], **SMALL, device=DEVICE), 7 + 5 * seed
    layer = Layer(problem, "triton", SAMPLED)
    call = replace(call_of(layer), out=torch.zeros_like(problem.q))
    space = Workspace(
        replace(layer.space.sizes, hopper=True, multiprocessors=workers), call.q.device
    )
    space.totals, space.blocks = layer.space.totals, layer.space.blocks
    space.counts.view(-1).copy_(1 + 60_000 * torch.rand(12) ** (1 + seed))
    order.sort_items(call, space, Pass(0, 3, 0), workers, cuts=True)
    return call, space


@pytest.mark.parametrize("seed", range(6))
def test_the_parts_of_long_lists_fit_their_buffers(seed):
    _, space = cut_lists(seed)
    counts, workers = space.counts.view(-1), space.sizes.multiprocessors
    (cut, total, before_even, before_odd), lines = space.cuts.tolist(), space.order[:12].tolist()
    firsts, share = space.first_parts[: cut + 1].tolist(), int(counts.sum()) / workers
    assert (firsts[0], firsts[-1]) == (0, total)
    assert 0 < total <= len(space.part_sums)
    pieces = [
        int(counts[line]) / (b - a) for line, (a, b) in zip(lines, pairwise(firsts), strict=False)
    ]
    assert max(pieces + counts[lines[cut:]].tolist()) < 0.501 * share
    for longer, weight in (before_even, 1.5), (before_odd, 0.5):
        assert (counts[lines[cut : cut + longer]] > 0.9 * weight * share / 4).all()
        assert (counts[lines[cut + longer :]] <= weight * min(pieces)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_the_parts_of_long_lists_merge(seed):
    call, space = cut_lists(seed)
    out, lines, firsts = call.out, space.order.tolist(), space.first_parts[: space.cuts[0] + 1]
    outs, sums = space.part_outs.view(out.dtype).normal_(), space.part_sums.normal_(0, 4)
    merge_parts(call, space, Pass(0, 3, 0))
    expected = torch.zeros(3, 128, *out.shape[1:], device=DEVICE)
    for line, (a, b) in zip(lines, pairwise(firsts), strict=False):
        shares = (sums[a:b] * math.log(2)).softmax(0)[..., None]
        expected[line // 4, :, line % 4] = (shares * outs[a:b]).sum(0)
    torch.testing.assert_close(out.float(), expected.flatten(0, 1)[:300], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("rows", "ctas"), [(1, 264), (4, 132)])
@pytest.mark.parametrize("requests", [1, 5, 7, 10, 14])
def test_decode_s_splits_fill_the_gpu_and_leave_none_for_another_round(requests, rows, ctas):
    capacity = workspace.Capacity(16, 4, 128, requests, requests * rows, 65536)
    sizes = workspace.Sizes(capacity, SAMPLED, Routing(rows, 512), 132, hopper=True)
    space, starts = Workspace(sizes, DEVICE), torch.arange(requests + 1, device=DEVICE).int()
    kv_lens = (80_000 // max(requests, 2) + starts[1:]).int()
    planning.fill(space, Step(RaggedBatch(starts[1:, None], starts * rows, kv_lens), (), 65536))
    splits = space.splits.view(-1, workspace.ITEM_WORDS)[: space.totals[items.TOTAL_SPLITS.value]]
    assert 0.8 * ctas < 4 * len(splits) <= ctas
    tiles = splits[:, items.END_TILE.value] - splits[:, items.FIRST_TILE.value]
    assert tiles.min() > 0
    assert tiles.sum() == ((kv_lens + 63) // 64).sum()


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
    Layer(problem, None).assert_matches_reference()


def copied(options, rows, backend, skipping=None, softmax=None, **more):
    lengths = [(rows, 9000), (1, 130), (0, 0), (1, 1), (300, 811), (1, 4097), (rows, 577)]
    problem = planted(**options | {"lengths": lengths}, device=DEVICE, **more)
    problem = replace(problem, kv=with_key_copy(problem.kv, 4))
    return Layer(problem, backend, INT4, skipping, softmax, Routing(max_decode_rows=rows))


@pytest.mark.gpu
@pytest.mark.parametrize("options", SHAPES)
@pytest.mark.parametrize("bits", [2, 4])
def test_pages_and_key_copy_get_the_reference_s_bytes(options, bits):
    kv = planted(**options, device=DEVICE).kv
    kv = replace(kv, key_copy=key_copy.empty(kv.k, bits).fill_(9))
    new = torch.randn(700, 3, *kv.k.shape[2:], dtype=kv.k.dtype, device=DEVICE)
    _, keys, values = new.unbind(1)
    slots = torch.randperm(len(kv.k) * kv.page_size, device=DEVICE)[:699]
    slots[::7] = -1
    k, v, copy = kv.k.nan_to_num_().clone(), kv.v.nan_to_num_().clone(), kv.key_copy.clone()
    write(kv, slots, keys, values)
    key_copy.write(copy, kv.page_size, slots, keys)
    (real,) = torch.where(slots >= 0)
    places = slots[real] // kv.page_size, slots[real] % kv.page_size
    k[places], v[places] = keys[real], values[real]
    # Two bits' levels come from sums, whose order is the kernel's own.
    assert (kv.key_copy != copy).sum() <= (bits == 2) * keys[..., 0].numel() // 100
    assert torch.equal(kv.k, k) and torch.equal(kv.v, v)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("options", SHAPES)
def test_decode_screened_from_the_key_copy(options, rows, backend):
    layer = copied(options, rows, backend, 1e-3, sparsity=0.7)
    out, stats = layer.assert_matches_reference()
    assert stats.sparsity_of("decode") > 0.55
    assert oracles.row_error(out, oracles.dense(layer.problem)) < 1.5 * torch.finfo(out.dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[140_000], [70_000, 1, 64, 3000], range(1, 6000, 19)], ids=len)
def test_key_copy_lists_of_very_uneven_length(lengths, backend):
    problem = planted([(1, n) for n in lengths], sparsity=0.98, **SMALL, device=DEVICE)
    layer = Layer(replace(problem, kv=with_key_copy(problem.kv, 4)), backend, INT4, 1e-3)
    layer.skipping.decode.table[:, 2] = 0  # so the second KV head lists every tile
    out, stats = layer.assert_matches_reference()
    assert 0.35 < stats.sparsity < 0.5
    assert torch.equal(layer.attend(torch.empty_like(out)), out)


@pytest.mark.gpu
@pytest.mark.parametrize("softcap", [0.0, 20.0])
@pytest.mark.parametrize("options", SHAPES)
def test_scores_from_the_key_copy_are_the_reference_s(options, softcap):
    layer = copied(options, 2, None, softmax=Softmax(0.3, softcap), seed=1)
    scores, expected = (each.screen()[Phase.DECODE] for each in (layer, layer.reference))
    torch.testing.assert_close(scores, expected, rtol=0.03, atol=1e-30)
