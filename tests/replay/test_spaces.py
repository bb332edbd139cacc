"""Gymnasium's spaces and environments, read as a buffer's options."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from ecore import Field, Frames, ReplayBuffer


class Holder(gym.Env):
    def __init__(self, observation_space):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(3)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(-9, 9, (), np.int16),
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiBinary([2, 3]),
        image(12, 12, 3),
        spaces.Tuple([spaces.Discrete(2), spaces.Dict(eye=image(2, 9, 9), arm=spaces.Box(0, 1))]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_s_samples_come_back_exactly(space):
    space.seed(0)
    direct = ReplayBuffer(4, obs=space, action=space)
    for_env = ReplayBuffer.for_env(Holder(space), 4, action=space)
    for buffer in (direct, for_env):
        step = {key: space.sample() for key in ("obs", "action", "next_obs")}
        stored = buffer.get(buffer.add(**step, reward=0.0, terminated=False))
        for key, value in step.items():
            np.testing.assert_equal(stored[key], value)
            if space.dtype is not None:
                assert stored[key].dtype == space.dtype


@pytest.mark.parametrize(
    ("shape", "stack", "axis"),
    [
        ((4, 84, 84), 4, 0),
        ((84, 84, 4), 4, 2),
        ((9, 84, 84), 3, 0),
        ((84, 84, 12), 4, 2),
        ((4, 84, 84, 3), 4, 0),
        ((210, 160, 3), 1, 0),
        ((84, 84), 1, 0),
    ],
)
def test_images_become_compressed_frames(shape, stack, axis):
    buffer = ReplayBuffer.for_env(Holder(image(*shape)), 10)
    assert buffer.obs_spec == Frames(shape, stack=stack, axis=axis, compress=True)
    assert repr(buffer.obs_spec) in repr(buffer)


@pytest.mark.parametrize("space", [image(128), image(3, 3), spaces.Box(0, 1, (4, 84, 84))])
def test_what_is_no_uint8_image_stays_a_field(space):
    assert ReplayBuffer.for_env(Holder(space), 10).obs_spec == Field(space.shape, space.dtype)


def test_obs_overrides_a_dict_space_by_key():
    env = Holder(spaces.Dict(left=image(4, 9, 9), right=image(4, 9, 9)))
    plain = Field((4, 9, 9), "uint8")
    buffer = ReplayBuffer.for_env(env, 10, obs={"left": plain})
    assert buffer.obs_spec == {"left": plain, "right": Frames((4, 9, 9), stack=4, compress=True)}
    with pytest.raises(ValueError, match="middle"):
        ReplayBuffer.for_env(env, 10, obs={"middle": plain})


def test_the_autoreset_attribute_wins_over_shared_metadata():
    envs = gym.vector.SyncVectorEnv([lambda: Holder(image(3))] * 2, autoreset_mode="SameStep")
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    buffer = ReplayBuffer.for_env(gym.vector.VectorWrapper(envs), 10)
    assert (buffer.num_envs, buffer.autoreset) == (2, "same_step")
    assert ReplayBuffer.for_env(envs, 10, autoreset=None).autoreset is None


def test_an_unknown_autoreset_mode_is_asked_for():
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    assert ReplayBuffer.for_env(envs, 10).autoreset == "next_step"
    envs.metadata = {}
    with pytest.raises(ValueError, match="pass autoreset="):
        ReplayBuffer.for_env(envs, 10)


def test_a_space_of_an_unknown_kind_is_refused():
    space = spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)])
    with pytest.raises(TypeError, match="must be a Box"):
        ReplayBuffer.for_env(Holder(spaces.Dict(inner=space)), 10)


def test_what_is_no_environment_is_refused():
    with pytest.raises(TypeError, match="env must be"):
        ReplayBuffer.for_env("CartPole-v1", 10)
