"""An error names the row, the environment or the key at fault."""

import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer


def make(**options):
    fields = {"obs": {"eye": Field(2, "uint8")}, "action": Field((), "int64")}
    return ReplayBuffer(5000, **fields, sampler=ecore.Prioritized(), durations=True, **options)


def step(*shape):
    obs = {"eye": np.zeros((*shape, 2))}
    scalars = ("action", "reward", "terminated", "priority", "duration")
    return {"obs": obs, "next_obs": obs, **{name: np.zeros(shape) for name in scalars}}


SPOILT = [
    ("reward", np.nan),
    ("reward", 1e300),
    ("action", 0.5),
    ("terminated", 2),
    ("priority", -1),
    ("priority", 1e308),
    ("duration", -1),
    ("obs", 300),
]


@pytest.mark.parametrize(("name", "value"), SPOILT)
@pytest.mark.parametrize(
    ("method", "num_envs", "env_ids", "shape", "index", "place"),
    [
        ("add", 1024, None, (1024,), 936, "environment 936"),
        ("add", 1024, [7, 936], (2,), 1, "environment 936"),
        ("extend", 1024, [7, 936], (30, 2), (25, 1), "25.*environment 936"),
        ("extend", None, None, (30,), 25, r"(row|index) \(?25"),
    ],
)
def test_a_bad_value_is_placed(name, value, method, num_envs, env_ids, shape, index, place):
    arguments = step(*shape)
    (arguments[name]["eye"] if name == "obs" else arguments[name])[index] = value
    with pytest.raises(ValueError, match=f"^{name}.* must .*{place}"):
        getattr(make(num_envs=num_envs), method)(**arguments, env_ids=env_ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_ids": [4, 6, 4]}, "got environment 4 2 times"),
        ({"env_ids": [4, 9, 5]}, "got 9 at index 1"),
        ({"reward": [0, 0, None]}, "no number at index 2"),
        ({"obs": {"eye": [[0, 0], [0, 0], [0]]}}, r"obs\['eye'\] .* row 2 has shape \(1,\)"),
        ({"terminated": [0, 1, 0]}, "ended in environment 5, but it is missing"),
        (
            {"terminated": [0, 1, 0], "info": {"final_obs": {"eye": np.full((3, 2), -1)}}},
            "final observation that info has for environment 5",
        ),
    ],
)
def test_other_faults_of_a_vector_step_are_placed(changes, message):
    buffer = make(num_envs=8, autoreset="same_step")
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        buffer.add(**step(3) | {"env_ids": [4, 5, 6], "truncated": False} | changes)


def test_updates_and_the_other_memories_name_the_row():
    buffer, bad = make(), np.array([1, 1, np.nan])
    handles = buffer.extend(**step(3))
    memory = ecore.EpisodicMemory(9, 1, 2)
    calls = [
        lambda: buffer.update_priorities(handles, bad),
        lambda: memory.write(bad[:, None], np.ones(3), 0),
        lambda: memory.write(np.ones((3, 1)), bad, 0),
        lambda: memory.write(np.ones((3, 1)), np.ones(3), [0, 1, 2]),
        lambda: ecore.GraphMemory(9, 1, 1).add(np.ones((3, 1)), 0, bad, np.ones((3, 1)), False),
        lambda: ecore.RandomProjection(1, 4)(bad[:, None]),
        lambda: ecore.SumSegmentTree(4).__setitem__([0, 1, 2], bad),
    ]
    for call in calls:
        with pytest.raises((IndexError, ValueError), match=r"(row|index|leaf) \(?2"):
            call()
