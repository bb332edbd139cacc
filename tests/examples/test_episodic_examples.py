import re
import runpy
import sys
from pathlib import Path

import numpy as np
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


def test_go_explore_finds_more_cells_than_random_play(run_example):
    printed = run_example("go_explore", "--seeds 1 --steps 5000")
    cells = {name: int(n) for name, n in re.findall(r"(\S.*?) +cells found +median (\d+)", printed)}
    assert cells["random play"] < cells["Go-Explore"]


def test_each_archived_snapshot_is_the_end_of_its_cells_best_route():
    example = runpy.run_path(str(EXAMPLES / "go_explore.py"))
    archive, game = example["explore"](0, 500, go=True)[0], example["Game"](0)
    entries, start = archive.get(archive.handles()), game.snapshot()
    assert len(archive) > 20
    for key, value, snapshot in zip(*map(entries.get, ("key", "value", "payload")), strict=True):
        game.restore(snapshot)
        obs, route = game.obs, game.route
        assert (game.cell().tolist(), -len(route)) == (key.tolist(), value)
        game.restore(start)
        for action in route:
            game.step(action)
        np.testing.assert_array_equal(game.obs, obs)
