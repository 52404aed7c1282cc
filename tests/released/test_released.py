"""Whatever a release offered is still there. `surface.py` records each release."""

import json
from pathlib import Path

import pytest
from released import surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_the_package_exports_these_names():
    assert RELEASES
    assert set(surface.thresher.__all__) == {
        "SparseAttention",
        "ThresherError",
        "TileStats",
        "dsa",
        "paged_attention",
        "use_calibration",
    }


def test_every_call_that_worked_still_binds(released):
    now = surface.exports()
    for name, old in released["exports"].items():
        positional = [p for p in old if p[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert [p for p in old if p not in now[name]] == [], name
        assert all(default is not None for *_, default in (p for p in now[name] if p not in old)), (
            name
        )


def test_every_flag_is_still_taken(released):
    now = surface.flags()
    assert {
        (c, f) for c, flags in released["flags"].items() for f in flags if f not in now[c]
    } == set()


def test_every_json_key_is_still_printed(released, model_folder):
    now = surface.json_keys(model_folder)
    assert {
        (c, k) for c, keys in released["json_keys"].items() for k in keys if k not in now[c]
    } == set()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_tiles_are_listed(released, device):
    assert surface.tile_lists(device) == released["tile_lists"]
