"""Runs CleanRL's real scripts with the manual's diffs, on whichever Gymnasium is on the path."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np

PAGE = Path(__file__).parents[2] / "docs/guide/frameworks.md"
ONE_IMPORT, OWN_BUFFER = re.findall(r"(?s)```diff\n(.*?)```", PAGE.read_text("utf-8"))
STEPS, LEARNING_STARTS = 300, 250


def patched(source, diff):
    for hunk in diff.split("\n\n"):
        old, new = (re.findall(rf"(?m)^\{sign}(.*)", hunk) for sign in "-+")
        pattern = "\n".join(".*?" if line.strip() == "..." else re.escape(line) for line in old)
        source, count = re.subn(f"(?ms)^{pattern}$", "\n".join(new), source)
        assert count == 1, hunk
    return source


def run(script, env_id, diff=None):
    """The script's variables at its end. It logs to the current folder."""
    path = Path(os.environ["ECORE_CLEANRL"], "cleanrl", script)
    source = path.read_text("utf-8")
    names = {"__name__": "__main__", "__file__": str(path)}
    arguments = f"--env-id {env_id} --total-timesteps {STEPS} --learning-starts {LEARNING_STARTS}"
    with mock.patch.object(sys, "argv", [script, *arguments.split(), "--batch-size", "32"]):
        exec(patched(source, diff) if diff else source, names)
    return names


def check_one_import(script, env_id, loss):
    """Until learning starts, the edited script stores just what the original does."""
    original = run(script, env_id)["rb"]
    first, second = (run(script, env_id, ONE_IMPORT) for _ in range(2))
    memory = first["rb"].memory
    assert len(memory) == STEPS
    steps = memory.get(memory.handles()[:LEARNING_STARTS])
    for key, array in [
        ("obs", original.observations),
        ("action", original.actions),
        ("reward", original.rewards),
        ("next_obs", original.next_observations),
        ("terminated", original.dones),
    ]:
        np.testing.assert_array_equal(steps[key].ravel(), array[:LEARNING_STARTS].ravel())
    assert first[loss].item() == second[loss].item() > 0


def check_own_buffer():
    buffer = run("dqn.py", "CartPole-v1", OWN_BUFFER)["rb"]
    steps = buffer.get(buffer.handles(), n_step=1)
    assert len(buffer) > 0.9 * STEPS
    assert buffer.num_cuts == 0
    # A real final observation shows the fallen pole, where a reset's would not.
    np.testing.assert_array_equal(
        abs(steps["next_obs"][:, 2]) > np.radians(12), steps["terminated"]
    )
    assert len(set(buffer.get_priorities(buffer.handles()))) > 32


if __name__ == "__main__":
    import gymnasium

    check_one_import("dqn.py", "CartPole-v1", "loss")
    check_one_import("ddpg_continuous_action.py", "Pendulum-v1", "qf1_loss")
    check_own_buffer()
    print(gymnasium.__version__)
