"""Runs the example briefly, on each kind of environment."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "prioritized_dqn.py"


@pytest.fixture
def run(monkeypatch, capsys):
    pytest.importorskip("torch")

    def run(arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments.split()])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_cartpole_trains_and_drops_the_rows_that_only_reset(run):
    output = run("--steps 800 --warm-up 400")
    assert "with 50 updates" in output
    stored, episodes = (int(re.search(p, output)[1]) for p in (r"buffer +(\d+)", r"last (\d+)"))
    assert 800 - episodes <= stored < 800


def test_an_atari_game_trains(run):
    pytest.importorskip("ale_py")
    output = run("--atari qbert --steps 64 --warm-up 48")
    assert "with 4 updates" in output
    assert "buffer  64 steps" in output
