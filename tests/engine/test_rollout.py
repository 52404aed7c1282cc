"""From a request log to a canary on a plain `vllm serve`."""

import pytest

from thresher.policy import checkpoint


@pytest.mark.parametrize(
    "vllm", ["0.26.0", pytest.param("0.35.0", marks=pytest.mark.slow)], indirect=True
)
def test_from_a_log_to_a_canary(vllm, model_folder, tmp_path):
    out = tmp_path / "calibration.json"
    flags = "--max-model-len", 2048, "--texts", 1, "--decode-tokens", 32, "--no-sweep", "--predict"
    speed = vllm.thresher("calibrate", model_folder, "--out", out, *flags)["expected_speed"]
    assert speed == checkpoint.load(out).record.speed.to_json()
    assert [gain["length"] for gain in speed["first_token"]] == [1024, 2048]
    batches = [(gain["length"], gain["requests"]) for gain in speed["output_token"]]
    assert batches == [(1024, 1), (1024, 8), (2048, 1), (2048, 8)]  # the cache holds no 32
