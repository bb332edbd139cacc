"""Small environments and random steps for the Stable-Baselines3 tests."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (3,))
TORQUE = spaces.Box(-1, 1, (2,))


def tiny(**options):
    """An algorithm's options, fresh each time because SB3 writes into `policy_kwargs`."""
    sizes = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 8, "buffer_size": 200}
    return {**sizes, "device": "cpu", "seed": 0, **options}


class Noise(gym.Env):
    """Random observations and rewards, in episodes that terminate or run out of time."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUE):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        reward, terminated = 3 * self.np_random.normal(), self.np_random.random() < 0.15
        return self.observation_space.sample(), reward, terminated, self.age == 6, {}


class Tee:
    """Stands in for an algorithm's buffer, and gives every step to several."""

    def __init__(self, *buffers):
        self.buffers = buffers

    def add(self, *step):
        for buffer in self.buffers:
            buffer.add(*step)


def every_row(buffer, env=None):
    """Each stored row several times, from environments that depend on the buffer's size alone."""
    np.random.seed(0)  # noqa: NPY002
    return buffer._get_samples(np.arange(buffer.size()).repeat(8), env)


def assert_same_samples(ours, theirs):
    assert type(ours) is type(theirs)
    for name, expected in theirs._asdict().items():
        tolerance = 2e-6 if name in ("rewards", "discounts") else 0
        torch.testing.assert_close(getattr(ours, name), expected, rtol=tolerance, atol=tolerance)
