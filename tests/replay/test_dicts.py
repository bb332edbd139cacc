"""Dicts stand wherever arrays do, and their keys can be left out."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ecore
from ecore import Field, ReplayBuffer, compat


class Quest(gym.Env):
    """Its observations have a sentence among their arrays, as MiniGrid's do."""

    observation_space = spaces.Dict(
        view=spaces.Box(0, 9, (2,)),
        mission=spaces.Text(9),
        bag=spaces.Dict(keys=spaces.Discrete(9), names=spaces.Tuple([spaces.Text(3)])),
    )
    action_space = spaces.Dict(turn=spaces.Discrete(3), say=spaces.Text(4))

    def look(self):
        view = np.full(2, self.age, np.float32)
        return {"view": view, "mission": "go", "bag": {"keys": self.age, "names": ("a",)}}

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.look(), {}

    def step(self, action):
        self.age += 1
        return self.look(), 1.0, self.age == 2, False, {}


LEFT_OUT = {"obs": {"mission": None, "bag": {"names": None}}, "action": {"say": None}}


class Saga(Quest):
    """No declaration holds a sequence of texts."""

    TEXTS = spaces.Sequence(spaces.Text(3))
    observation_space = spaces.Dict(mission=TEXTS, bag=spaces.Dict(names=spaces.Tuple([TEXTS])))
    action_space = spaces.Dict(say=TEXTS)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"obs": {"bag": None}}, "obs={'mission': None}"),
        ({"obs": {"mission": None}}, "obs={'bag': {'names': None}}"),
        ({"obs": LEFT_OUT["obs"]}, "action={'say': None}"),
    ],
)
def test_the_refusal_says_how_to_leave_a_key_out(given, advice):
    with pytest.raises(TypeError, match=f"To leave it out, pass {advice}"):
        ReplayBuffer.for_env(Saga(), 10, **given)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_keys_that_are_left_out_stay_out_after_loading(mode, tmp_path):
    envs = gym.vector.SyncVectorEnv([Quest] * 2, autoreset_mode=mode)
    ReplayBuffer.for_env(envs, 10, **LEFT_OUT).save(tmp_path / "file")
    buffer, obs = pickle.loads(pickle.dumps(ecore.load(tmp_path / "file"))), envs.reset()[0]
    for _ in range(2):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = next_obs
    batch = buffer.get(buffer.handles())
    stored = {"view": np.repeat([1, 2], 4).reshape(4, 2), "bag": {"keys": [1, 1, 2, 2]}}
    np.testing.assert_equal(batch["next_obs"], stored)
    assert list(batch["action"]) == ["turn"]


def test_a_key_that_is_left_out_may_come_or_not_but_hides_no_other():
    buffer = ReplayBuffer(4, obs={"x": Field(), "note": None}, action=Field())
    assert buffer.get(buffer.add({"x": 1, "note": "hi"}, 0, 0, {"x": 2}, False))["obs"] == {"x": 1}
    with pytest.raises(ValueError, match=r"obs lacks the keys \['x'\]"):
        buffer.add({"note": "hi"}, 0, 0, {"x": 2}, False)
    with pytest.raises(ValueError, match="declare 'y': None to have it left out"):
        buffer.add({"x": 1, "y": 1}, 0, 0, {"x": 2}, False)


def test_rows_may_come_as_dicts_or_records():
    buffer = ReplayBuffer(9, obs={"x": Field(), "y": Field(2)}, action=Field(), num_envs=2)
    rows = [{"x": 1, "y": [2, 3]}, {"x": 4, "y": [5, 6]}]
    records = np.array([(1, [2, 3]), (4, [5, 6])], [("x", "i4"), ("y", "f8", 2)])
    for given in (rows, np.array(rows), records, list(records)):
        batch = buffer.get(buffer.add(given, 0, [0, 0], given, True))
        np.testing.assert_equal(batch["obs"], {"x": [1, 4], "y": [[2, 3], [5, 6]]})
    handles = buffer.extend([rows, rows[::-1]], 0, np.zeros((2, 2)), [rows] * 2, True)
    assert buffer.get(handles.ravel())["obs"]["x"].tolist() == [1, 4, 4, 1]
    with pytest.raises(ValueError, match=r"row 1 of obs lacks the keys \['y'\]"):
        buffer.add([rows[0], {"x": 1}], 0, [0, 0], rows, True)


@pytest.mark.parametrize("n_step", [1, 2])
def test_hindsight_goals_may_be_dicts(n_step):
    def reward(achieved, desired, _):
        return achieved["at"][:, 0] - desired["at"][:, 0] + (achieved["open"] - desired["open"])

    def state(time):
        achieved = {"at": [time, 0], "open": 10 * time}
        return {"achieved_goal": achieved, "desired_goal": {"at": [9, 9], "open": 0}}

    goal = {"at": Field(2), "open": Field()}
    buffer = ReplayBuffer(
        4,
        obs={"achieved_goal": goal, "desired_goal": goal},
        action=Field(),
        hindsight=ecore.Hindsight(reward, strategy="final", k=1e9),
        n_step=n_step,
        gamma=0,
    )
    for time in range(3):
        buffer.add(state(time), 0, 0, state(time + 1), False, time == 2)
    batch = buffer.sample(20)
    assert (batch["obs"]["desired_goal"]["open"] == 30).all()
    assert (batch["reward"] == 11 * (batch["obs"]["achieved_goal"]["at"][:, 0] + 1 - 3)).all()


def test_the_baselines_buffer_takes_a_tuple_of_unlike_parts():
    buffer, obs = compat.ReplayBuffer(2), (np.ones(3), {"mode": 2})
    buffer.add(obs, (1, 2), 0.0, obs, False)
    drawn, actions, *_ = buffer.sample(1)
    np.testing.assert_equal((drawn, actions), (([[1, 1, 1]], {"mode": [2]}), [[1, 2]]))


def test_set_extras_may_leave_out_keys_at_any_depth():
    extras = {"memory": {"cell": Field(), "hidden": Field()}, "value": Field()}
    buffer = ReplayBuffer(2, obs=Field(), action=Field(), extras=extras)
    handle = buffer.add(0, 0, 0, 1, False, extras={"memory": {"cell": 1, "hidden": 2}, "value": 3})
    buffer.set_extras(handle, {"memory": {"hidden": 7}})
    assert buffer.get(handle)["extras"] == {"memory": {"cell": 1, "hidden": 7}, "value": 3}


def test_the_fast_buffer_takes_dicts_of_observations_and_actions():
    buffer = compat.FastReplayBuffer(4, visual_data=False)
    for time in range(3):
        arrays = {
            "obs": {"arm": [time] * 2},
            "nobs": {"arm": [time + 1] * 2},
            "act": {"grip": time},
        }
        buffer.add_frame(arrays | {"rew": 0, "don": 0, "first": time == 0})
    batch = buffer.gather_n_steps_indices_for_representations([1], 2)
    expected = {"obs": {"arm": [[1, 1]]}, "nobs": {"arm": [[2, 2]]}, "acts": {"grip": [[1, 2]]}}
    np.testing.assert_equal({key: batch[key] for key in expected}, expected)
