"""Fails if a row of `thresher bench` is more than 3% slower than in another release:

    git archive COMMIT src | tar -xC FOLDER && python beside_release.py FOLDER/src [ARGUMENTS]

The two take turns, and each row's best time counts.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

TURNS, LIMIT = int(os.environ.get("TURNS", 2)), 1.03


def bench(source):
    path = os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])
    command = sys.executable, "-m", "thresher", "bench", *sys.argv[2:], "--json"
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    return json.loads(printed[printed.index("{\n") :])["results"]


if __name__ == "__main__":
    turns = [
        [bench(s) for s in (sys.argv[1], Path(__file__).parents[2] / "src")] for _ in range(TURNS)
    ]
    worst = 0.0
    for number, row in enumerate(turns[0][1]):
        old, new = (min(turn[side][number]["ms"] for turn in turns) for side in (0, 1))
        same = turns[0][0][number]["sparsity"] == row["sparsity"]
        worst = max(worst, new / old if same else float("inf"))
        times = f"{old:8.4f} ms, now {new:8.4f} ms: {new / old:.3f}"
        times += f"; {row['peer_ms'] / new:.2f}x its peer"
        print(f"{row['case']:34} {row['sparsity']:4.0%} {times}{'' if same else '; OTHER TILES'}")
    sys.exit(worst > LIMIT)
