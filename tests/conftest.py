import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it must precede any import of ours.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        import interpreter

        interpreter.spare_idle_work()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


def calibrated(model_folder, folder, *more):
    from thresher.cli.main import main

    out = folder / "tiny.json"
    flags = "--max-model-len 2048 --texts 2 --decode-tokens 32 --engine transformers --sweep"
    assert main(["calibrate", str(model_folder), "--out", str(out), *flags.split(), *more]) == 0
    return out


@pytest.fixture(scope="session")
def calibration_file(model_folder, tmp_path_factory):
    """Of the `screened` rule, whose share of tiles hardly depends on where short chunks end."""
    return calibrated(model_folder, tmp_path_factory.mktemp("screened"), "--rule", "screened")


@pytest.fixture(scope="session")
def sampled_file(model_folder, tmp_path_factory):
    """Of the default rule."""
    return calibrated(model_folder, tmp_path_factory.mktemp("sampled"))


@pytest.fixture(autouse=True)
def seeded():
    """No test depends on the draws of those before it."""
    torch.manual_seed(0)
