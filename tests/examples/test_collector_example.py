"""The learner of the collectors' example finds the shortest path."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "collector_processes.py"


@pytest.mark.heavy
def test_the_learner_finds_the_shortest_path_from_the_collectors_steps():
    command = [sys.executable, EXAMPLE, "--start-method", "spawn"]
    command += ["--updates", str(10**9)]  # The learner must not run out while collectors stall.
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    before, after, _ = (line.split(": ")[1] for line in result.stdout.splitlines())
    assert (before, after) == ("300", "29")
