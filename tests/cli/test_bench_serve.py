import json
import os
import sys
from unittest.mock import MagicMock
from urllib.error import HTTPError

import numpy as np
import pytest

from thresher.bench.comparison import over_starts, over_turns
from thresher.bench.server import Server
from thresher.bench.serving import cases, in_turn, next_turn_ms, repeating
from thresher.cli import bench_serve
from thresher.cli.main import main
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.serve import MIDDLEWARE


@pytest.mark.parametrize(("caching", "turns"), [(True, 2), (False, 0)])
def test_a_next_turn_is_timed_only_where_the_history_is_cached(caching, turns):
    names = [case.name for case in cases([[0] * 8192], 8, caching)]
    assert sum(name.startswith("next turn") for name in names) == turns


def test_next_turns_share_their_history_but_no_size_or_start():
    server, text = MagicMock(), list(range(8192))
    for turn in range(64):
        next_turn_ms(server, text, 256, turn)
    prompts = [call.kwargs["prompt"] for call in server.complete.call_args_list]
    assert all(prompt[:7168] == text[:7168] for prompt in prompts)
    assert [len(prompt) - 7168 for prompt in prompts] == list(range(256, 320))
    assert len({prompt[7168] for prompt in prompts}) == 64


def test_a_refusal_carries_the_log_of_the_server_that_gave_it(tmp_path):
    (tmp_path / "health").touch()
    script = "import http.server as h, os, sys; os.chdir(sys.argv[1]); "
    script += "h.test(h.SimpleHTTPRequestHandler, bind=sys.argv[3], port=int(sys.argv[5]))"
    asked, other = (
        Server([sys.executable, "-c", script, str(tmp_path)], os.environ) for _ in range(2)
    )
    with pytest.raises(HTTPError) as refusal, asked, other:
        asked.wait()
        asked.get("/absent")
    (note,) = refusal.value.__notes__
    assert "GET /absent" in note


def test_a_host_that_speeds_up_favours_neither_server():
    drift = iter(range(100, 0, -1))
    pairs = [in_turn(lambda ms, _: ms + next(drift), 0, 1000, turn) for turn in range(4)]
    assert pairs == [(100, 1099), (97, 1098), (96, 1095), (93, 1094)]


def test_a_speed_up_s_error_is_its_spread_over_runs():
    runs = np.random.default_rng(0).normal([10, 20], 1, (200, 51, 2))
    ms, peer_ms = np.median(runs, 1).T
    reported = np.mean([over_turns("", run.tolist(), 0, 0).speedup_error for run in runs[:30]])
    assert reported == pytest.approx(np.std(peer_ms / ms), rel=0.2)


def test_under_speculation_a_long_prompt_ends_in_a_repeated_passage():
    text = list(range(8192))
    assert repeating(text) == text[:7168] + text[7168:7232] * 16
    for speculation in False, True:
        names = [case.name for case in cases([text], 8, True, speculation)]
        assert "output token, 1 x 512 in" in names
        assert sum("repeating" in name for name in names) == 2 * speculation


def of_starts(runs):
    return over_starts([over_turns("", turns.tolist(), 0, 0) for turns in runs])


@pytest.mark.parametrize("luck", [0.0, 0.04])
def test_the_error_over_starts_covers_a_process_that_is_slow_for_life(luck):
    draws = np.random.default_rng(0)
    runs = draws.normal([10, 20], [0.3, 0.6], (100, 5, 21, 2))
    rows = list(map(of_starts, runs * draws.lognormal(0, luck, (100, 5, 1, 2))))
    reported = np.mean([row.speedup_error for row in rows])
    assert reported == pytest.approx(np.std([row.speedup for row in rows]), rel=0.25)


def test_starts_that_agree_by_chance_keep_the_error_of_their_turns():
    turns = np.random.default_rng(0).normal([10, 20], 1, (21, 2))
    alone = of_starts([turns])
    assert of_starts([turns] * 4).speedup_error == pytest.approx(alone.speedup_error / 2)


def test_a_start_on_a_slow_host_counts_no_more_than_another():
    row = over_starts([over_turns("a", [(1, 4)], 100, 90), over_turns("a", [(400, 100)], 300, 30)])
    assert (row.ms, row.peer_ms, row.speedup) == pytest.approx((20, 20, 1))
    assert (row.tiles_seen, row.sparsity) == (400, pytest.approx(0.3))


@pytest.fixture
def bench(model_folder, calibration_file, monkeypatch):
    """Runs the command on stand-ins for servers. Ours takes the next of `ms`, and stock 100."""
    events = []

    def server(command, _):
        name, made = "ours" if MIDDLEWARE in command else "stock", MagicMock()
        made.__enter__.side_effect = lambda *_: events.append(f"start {name}")
        made.__exit__.side_effect = lambda *_: events.append(f"end {name}")
        made.answered.return_value, made.cause_of.return_value = True, "out of memory"
        return made

    def run(ms, *flags):
        def rows(*_):
            if isinstance(own := next(times), Exception):
                raise own
            return [over_turns("turn", [(own, 100)], 0, 0)] if own else []

        times = iter(ms)
        monkeypatch.setattr(bench_serve, "bench_serving", rows)
        own = "--calibration", str(calibration_file), "--serve", "--starts", str(len(ms))
        return main(["bench", str(model_folder), *own, *flags])

    monkeypatch.setattr(compat, "require", lambda: None)
    monkeypatch.setattr(bench_serve, "Server", server)
    run.events = events
    return run


def test_one_pair_runs_at_a_time_and_each_server_is_started_first_in_turn(bench, capsys):
    assert bench([80, 125], "--json") == 0
    assert ", ".join(bench.events) == (
        "start ours, start stock, end stock, end ours, start stock, start ours, end ours, end stock"
    )
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["starts"] == [{"ms": 80, "peer_ms": 100}, {"ms": 125, "peer_ms": 100}]
    assert (row["speedup"], row["speedup_error"]) == pytest.approx((1, np.log(1.25)))


@pytest.mark.parametrize(
    ("ms", "cells"),
    [
        ([80], "80.000 100.000 1.25x 0.000"),
        ([80, 100, 125], "100.000 100.000 1.00x 0.129 0.80x, 1.25x"),
    ],
)
def test_the_table_has_the_worst_and_best_of_several_starts(bench, ms, cells, capsys):
    assert bench(ms) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"turn 0.0% {cells}" in lines


def test_a_start_that_fails_leaves_the_figures_before_it(bench, capsys):
    assert bench([80, HTTPError("", 500, "", {}, None), 100]) == 1
    err = capsys.readouterr().err
    assert "turn: 1.250x, 80.000 / 100.000 ms" in err
    assert err.endswith("thresher serve failed: out of memory\n")
    assert len(bench.events) == 8


def test_next_turns_without_a_cached_history_are_refused_after_one_start(bench, capsys):
    assert bench([None, None], "--case", "next-turn") == 1
    assert "--enable-prefix-caching" in capsys.readouterr().err
    assert len(bench.events) == 4
