"""The Atari example runs from end to end, under each protocol."""

import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ecore

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "mfec_atari.py"


@pytest.fixture
def play(monkeypatch, tmp_path):
    pytest.importorskip("ale_py")

    def run(flags):
        shared = ["--random-episodes=1", "--backend=kdtree", f"--out={tmp_path}"]
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *shared, *flags.split()])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return json.loads((tmp_path / "mfec_qbert.json").read_text())

    return run


def test_a_brief_run_fills_the_memory_and_reports(play, capsys, tmp_path):
    run, printed = play("--steps 700"), capsys.readouterr().out
    assert 0 < run["entries"] <= run["ends"][-1] <= 700
    assert all(word in printed for word in ("random play", "kdtree", "memory", "emulator"))
    assert (tmp_path / "mfec_qbert.png").read_bytes().startswith(b"\x89PNG")


def test_cpu_time_leaves_out_a_wait(play, monkeypatch):
    monkeypatch.setattr(ecore.EpisodicMemory, "write", lambda *_: time.sleep(1))
    run = play("--steps 450 --epsilon 1 --cpu-time")
    assert run["ends"]
    assert 0 < run["seconds"]["memory"] < 1


def test_the_logged_protocol_opens_as_the_run_that_matches_the_public_log(play):
    run = play("--noops 0 --screen plain --optimistic --legacy-random --seed 42 --steps 940")
    assert (run["ends"], run["scores"]) == ([391, 931], [250, 575])


@pytest.mark.parametrize("screen", ["pooled", "plain"])
def test_returns_can_end_at_each_of_the_four_lives(play, monkeypatch, screen):
    written, write = [], ecore.EpisodicMemory.write

    def record(memory, keys, returns, actions):
        written.append(returns)
        return write(memory, keys, returns, actions)

    monkeypatch.setattr(ecore.EpisodicMemory, "write", record)
    run = play(f"--steps 450 --cut-at-lives --epsilon 1 --screen {screen}")
    lives = np.searchsorted(np.cumsum([len(returns) for returns in written]), run["ends"][0]) + 1
    assert lives == 4
    assert sum(returns[0] for returns in written[:lives]) == run["scores"][0]


@pytest.mark.parametrize("flag", ["--noops=-1", "--epsilon=2", "--screen=colour"])
def test_a_bad_protocol_is_refused(play, capsys, flag):
    with pytest.raises(SystemExit):
        play(flag)
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
