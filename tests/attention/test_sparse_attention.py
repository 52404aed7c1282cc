"""`SparseAttention`, through its public names: on a GPU if there is one, else on the CPU."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import oracles
import pytest
import torch
from attention_cases import DEVICE

import thresher
from thresher import SparseAttention, ThresherError, TileStats
from thresher.attention import backends, replay
from thresher.attention.rules import screened
from thresher.bench.cases import planted
from thresher.gpu.devices import is_hopper
from thresher.paging import key_copy
from thresher.paging.cache import PagedKV
from thresher.policy import checkpoint, rule
from thresher.policy.rule import Phase

TESTS = Path(__file__).parents[1]
VERSION_1 = TESTS / "policy/version-1.json"
SHAPE = {"num_q_heads": 2, "num_kv_heads": 1, "head_dim": 64, "dtype": torch.float16}
LIMITS = {"page_size": 16, "max_requests": 4, "max_tokens": 520, "max_kv_len": 8192}


def build(**arguments):
    if arguments.get("backend") == "sm90" and not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    return SparseAttention(**SHAPE | LIMITS | {"device": DEVICE} | arguments)


def problem_of(lengths, **more):
    return planted(lengths, **SHAPE | {"sparsity": 0.7, "device": DEVICE} | more)


def run(attention, problem, layer=0, plan=None, **arguments):
    stats = TileStats()
    attention.plan(*problem.tensors[3:], **plan or {})
    return attention.run(layer, *problem.tensors[:3], stats=stats, **arguments), stats


@pytest.mark.parametrize("name", rule.RULES)
def test_it_gives_what_the_function_gives(name):
    problem, stats = problem_of([(512, 2500), (1, 1900), (0, 0)]), TileStats()
    expected = thresher.paged_attention(*problem.tensors, rule=name, stats=stats)
    out, own = run(build(threshold=1e-3, rule=name), problem)
    assert oracles.row_error(out, expected) < 2e-3
    assert own.tiles() == stats.tiles()
    assert stats.sparsity > 0.4


def test_a_calibration_gives_each_layer_its_thresholds_and_leaves_short_requests_whole():
    attention, policy = build(calibration=VERSION_1), checkpoint.load(VERSION_1)
    problem, stats = problem_of([(128, 5000)], sparsity=0), TileStats()
    thresholds = torch.tensor(policy.table(Phase.PREFILL, 0, "", 8192)[5000 // 256]).float()
    expected = thresher.paged_attention(*problem.tensors, 2.5, thresholds, stats=stats)
    out, own = run(attention, problem, softmax_scale=2.5)
    assert torch.equal(out, expected)
    assert own.tiles() == stats.tiles()
    problem = problem_of([(128, 5000), (1, 5000)])
    assert run(attention, problem, 0)[1].sparsity_of("prefill") > 0.5
    assert run(attention, problem, 1)[1].sparsity_of("prefill") == 0
    short = problem_of([(128, 3000), (1, 3000)])
    out, stats = run(attention, short)
    assert stats.tiles()[1] == 0
    assert oracles.row_error(out, oracles.dense(short)) < 2e-3
    with pytest.raises(ThresherError, match="has 2 layers; got layer 2"):
        run(attention, problem, 2)


def test_a_rank_takes_its_own_heads_from_a_model_s_folder(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"thresher_config": json.loads(VERSION_1.read_text())})
    )
    whole = build(calibration=VERSION_1)._skipping(0).prefill.table
    for head in range(2):
        own = build(calibration=tmp_path, num_q_heads=1, first_head=head)._skipping(0).prefill.table
        assert torch.equal(own[:, 0], whole[:, head])


@pytest.mark.parametrize("backend", ["cpu", "triton", pytest.param("sm90", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", rule.RULES)
def test_a_request_can_opt_out(name, backend):
    problem = problem_of([(256, 900), (1, 900), (256, 900), (1, 900)])
    attention, dense = (
        build(threshold=0.01, rule=name, backend=backend),
        problem.q.new_zeros(4).bool(),
    )
    all_skip, stats = run(attention, problem, plan={"dense": dense})
    dense[:2] = True
    out, half = run(attention, problem, plan={"dense": dense})
    assert torch.equal(out[257:], all_skip[257:])
    assert oracles.row_error(out[:257], oracles.dense(problem)[:257]) < 2e-3
    for phase in Phase:
        assert 0.2 < half.sparsity_of(phase) / stats.sparsity_of(phase) < 0.8


@pytest.mark.parametrize("name", rule.RULES)
def test_launches_are_repeated_for_another_batch_in_the_same_tensors(name, backend):
    """The backend is then not called, and the result is still that of the new batch."""
    problem, stats = problem_of([(260, 1200), (1, 1200)]), TileStats()
    attention, out = build(threshold=1e-3, rule=name, backend=backend), torch.empty_like(problem.q)
    attention.plan(*problem.tensors[3:])
    attention.run(0, *problem.tensors[:3], out=out, stats=stats)
    problem.batch.cu_seqlens_q[1] = 1
    problem.batch.kv_lens.copy_(torch.tensor([700, 1100]))
    expected, counted = run(build(threshold=1e-3, rule=name, backend=backend), problem)

    stats.reset()
    attention._kernels.attend = None
    attention.plan(*problem.tensors[3:])
    attention.run(0, *problem.tensors[:3], out=out.fill_(torch.nan), stats=stats)
    assert torch.equal(out, expected)
    assert stats.tiles() == counted.tiles()


@pytest.mark.parametrize("name", rule.RULES)
def test_chunks_of_unlike_sizes_share_launches_in_padded_tensors(name, backend):
    """As between an engine's graphs, where the padding may hold anything. On Hopper it can change
    how the last rows round, since a warp's 16 rows choose the shift of their softmax together."""
    problem = problem_of([(400, 1200)])
    attention = build(threshold=1e-3, rule=name, backend=backend)
    q, out = (problem.q.new_empty(512, *problem.q.shape[1:]) for _ in range(2))
    for rows in 400, 257:
        problem.batch.cu_seqlens_q[1] = rows
        exact, counted = build(threshold=1e-3, rule=name, backend=backend), TileStats()
        exact.plan(*problem.tensors[3:])
        expected = exact.run(0, problem.q[:rows], *problem.tensors[1:3], stats=counted)
        q.fill_(torch.nan)[:rows] = problem.q[:rows]
        attention.plan(*problem.tensors[3:])
        attention.run(0, q, *problem.tensors[1:3], out=out.fill_(7))
        assert torch.equal(out[: rows - rows % 16], expected[: rows - rows % 16])
        assert oracles.row_error(out[:rows], expected) < 2e-3
        assert (out[rows:] == 7).all()
        assert counted.sparsity > 0.1
    assert attention._replays.repeated == 1


def test_launches_are_not_repeated_when_anything_they_hold_has_changed(backend):
    problem, attention = problem_of([(1, 300)]), build(threshold=1e-3, backend=backend)
    (q, k, v), batch = problem.tensors[:3], problem.tensors[3:]
    first = {"layer": 0, "q": q, "k_pages": k, "v_pages": v, "out": torch.empty_like(q)}
    changes = {name: first[name].clone() for name in ("q", "k_pages", "v_pages", "out")}
    changes |= {"layer": 1, "stats": TileStats(), "softmax_scale": 0.5, "softcap": 9.0}
    changes |= {"sinks": torch.zeros(2, device=DEVICE)}
    attention.plan(*batch)
    for change in ({}, *({name: value} for name, value in changes.items())):
        attention.run(**first | change)
    attention.plan(batch[0].clone(), *batch[1:])
    attention.run(**first)
    attention.plan(*batch, max_q_len=1)
    attention.run(**first)
    assert attention._replays.repeated == 0
    attention.run(**first)
    assert attention._replays.repeated == 1


def test_a_layer_remembers_only_its_newest_launches():
    replays = replay.Replays()
    for key in range(replay.MAX_PER_LAYER + 1):
        replays.remember(0, key, [])
    assert [replays.repeat(0, key) for key in (0, 1, replay.MAX_PER_LAYER)] == [False, True, True]


def test_the_workspace_is_all_that_a_run_needs(backend):
    attention = build(threshold=1e-3, backend=backend)
    held = [t for t in vars(attention._kernels.space).values() if isinstance(t, torch.Tensor)]
    assert attention.workspace_bytes == sum(tensor.nbytes for tensor in held) > 0
    assert str(attention.backend).startswith(f"{backend}: ")
    sibling = attention.sibling()._kernels.space
    assert sibling.scores is attention._kernels.space.scores
    assert sibling.blocks.data_ptr() != attention._kernels.space.blocks.data_ptr()


@pytest.mark.gpu
def test_a_graph_of_runs_follows_each_plan_and_allocates_nothing():
    problem, attention = problem_of([(300, 5000), (1, 4000)]), build(calibration=VERSION_1)
    out, _ = run(attention, problem)
    graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        attention.plan(*problem.tensors[3:])
        attention.run(0, *problem.tensors[:3], out=out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    with torch.cuda.graph(graph):
        attention.run(0, *problem.tensors[:3], out=out)
    problem.batch.cu_seqlens_q[1] = 1
    expected, stats = run(attention, problem)
    graph.replay()
    assert torch.equal(out, expected)
    assert stats.sparsity > 0.5


def test_a_request_past_a_limit_that_no_one_checked_is_no_request(backend):
    problem = problem_of([(1, 300), (1, 900), (600, 600)])
    attention = build(threshold=1e-3, backend=backend, max_kv_len=640)
    left = attention.plan_step(backends.Step(problem.batch, tuple(Phase), 900))
    assert left.tolist() == [0, 900, 600]


def test_a_plan_made_again_follows_its_tensors(backend):
    problem = problem_of([(1, 300), (1, 900)])
    attention = build(threshold=1e-3, backend=backend)
    lengths, expected = problem.batch.kv_lens, run(attention, problem)[0]
    lengths.copy_(torch.tensor([200, 70]))
    left = attention.plan_step(backends.Step(problem.batch, (Phase.DECODE,), 900))
    lengths.copy_(torch.tensor([300, 900]))
    attention.plan_again()
    assert left.tolist() == [0, 0]
    assert torch.equal(attention.run(0, *problem.tensors[:3]), expected)


def test_written_tokens_reach_the_pages_and_the_key_copy():
    problem, attention = problem_of([(1, 900)]), build(threshold=1e-3, decode_screen="int4")
    k, v = problem.kv.k, problem.kv.v
    expected, exact = run(attention, problem)
    page, row = problem.kv.places(problem.batch.page_table[0], 900)
    new = k[page, row], v[page, row]
    copy = attention.new_key_copy(k.zero_())
    assert run(attention, problem, key_copy=copy)[1].sparsity == 0
    attention.write(page * 16 + row, *new, k, v.zero_(), copy)
    out, stats = run(attention, problem, key_copy=copy)
    assert oracles.row_error(out, expected) < 2e-3
    assert stats.sparsity > exact.sparsity - 0.1 > 0.2


def test_an_fp8_cache_is_written_through_its_scales_and_copied_as_the_real_keys():
    problem = problem_of([(1, 900)])
    scales = {"k_scale": problem.q.new_tensor([0.25]).float()}
    scales["v_scale"] = scales["k_scale"] / 64  # some values are then too large
    attention = build(threshold=1e-5, rule="sampled", kv_dtype=torch.float8_e4m3fn)
    page, row = problem.kv.places(problem.batch.page_table[0], 900)
    new = problem.kv.k[page, row], problem.kv.v[page, row]
    k, v = (torch.zeros_like(problem.kv.k, dtype=torch.float8_e4m3fn) for _ in range(2))
    with pytest.raises(ThresherError, match="which needs them"):
        attention.new_key_copy(k)
    copy = attention.new_key_copy(k, scales["k_scale"])
    attention.write(page * 16 + row, *new, k, v, copy, **scales)
    for pages, rows, scale in zip((k, v), new, scales.values(), strict=True):
        expected = (rows / scale).clamp(-448, 448).to(pages.dtype)
        assert torch.equal(pages[page, row].float(), expected.float())
    assert v.float().max() == 448
    stored = replace(problem, kv=PagedKV(k, v, **scales))
    for own in copy, attention.new_key_copy(k, scales["k_scale"]):
        back = key_copy.read(own, 64, page, row).transpose(0, 1)
        assert (back - new[0]).norm() < 0.5 * new[0].float().norm()
        out, stats = run(attention, stored, key_copy=own, **scales)
        assert oracles.row_error(out, oracles.dense(stored)) < 5e-3
        assert stats.sparsity > 0.4


@pytest.mark.parametrize(
    "lengths", [[(1, 2000), (1, 1500)], [(1100, 2000)]], ids=["decode", "prefill"]
)
def test_the_readme_s_example_runs_a_calibration(lengths):
    """With the stored tiny model's shape and calibration in place of SmolLM3's."""
    (code,) = re.findall(r"```python\n(.*?)```", (TESTS.parent / "README.md").read_text(), re.S)
    code = code.replace("=16, num_kv_heads=4, head_dim=128", "=4, num_kv_heads=2, head_dim=64")
    code = code.replace('"cuda"', repr(DEVICE))
    code = code.replace('"smollm3.json"', repr(str(TESTS / "policy/version-2.json")))
    problem = problem_of(lengths, num_q_heads=4, num_kv_heads=2, dtype=torch.bfloat16)
    q, k_pages, v_pages, table, starts, kv_lens = problem.tensors
    v_pages += 3  # or the output would be little more than sampling's noise
    dense = oracles.dense(problem)
    places = [problem.kv.places(row, n) for row, (_, n) in zip(table, lengths, strict=True)]
    slots = [
        (page * 16 + row)[-new:] for (page, row), (new, _) in zip(places, lengths, strict=True)
    ]
    at = (slots := torch.cat(slots).long()) // 16, slots % 16
    new = q, k_pages[at], v_pages[at]
    k_pages[at] = v_pages[at] = 0
    names = {"thresher": sys.modules["thresher"], "torch": torch, "new_tokens": lambda _: new}
    names |= {"page_table": table, "cu_seqlens_q": starts, "kv_lens": kv_lens, "slots": slots}
    exec(code, names := names | {"caches": [(k_pages, v_pages)], "max_q_len": lengths[0][0]})
    assert len(code.splitlines()) == 10
    assert oracles.row_error(names["out"], dense) < 0.3
    attention, stats = names["attention"], TileStats()
    fresh = attention.new_key_copy(k_pages)
    assert torch.equal(
        attention.run(0, q, k_pages, v_pages, stats=stats, key_copy=fresh), names["out"]
    )
    assert stats.sparsity > 0.2


def test_a_new_rule_is_one_file_and_one_line(monkeypatch):
    def select(scores, thresholds, run):
        return scores.isinf()

    file = SimpleNamespace(screen=screened.screen, select=select)
    monkeypatch.setitem(sys.modules, "thresher.attention.rules.window", file)
    monkeypatch.setitem(rule.RULES, "window", rule.Rule("window"))
    problem = problem_of([(1, 1024)], device="cpu")
    assert run(build(threshold=0.5, rule="window", device="cpu"), problem)[1].tiles() == (32, 24)
    with pytest.raises(ThresherError, match="lack the window rule"):
        build(threshold=0.5, rule="window", backend="triton")


@pytest.mark.gpu
def test_the_backend_says_why_it_was_chosen():
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    assert build().backend.name == "sm90"
    assert re.match(
        "triton: .*since the cache is FP8", str(build(kv_dtype=torch.float8_e4m3fn).backend)
    )
    assert build(kv_dtype=torch.float8_e4m3fn, rule="sampled").backend.name == "sm90"
    problem = problem_of([(1, 100)])
    problem.q.set_(problem.q.new_zeros(200).untyped_storage(), 1, (1, 2, 64))
    with pytest.raises(ThresherError, match="16-byte aligned"):
        run(build(), problem)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": VERSION_1, "threshold": 0.1}, "either a calibration or a threshold"),
        ({"calibration": "nowhere.json"}, "cannot read nowhere.json"),
        ({"calibration": VERSION_1, "num_q_heads": 4}, "was made for 2 layers"),
        ({"calibration": VERSION_1, "num_q_heads": 1, "first_head": 2}, "no query heads 2 to 2"),
        ({"num_kv_heads": 3}, "not a multiple"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"rule": "blasst", "decode_screen": "int4"}, "needs the screened"),
        ({"decode_screen": "int3"}, "'int3'"),
        ({"backend": "tpu"}, "backend must be one of"),
        ({"backend": "sm90", "device": "cpu"}, "not a Hopper"),
        ({"kv_dtype": torch.int8}, "kv_dtype"),
        ({"max_requests": 1}, "2 requests are more than max_requests"),
        ({"max_tokens": 20}, "21 tokens are more than max_tokens"),
        ({"page_size": 32}, r"k_pages must be .* \[n, 32, 1, 64\]"),
        ({"dtype": torch.bfloat16}, "q must be torch.bfloat16"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ThresherError, match=message):
        run(
            SparseAttention(**SHAPE | LIMITS | {"device": DEVICE} | arguments),
            problem_of([(20, 40), (1, 9)]),
        )


def test_run_needs_a_plan():
    with pytest.raises(ThresherError, match="call plan before run"):
        build().run(0, *problem_of([(1, 9)]).tensors[:3])
