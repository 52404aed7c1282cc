import json

import pytest
from collect import fake_worker

from thresher.cli.main import main
from thresher.collect import supervisor


@pytest.fixture
def thresher(capsys, monkeypatch, tmp_path, tmp_path_factory):
    """Runs a command in `tmp_path` on the made-up worker: (status, its JSON, standard error)."""
    monkeypatch.setattr(supervisor, "COMMAND", fake_worker.COMMAND)
    monkeypatch.chdir(tmp_path)
    # Many processes start, and each would compile numpy again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))

    def run(arguments, **fake):
        monkeypatch.setenv("FAKE", json.dumps(fake))
        words = arguments.split() if isinstance(arguments, str) else map(str, arguments)
        status = main([*words, "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run
