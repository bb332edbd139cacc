import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Runs an example as a script, checks that it drew its curves, and gives what it printed."""

    def run(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split(), "--out", str(tmp_path)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def test_the_memories_beat_their_baselines_in_the_maze(run_example):
    printed = run_example("maze", "--steps 8000")
    median = {name: float(n) for name, n in re.findall(r"  (\S.*?) +median +(\S+)", printed)}
    assert median["graph memory, open actions first"] < median["graph memory"] < median["MFEC"]
    assert median["random play"] < min(median["count bonuses"], median["episodic novelty"])


def test_nec_learns_to_balance(run_example):
    printed = run_example("nec_cartpole", "--seeds 1 --episodes 45")
    assert float(re.search(r"mean (\S+)", printed)[1]) > 60  # Random play scores about 22.
