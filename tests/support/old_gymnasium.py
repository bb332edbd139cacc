"""Fills buffers from whichever Gymnasium is on the path, checks them, and prints its version."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

from ecore import ReplayBuffer


class Counter(gym.Env):
    observation_space = gym.spaces.Dict(age=gym.spaces.Box(0, 9, (1,)))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return {"age": np.float32([0])}, {}

    def step(self, action):
        self.age += 1
        return {"age": np.float32([self.age])}, 1.0, self.age == 3, False, {}


def check(env, mode, stored):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer = ReplayBuffer.for_env(env, 100)
    obs = env.reset()[0]
    for _ in range(12):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = next_obs
    steps = buffer.get(buffer.handles())
    assert (buffer.autoreset, len(buffer)) == (mode, stored)
    assert (steps["next_obs"]["age"] == steps["obs"]["age"] + 1).all()
    env.close()


class Unchanged(gym.ObservationWrapper):
    def observation(self, obs):
        return obs


def envs():
    return gym.vector.SyncVectorEnv([Counter] * 2)


if __name__ == "__main__":
    warnings.filterwarnings("error", category=RuntimeWarning)
    if gym.__version__.startswith("0."):
        check(envs(), "same_step", 24)
        check(gym.vector.AsyncVectorEnv([Counter] * 2), "same_step", 24)
        check(gym.vector.VectorEnvWrapper(envs()), "same_step", 24)
        check(gym.Wrapper(gym.wrappers.VectorListInfo(envs())), "same_step", 24)
        check(gym.wrappers.RecordEpisodeStatistics(envs()), "same_step", 24)
        check(gym.Wrapper(gym.wrappers.AutoResetWrapper(Counter())), "same_step", 12)
        check(gym.wrappers.AutoResetWrapper(Unchanged(Counter())), "same_step", 12)
        with pytest.raises(ValueError, match="Unchanged changes"):
            ReplayBuffer.for_env(Unchanged(gym.wrappers.AutoResetWrapper(Counter())), 9)
    else:
        wrappers = gym.wrappers.vector
        check(envs(), "next_step", 18)
        check(gym.vector.AsyncVectorEnv([Counter] * 2), "next_step", 18)
        check(wrappers.RecordEpisodeStatistics(envs()), "next_step", 18)
        check(wrappers.DictInfoToList(envs()), "next_step", 18)
        check(wrappers.FilterObservation(envs(), ["age"]), "next_step", 18)
        check(gym.Wrapper(gym.wrappers.Autoreset(Counter())), "next_step", 9)
    print(gym.__version__)
