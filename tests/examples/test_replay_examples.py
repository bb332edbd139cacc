"""Each replay experiment runs from its command line, and shows its effect at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def figures(monkeypatch, capsys):
    """Runs an example, and gives the numbers after the colon on each line that it prints."""

    def run(command):
        name, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = capsys.readouterr().out.replace(",", "").splitlines()
        return [list(map(float, re.findall(r"\d+\.?\d*", line.split(":")[-1]))) for line in lines]

    return run


@pytest.mark.heavy
def test_hindsight_learns_bit_flipping_where_plain_replay_does_not(figures):
    (plain,), (hindsight,) = figures("hindsight_bit_flipping.py --bits 12 --rounds 30 --seeds 1")
    assert plain < 20
    assert hindsight > 60


def test_priorities_learn_the_cliff_walk_in_fewer_updates(figures):
    (uniform,), (prioritized,) = figures("prioritized_cliff_walk.py --states 8 --seeds 3")
    assert prioritized < uniform / 3


def test_only_pinned_demonstrations_survive_and_teach(figures):
    ordinary, pinned = figures("pinned_demonstrations.py --capacity 200 --seeds 1")
    assert (ordinary[0], ordinary[3]) == (0, 0)
    assert (pinned[0], pinned[3]) == (20, 1)


def test_two_learners_do_best_with_a_channel_each(figures):
    (uniform,), (shared,), (separate,) = figures("two_learners.py --depth 7 --seeds 3")
    assert separate < min(uniform, shared) / 2


def test_energy_draws_the_episodes_in_which_the_block_moved(figures):
    uniform, energy, _ = figures("energy_priorities.py --episodes 1000 --updates 50 --seeds 1")
    assert energy[1] > 3 * uniform[1] > 0


def test_self_imitation_needs_fewer_episodes(figures):
    (plain,), (imitating,) = figures("self_imitation.py --length 7 --seeds 3")
    assert imitating < plain / 2


def test_a_particle_entropy_bonus_reaches_the_goal_that_random_actions_miss(figures):
    plain_cells, plain_success, cells, success = figures("particle_entropy.py --seeds 1")
    assert cells[0] > plain_cells[0] + 25
    assert success[0] > plain_success[0] + 50


@pytest.mark.heavy
def test_recycling_restores_real_atari_states():
    example = runpy.run_path(str(EXAMPLES / "state_recycling_atari.py"))
    counts = example["run"]("ms_pacman", capacity=150, steps=300, seed=0)
    assert counts["exact"] == counts["restored"] == 48
    assert counts["changed"] > 0
