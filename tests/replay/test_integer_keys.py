"""Dicts whose keys are integers, as with PettingZoo agents that are named 0 and 1."""

import pickle

import numpy as np
import pytest
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import ecore
from ecore import Field, ReplayBuffer

# The keys are out of order, so that a dict which was read as a tuple would show.
AGENTS = {1: Field(), 0: Field((2,))}


def seen(time):
    return {0: np.full(2, time, "float32"), 1: np.float32(-time)}


def team(**options):
    return ReplayBuffer(10, obs=AGENTS, action={0: Field(), 1: Field()}, **options)


def test_they_go_through_batches_fields_and_files(tmp_path):
    buffer = team(extras={np.int64(7): Field()}, index=ecore.KnnIndex("obs.0"))
    buffer.add(seen(1), {0: 5, 1: 6}, 0, seen(2), False, extras={7: 1})
    buffer.extend([seen(2)], [{0: 7, 1: 8}], [0], [seen(3)], False, extras={7: [2]})
    buffer.save(tmp_path / "team")
    for one in (buffer, ecore.load(tmp_path / "team"), pickle.loads(pickle.dumps(buffer))):
        batch = one.get(one.handles())
        np.testing.assert_equal(batch["obs"], {0: [[1, 1], [2, 2]], 1: [-1, -2]})
        np.testing.assert_equal(batch["action"], {0: [5, 7], 1: [6, 8]})
        np.testing.assert_equal(batch["extras"], {7: [1, 2]})
        part = one.get(one.handles(), fields=["next_obs.1"])
        np.testing.assert_equal(part, {"next_obs": {1: [-2, -3]}})
        assert one.nearest([2, 2], 1)[1] == one.handles()[1]


def test_a_writer_takes_them():
    buffer = team()
    with buffer.writer() as writer:
        writer.add(seen(1), {0: 5, 1: 6}, 0, seen(2), False)
    np.testing.assert_equal(buffer.get(buffer.handles())["next_obs"], {0: [[2, 2]], 1: [-2]})


class Team(Env):
    observation_space = spaces.Dict({0: spaces.Box(0, 9, (2,)), 1: spaces.Box(-9, 0, ())})
    action_space = spaces.Dict({0: spaces.Discrete(2), 1: spaces.Discrete(3)})

    def reset(self, **options):
        self.time = 0
        return seen(0), {}

    def step(self, action):
        self.time += 1
        return seen(self.time), 1.0, self.time == 2, False, {}


def test_for_env_and_final_observations_take_them():
    envs = SyncVectorEnv([Team] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    buffer = ReplayBuffer.for_env(envs, 10)
    obs, _ = envs.reset()
    for _ in range(3):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = next_obs
    assert buffer.get(buffer.handles())["next_obs"][1].tolist() == [-1, -1, -2, -2, -1, -1]


def test_the_advice_to_leave_one_out_can_be_followed():
    env = Team()
    env.observation_space = spaces.Dict({0: spaces.Tuple([spaces.Space()]), 1: spaces.Discrete(2)})
    with pytest.raises(TypeError, match=r"pass obs=\{0: None\}"):
        ReplayBuffer.for_env(env, 10)
    assert ReplayBuffer.for_env(env, 10, obs={0: None}).obs_spec[0] is None


def test_a_reused_array_is_noticed_in_any_mapping():
    class Observation(dict):
        pass

    buffer, shared = team(), np.zeros(2, "float32")

    def step():
        shared[:] += 1
        obs, next_obs = (Observation({0: shared, 1: 0.0}) for _ in range(2))
        buffer.add(obs, {0: 0, 1: 0}, 0, next_obs, False)

    step()
    with pytest.raises(ValueError, match=r"obs\[0\]"):
        step()


def test_keys_that_would_share_a_dotted_name_are_refused():
    with pytest.raises(ValueError, match="the keys 0 and '0'"):
        team(extras={0: Field(), "0": Field()})
