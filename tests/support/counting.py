"""A Gymnasium environment whose steps show whether they really happened, and loops over it."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Shows 100 * episode + time, so a step is real exactly if next_obs is obs + 1."""

    observation_space = gym.spaces.Box(0, 1e6, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5, pay=1.0):
        self.length, self.pay, self.shown = length, pay, -1

    def reset(self, *, seed=None, options=None):
        self.shown = (self.shown // 100 + 1) * 100
        return np.float32([self.shown]), {}

    def step(self, action):
        self.shown += 1
        return np.float32([self.shown]), self.pay, False, self.shown % 100 == self.length, {}


def counters(mode="NextStep", copy=True, **options):
    return gym.vector.SyncVectorEnv([lambda: Counter(**options)] * 2, copy, autoreset_mode=mode)


def play(envs, count, keep=lambda obs: obs):
    """The manual's loop: yields the six arguments of `add`, and the step's info."""
    obs, action = keep(envs.reset(seed=0)[0]), np.zeros(envs.num_envs, int)
    for _ in range(count):
        next_obs, reward, terminated, truncated, info = envs.step(action)
        yield (obs, action, reward, next_obs, terminated, truncated), info
        obs = keep(next_obs)


def fill(target, envs, count):
    for step, info in play(envs, count):
        target.add(*step, info=info)


def rollout(envs, count):
    return [np.stack(column) for column in zip(*(s for s, _ in play(envs, count)), strict=True)]


def assert_all_real(buffer, count=None):
    steps = buffer.get(buffer.handles(), n_step=1)
    assert len(buffer) == count if count else len(buffer) > 0
    np.testing.assert_array_equal(steps["next_obs"], steps["obs"] + 1)
