import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from thresher import ThresherError
from thresher.policy import checkpoint
from thresher.policy.record import Goal
from thresher.policy.rule import LENGTH_STEP, SAMPLED, Phase

VERSION_1 = Path(__file__).with_name("version-1.json")
"""As the first release wrote it. It must open, with these thresholds, in every later one."""


@pytest.fixture
def stored():
    return checkpoint.load(VERSION_1)


def threshold(policy, phase, visible):
    return math.log2(policy.table(phase, 0, "", 32768)[visible // LENGTH_STEP, 1])


def test_version_1_opens_whole(stored):
    document = json.loads(VERSION_1.read_text())
    assert stored.to_json() | {"producer": document["producer"]} == document


def test_version_2_opens_whole():
    path = VERSION_1.with_name("version-2.json")
    document, policy = json.loads(path.read_text()), checkpoint.load(path)
    assert policy.to_json() | {"producer": document["producer"]} == document
    assert policy.rule == replace(SAMPLED.with_settings(decode_screen="int2"), prefill_power=1.0)
    newer = replace(policy, rule=SAMPLED).to_json()
    assert newer["rule"]["prefill_power"] == 0.8
    assert type(policy).from_json(newer).rule == SAMPLED
    table = policy.table(Phase.PREFILL, 1, "", 4096)
    assert np.log2(table[7]) == pytest.approx([-3, -5, -8, -10.5])


@pytest.mark.parametrize("name", ["smollm3-3b", "smollm3-3b-yarn", "granite-4.0-350m"])
def test_the_manual_s_calibrations_open_whole_under_the_default_rule(name):
    path = Path(__file__).parents[2] / "docs/calibrations" / f"{name}.json"
    document, policy = json.loads(path.read_text()), checkpoint.load(path)
    assert policy.to_json() | {"producer": document["producer"]} == document
    assert policy.rule == SAMPLED


def test_thresholds_follow_the_length(stored):
    # Prefill is constant within a band, decode blends, and both halve at twice the last length.
    prefill = [threshold(stored, Phase.PREFILL, n) for n in (1000, 4095, 4096, 8191, 16383)]
    decode = [threshold(stored, Phase.DECODE, n) for n in (4095, 5631, 8191, 16383)]
    assert prefill == pytest.approx([-6, -6, -5, -5, -6])
    assert decode == pytest.approx([-8, -8 + 4 * math.log2(5632 / 4096), -4, -5])
    assert stored.table(Phase.PREFILL, 1, "", 32768) is None
    assert stored.min_length(Phase.PREFILL) == 3072
    assert stored.min_length(Phase.PREFILL, 0.65) == 4097


def test_a_longer_band_makes_up_for_a_shorter_ones_reach(stored):
    short, long = (band.chosen[Phase.PREFILL] for band in stored.retarget(Goal(None, 0.7)).bands)
    assert short == 0.6
    assert (short + 3 * long) / 4 == pytest.approx(0.7)


def test_a_smaller_budget_skips_less(stored):
    moved = [stored.retarget(Goal(kl)) for kl in (1e-9, 0.002, 0.005, 0.02)]
    sparsities = [policy.bands[-1].chosen[Phase.PREFILL] for policy in moved]
    assert sparsities[0] == 0
    assert (np.diff(sparsities) > 0).all()
    assert moved[1].record.quality == ()
    assert stored.retarget(stored.record.goal) is stored


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("version",), 3, "upgrade"),
        (("rule", "tile_keys"), 32, "no kernels"),
        (("rule", "query_stride"), 4, "no kernels"),
        (("model", "num_layers"), 3, "do not cover"),
        (("goal", "max_kl"), math.nan, "positive number"),
        (("bands",), [], "damaged"),
        (("bands", 1, "decode"), None, "lack decode"),
        (("bands", 0, "prefill", "curve"), [], "must start"),
        (("model",), "a", "damaged"),
        (("bands", 1, "length"), 4096, "must rise"),
        (("bands", 0, "prefill", "sparsity"), 1.5, r"<= 1.0 - at `\$.bands\[0\].prefill.sparsity"),
        (("bands", 0, "decode", "curve", 1, "error"), math.inf, r"damaged.*curve\[1\].error"),
        (("bands", 0, "decode", "curve", 1, "thresholds"), "AAAAAA==", "1 or more"),
        (("bands", 0, "decode", "curve", 1, "thresholds"), 7, "damaged"),
    ],
)
def test_damage_is_named(path, value, message):
    part = document = json.loads(VERSION_1.read_text())
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    with pytest.raises(ThresherError, match=f"^my.json.*{message}"):
        checkpoint.parse(document, "my.json")


def test_a_fault_of_ours_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr("thresher.policy.calibration.pairwise", None)
    with pytest.raises(TypeError):
        checkpoint.load(VERSION_1)


def test_storing_keeps_every_other_key_and_a_links_target(stored, tmp_path):
    config = {"name": "é", "sparse_attention_config": {"own": [1, None]}, "eps": 1e-5}
    blob, path = tmp_path / "blob", tmp_path / "config.json"
    blob.write_text("\ufeff" + json.dumps(config))
    blob.chmod(0o640)
    path.symlink_to(blob)
    checkpoint.store(path, stored)
    assert json.loads(path.read_text()) == config | {"thresher_config": stored.to_json()}
    assert json.loads(blob.read_text("utf-8-sig")) == config
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_config_as_it_was(stored, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "config.json"
    path.write_text('{"a": 1}')
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ThresherError, match="No space left"):
        checkpoint.store(path, stored)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"a": 1}']
