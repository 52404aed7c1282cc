import pytest
from planner.examples import plan_with, save


@pytest.fixture(autouse=True)
def no_local_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    """Plans for a config that is given as a dict."""
    folder = tmp_path_factory.mktemp("planned")
    return lambda config, **arguments: plan_with(save(folder, config), **arguments)
