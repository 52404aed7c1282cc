"""The parts of the vLLM integration that need no vLLM."""

import asyncio
import random
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.nn.functional import pad

from thresher import ThresherError
from thresher.attention import backends
from thresher.gpu.launches import Launch
from thresher.integrations.vllm import canary, compat, metrics, serve
from thresher.integrations.vllm.options import SWITCH, VARIABLE, Options
from thresher.integrations.vllm.serving import between
from thresher.integrations.vllm.serving.beneath import Rest
from thresher.integrations.vllm.serving.layer import Layer
from thresher.integrations.vllm.serving.traffic import REASONS, TAKEN, Traffic
from thresher.models.config import ModelConfig
from thresher.policy.lead import Lead
from thresher.policy.pace import Costs, Pace
from thresher.policy.routing import NEVER, Routing


def test_an_untested_version_is_warned_of():
    assert compat.version_warning("0.26.0") is None
    assert compat.version_warning("0.35.1+cu130") is None
    assert "0.30.2" in compat.version_warning("0.30.2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a JSON object"),
        ("[]", "not a JSON object"),
        ('{"max_kl": "0.1"}', "max_kl"),
        ('{"maxkl": 0.1}', "no option 'maxkl'"),
        ('{"decode_screen": "int3"}', "int3"),
    ],
)
def test_bad_options_are_named(monkeypatch, text, message):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ThresherError, match=f"^{VARIABLE}.*{message}"):
        Options.current()


def test_options_are_parsed_once_and_come_back_whole(monkeypatch):
    options = Options("a.json", 0.02, decode_screen="int4")
    monkeypatch.setenv(VARIABLE, options.environment()[VARIABLE])
    assert Options.current() is Options.current()
    assert Options.current() == options


@pytest.mark.parametrize(
    ("text", "on", "calibration"),
    [("1", True, None), ("0", False, None), ("", False, None), ("A.json", True, "A.json")],
)
def test_one_variable_turns_it_on(monkeypatch, text, on, calibration):
    monkeypatch.setenv(SWITCH, text)
    assert (Options.are_set(), Options.current().calibration) == (on, calibration)
    monkeypatch.setattr(compat, "installed_version", lambda: "0.26.0")
    assert SWITCH not in serve.stock_server("model", [])[1]


def request(name="a", mode=None, salt=None, length=0):
    parameters = SimpleNamespace(extra_args=mode and {"thresher": mode})
    return SimpleNamespace(
        req_id=name,
        sampling_params=parameters,
        cache_salt=salt,
        prompt_token_ids=[0] * length,
        num_computed_tokens=0,
    )


def test_no_salt_reaches_the_pages_of_the_other_mode():
    def admitted(mode, salt, all_dense=False):
        canary.admit(own := request(mode=mode, salt=salt), all_dense=all_dense)
        return own.cache_salt, canary.mode_of(own) == "dense"

    salts = [None, "a"]
    salts += [admitted("dense", salt)[0] for salt in salts]
    salts += [admitted(None, salt)[0] for salt in salts[2:]]
    dense, sparse = ({admitted(mode, salt)[0] for salt in salts} for mode in ("dense", None))
    assert len(dense | sparse) == 2 * len(salts)
    assert admitted(None, None) == (None, False)
    assert admitted("sparse", "a", all_dense=True) == admitted("dense", "a")


def common_of(batch):
    """vLLM's metadata for requests of (new tokens, all tokens)."""
    q_lens, kv_lens = torch.tensor(batch).T
    return SimpleNamespace(
        num_reqs=len(batch),
        query_start_loc_cpu=pad(q_lens.cumsum(0), (1, 0)),
        seq_lens_cpu_upper_bound=kv_lens,
        max_query_len=int(q_lens.max()),
        max_seq_len=int(kv_lens.max()),
    )


def test_each_token_is_counted_once_with_its_reason():
    traffic, routing = Traffic(), Routing(1, 512, 4000, NEVER)
    batch = {"dense": (600, 5000), "ours": (700, 5000), "young": (800, 900), "turn": (9, 5000)}
    batch |= {"decoding": (1, 5000)}
    common = common_of([*batch.values(), (0, 0)])  # the last row is padding
    for step in range(200):
        new = [request("gone", "dense"), request("dense", "dense"), request("ours")] * (not step)
        scheduled = SimpleNamespace(
            total_num_scheduled_tokens=2110,
            scheduled_new_reqs=new,
            num_scheduled_tokens=defaultdict(int),
        )
        traffic.begin(scheduled, list(batch), batch)
        for _builder in range(2 if step else 0):
            share = traffic.share(common, routing, None, 0)
    assert traffic.mask(share.left, torch.device("cpu")).tolist() == [True] + 5 * [False]
    each = {"taken": 700, "asked": 600, "short_context": 800, "short_chunk": 9, "no_gain": 1}
    each |= {"small_batch": 0}
    assert traffic.counts() == {name: 199 * n for name, n in each.items()} | {"unsupported": 2110}
    traffic.begin(scheduled, ["ours"], {"ours"})
    assert traffic.share(common, routing, None, 0).left is None


CHUNKS, AGAIN = [(256, 8000), (1024, 4000)], [(513, 4500), (1024, 4000)]
LEAD = Lead(CHUNKS, CHUNKS, [(1, 16000), (4, 4000)], [(1, NEVER), (4, 8000)], AGAIN)


def shared_out(common, modes, drafts, decode_len=4000, pace=None):
    """One step's share, and its counts that are not 0."""
    traffic, names = Traffic(), [str(row) for row in range(common.num_reqs)]
    scheduled = SimpleNamespace(
        total_num_scheduled_tokens=int(common.query_start_loc_cpu[-1]),
        scheduled_new_reqs=[request(str(row), mode) for row, mode in modes.items()],
        num_scheduled_tokens=defaultdict(int),
    )
    traffic.begin(scheduled, names, names)
    routing = Routing(4, 256, 4000, decode_len)
    *flags, left, _, _ = traffic.share(common, routing, LEAD, drafts, pace)
    counted = {name: count for name, count in traffic.counts().items() if count}
    return (*flags, None if left is None else left.nonzero()[0].tolist()), counted


@pytest.mark.parametrize(
    ("batch", "modes", "drafts", "expected", "reasons"),
    [
        ([(1, 16000), (0, 0)], {}, 0, (True, True, None), {"taken": 1}),
        ([(1, 15000)], {}, 0, (False, False, None), {"small_batch": 1}),
        ([(1, 15000)], {0: "sparse"}, 0, (True, True, None), {"taken": 1}),
        ([(1, 7000), (1, 9000)], {}, 0, (True, True, None), {"taken": 2}),
        ([(1, 7000), (1, 9000)], {0: "dense"}, 0, (False, False, None), None),
        ([(1, 50000), (1, 9)], {}, 0, (False, False, None), {"small_batch": 1, "short_context": 1}),
        ([(1, 8000)] * 4 + [(1, 9)], {}, 0, (True, False, None), None),
        ([(1, 20000), (1024, 4000)], {}, 0, (True, True, None), {"taken": 1025}),
        ([(512, 5000), (512, 6000)], {}, 0, (True, False, [0]), {"taken": 512, "short_chunk": 512}),
        ([(513, 4500)], {}, 0, (True, True, None), {"taken": 513}),
        ([(513, 4499)], {}, 0, (False, False, None), {"short_chunk": 513}),
        ([(513, 4499)], {0: "sparse"}, 0, (True, True, None), {"taken": 513}),
        ([(513, 4500)], {0: "dense"}, 0, (False, False, None), {"asked": 513}),
        ([(513, 4500), (1, 9)], {}, 0, (False, False, None), None),
        ([(1024, 3999)], {}, 0, (False, False, None), {"short_context": 1024}),
        ([(4, 4300)] * 4, {}, 3, (True, True, None), None),
        ([(4, 4003)] * 4, {}, 3, (True, False, None), None),
        ([(1, 9000)] * 4, {}, 7, (True, False, None), None),
    ],
)
def test_a_step_is_shared_out_by_the_race(batch, modes, drafts, expected, reasons):
    """Where drafts leave a length in doubt, the dense kernel must run too."""
    shared, counted = shared_out(common_of(batch), modes, drafts)
    assert shared == expected
    assert counted == (reasons or counted)
    assert sum(counted.values()) == sum(rows for rows, _ in batch)


@pytest.mark.parametrize(
    ("batch", "drafts", "idle"),
    [
        ([(1, 20000), (1024, 4000)], 0, ()),
        ([(1, 9000), (1024, 4000)], 0, ("decode",)),
        ([(1, 9000), (1024, 4000)], 3, ()),
        ([(1024, 4000)], 3, ("decode",)),
        ([(1, 8000)] * 4 + [(256, 5000)], 0, ("prefill",)),
    ],
)
def test_a_phase_whose_requests_lost_the_race_is_not_launched(batch, drafts, idle):
    share = Traffic().share(common_of(batch), Routing(4, 256, 4000, 4000), LEAD, drafts)
    assert (share.any_ours, share.idle) == (True, idle)


PACE = Pace(Costs(1e-8, 0, 0.1, 0.1), 0.3, 1, 0, 2, 8192)


@pytest.mark.parametrize(
    ("batch", "modes", "reasons"),
    [
        ([(1024, 60000)], {}, {"taken": 1024}),
        ([(1024, 40000)], {}, {"short_chunk": 1024}),
        ([(1024, 40000)], {0: "sparse"}, {"taken": 1024}),
        ([(1024, 40000)] * 2, {}, {"taken": 2048}),
        ([(1024, 40000), (1, 20000)], {}, {"short_chunk": 1024, "small_batch": 1}),
        ([(600, 600)] + [(1, 9000)] * 4, {}, {"short_context": 600, "small_batch": 4}),
        ([(1, 9000)] * 4, {}, {"taken": 4}),
        ([(1, 9000)] * 4, {0: "sparse"}, {"taken": 4}),
    ],
)
def test_a_step_with_a_chunk_is_dense_if_it_would_wait_for_the_host(batch, modes, reasons):
    (any_ours, *_), counted = shared_out(common_of(batch), modes, 0, pace=PACE)
    assert (any_ours, counted) == ("taken" in reasons, reasons)
    assert "taken" in shared_out(common_of(batch), modes, 0)[1]


def test_the_host_is_timed_between_layers_of_runs_without_graphs(monkeypatch):
    clock, timer = [0.0], between.Between()

    class Impl:
        def forward(self, seconds):
            clock[0] += seconds
            return seconds

    def run(gap, graphs=False):
        monkeypatch.setattr(between, "_runs_without_graphs", lambda: not graphs)
        clock[0] += 100
        for impl in impls.values():
            assert impl.forward(seconds=7) == 7
            clock[0] += gap

    monkeypatch.setattr(between.time, "perf_counter", lambda: clock[0])
    with timer.timing(impls := {1: Impl(), 5: Impl()}):
        run(0.0001, graphs=True)
        assert timer.usual() is None
        for gap in 9, 0.002, 0.001:
            run(gap)
    assert timer.usual() == pytest.approx((2, 4))
    assert not any(map(vars, impls.values()))


def test_a_step_s_bounds_decide_as_its_requests_would():
    """vLLM may give any higher bounds, and with those every request is looked at."""
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        rows, longest = rng.choice([(1,), (1, 4), (1, 9, 300, 1024)]), 2000 << rng.randrange(5)
        batch = [(rng.choice(rows), rng.randint(1024, longest)) for _ in range(rng.randint(1, 5))]
        common = common_of(batch + [(0, 0)] * rng.randrange(3))
        mode = rng.choice([None, None, "dense", "sparse"])
        modes = dict.fromkeys(range(rng.choice([1, common.num_reqs])), mode)
        given = modes, rng.choice([0, 0, 3, 7]), rng.choice([4000, 4000, NEVER])
        given += (rng.choice([None, None, PACE]),)
        by_bounds = shared_out(common, *given)
        common.max_query_len = common.max_seq_len = 1 << 20
        assert by_bounds == shared_out(common, *given)
        outcomes |= set(by_bounds[1])
    assert outcomes == {TAKEN, *REASONS} - {"unsupported"}


def test_a_chunk_continues_while_a_block_of_its_prompt_is_left():
    traffic, lengths = Traffic(), {"whole": 500, "long": 1128, "nearly": 627}
    new = [request(name, length=length) for name, length in lengths.items()]
    seen = []
    for reached in 500, 1000, 1128:
        scheduled = SimpleNamespace(
            total_num_scheduled_tokens=1,
            scheduled_new_reqs=new,
            num_scheduled_tokens=dict.fromkeys(lengths, 500),
        )
        traffic.begin(scheduled, list(lengths), lengths)
        common = SimpleNamespace(num_reqs=3, seq_lens_cpu_upper_bound=torch.tensor([reached] * 3))
        own, new = traffic.continues(common, torch.device("cpu")), []
        seen.append(None if own is None else own.tolist())
    assert seen == [[False, True, False], [False, True, False], None]


def test_chunked_prompts_cost_a_step_that_passes_through_no_walk_of_its_batch():
    """Nor are they remembered for ever, though no plan of ours saw them end."""
    traffic, batch = Traffic(), MagicMock()
    for name in "abc":
        for new in [request(name, length=512)], []:
            scheduled = SimpleNamespace(
                total_num_scheduled_tokens=256,
                scheduled_new_reqs=new,
                num_scheduled_tokens={name: 256},
            )
            traffic.begin(scheduled, batch, {name})
    assert not batch.mock_calls
    assert traffic._prompt_lens == {"c": 512}


@pytest.mark.parametrize(
    ("hidden", "flags", "added"),
    [
        (1024, "--max-num-seqs 4 --config-format hf", True),
        (2048, "", False),
        (1024, "--max_cudagraph_capture_size=512", False),
        (1024, "--cudagraph-capture-sizes 1 2", False),
        (1024, "-cc.mode=0", False),
        (1024, "-O1", False),
        (1024, "--speculative-config.method ngram", False),
        (1024, "--config flags.yaml", False),
    ],
)
def test_a_narrow_model_gets_graphs_for_chunks_unless_the_user_chose(hidden, flags, added):
    command = serve.with_graphs(ModelConfig("a", {"hidden_size": hidden}), given := flags.split())
    assert command[: len(given)] == given
    assert command[len(given) :][-1:] == ["8192"] * added


@pytest.mark.parametrize(
    ("largest", "requests", "split"), [(8192, 64, 512), (8192, 1024, 1024), (32, 16, 32)]
)
def test_flash_attention_splits_only_batches_of_a_whole_graph_s_size(largest, requests, split):
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_seqs=requests),
        compilation_config=SimpleNamespace(
            cudagraph_mode=SimpleNamespace(has_full_cudagraphs=lambda: True)
        ),
        speculative_config=None,
    )
    compat.split_small_batches_only(builder := SimpleNamespace(max_cudagraph_size=largest), config)
    assert builder.max_cudagraph_size == split


@pytest.mark.parametrize("path", ["/metrics", "/v1/models"])
def test_the_metrics_page_gains_the_sum_over_ranks(path):
    async def call(method, *args, engine):
        tokens = {"taken": 7 + engine, "unsupported": 0}
        ranks = ([10, 4], [6, 1]), ([10, 5], [6, 2])
        return [{"prefill": p, "decode": d, "tokens": tokens} for p, d in ranks]

    async def app(scope, receive, send):
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
        )
        await send({"type": "http.response.body", "body": b"a\n"})

    async def send(message):
        sent.append(message)

    core = SimpleNamespace(
        _call_utility_async=call, core_engines=[0, 1], engine_ranks_managed=[2, 3]
    )
    client = SimpleNamespace(
        engine_core=core, model_config=SimpleNamespace(served_model_name='a"b')
    )
    state, sent = SimpleNamespace(engine_client=client), []
    scope = {"type": "http", "path": path, "headers": [], "app": SimpleNamespace(state=state)}
    asyncio.run(metrics.Middleware(app)(scope, None, send))
    if path == "/metrics":
        assert sent[0]["headers"] == []
        page, labels = sent[1]["body"].decode(), 'engine="3",model_name="a\\"b"'
        assert f'thresher_tiles_seen_total{{{labels},phase="prefill"}} 20\n' in page
        assert f'thresher_tiles_skipped_total{{{labels},phase="decode"}} 3\n' in page
        assert f"thresher_tokens_taken_total{{{labels}}} 8\n" in page
        assert page.count("# TYPE thresher_tiles_seen_total") == 1
    else:
        assert sent[1]["body"] == b"a\n"


def test_a_store_s_launch_is_repeated_only_for_tensors_in_the_same_places(monkeypatch):
    made, repeated = [], []

    def write(*arguments):
        made.append(arguments)
        return Launch(partial(repeated.append, len(made)), (), [], None)

    monkeypatch.setattr(backends, "writer", lambda _: write)
    layer = Layer((4, 2, 64), 1.0, 0.0, None, False, Rest, None)
    kv, other = (torch.zeros(3, 2, 16, 128) for _ in range(2))
    slots, new = torch.arange(9), torch.zeros(2, 8, 2, 64)
    steps = [
        (kv, slots[:4], new[0, :4], new[1, :4]),
        (other, slots[:4], new[0, :4], new[1, :4]),
        (kv, slots[1:5], new[0, :4], new[1, :4]),
        (kv, slots[:3], new[0, :4], new[1, :4]),
        (kv, slots[:4], new[0, ::2], new[1, :4]),
        (kv, slots[:4], new[0, :4], new[1, 4:]),
    ]
    for step in steps * 2:
        layer.store(None, *step)
    assert (len(made), repeated) == (6, [1, 2, 3, 4, 5, 6])
    layer.copy_keys(0)
    for shape in (3, 2, 16, 128), (1, 2, 48, 128):  # a new cache where one has been freed
        layer.store(None, kv.detach().view(shape), *steps[0][1:])
    assert [pages.page_size for pages, *_ in made[6:]] == [16, 48]
