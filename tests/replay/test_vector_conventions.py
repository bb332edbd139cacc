"""Vector environments as they exist: old Gymnasium, ManiSkill and Isaac Lab, behind wrappers.

The two simulators need a GPU, so the classes here follow the interfaces in their source.
"""

import os
import subprocess
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ecore import Field, ReplayBuffer

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["0.29.1", "1.0.0"])
def test_an_old_gymnasium_is_read_rightly(version):
    folder = Path(os.environ.get("ECORE_OLD_GYMNASIUM", "missing"), version)
    if not folder.is_dir():
        assert "ECORE_OLD_GYMNASIUM" not in os.environ
        pytest.skip("needs old versions of Gymnasium, which `make test` installs")
    paths = [folder.absolute(), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.old_gymnasium"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout.strip()) == (0, version), result.stderr


class Batched(gym.Env):
    """A gym.Env that is a batch. Environment e counts from 100 e, and times out at e + 2."""

    num_envs = 3
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 999, (1,)))
    single_action_space = spaces.Box(-1, 1, (2,))
    observation_space = batch_space(single_observation_space, 3)
    action_space = batch_space(single_action_space, 3)

    def __init__(self, array=np.asarray):
        self.array, self.ages = array, np.zeros(3)

    def look(self):
        return {"policy": self.array((100 * np.arange(3) + self.ages)[:, None].astype("f4"))}

    def reset(self, *, seed=None, options=None):
        self.ages[(options or {}).get("env_idx", ...)] = 0
        return self.look(), {}

    def step(self, action):
        self.ages += 1
        outcome = np.ones(3), np.zeros(3, bool), self.ages == np.arange(3) + 2
        return self.look(), *map(self.array, outcome), {}


class ManiSkillTask(Batched):
    __module__ = "mani_skill.envs.sapien_env"


class ManiSkillVectorEnv(gym.vector.VectorEnv):
    def __init__(self, env, auto_reset=True):
        self._env, self.auto_reset, self.num_envs = env, auto_reset, env.num_envs
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(env, name))
            setattr(self, f"single_{name}", getattr(env, f"single_{name}"))

    unwrapped = property(lambda self: self._env)

    def reset(self, *, seed=None, options=None):
        return self._env.reset()

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        if truncated.any():
            info = {"final_observation": obs, "_final_observation": truncated}
            obs = self._env.reset(options={"env_idx": np.asarray(truncated)})[0]
        return obs, reward, terminated, truncated, info


class IsaacLabEnv(Batched):
    is_vector_env = True

    def __init__(self, array=np.asarray, compute_final_obs=True):
        super().__init__(array)
        self.cfg, self.extras = types.SimpleNamespace(compute_final_obs=compute_final_obs), {}

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        if truncated.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = obs  # It stays there in the steps that follow.
            obs = self.reset(options={"env_idx": np.asarray(truncated)})[0]
        return obs, reward, terminated, truncated, self.extras


class NewerIsaacLabEnv(IsaacLabEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012


def collect(env, **options):
    buffer, obs = ReplayBuffer.for_env(env, 100, **options), env.reset()[0]
    for _ in range(9):
        action = np.zeros((3, 2))
        next_obs, reward, terminated, truncated, info = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = next_obs
    return buffer.get(buffer.handles())


@pytest.mark.parametrize(
    "build",
    [
        lambda array: ManiSkillVectorEnv(ManiSkillTask(array)),
        lambda array: gym.vector.VectorWrapper(ManiSkillVectorEnv(ManiSkillTask(array))),
        IsaacLabEnv,
        lambda array: gym.wrappers.OrderEnforcing(IsaacLabEnv(array)),
        lambda array: gym.Wrapper(gym.wrappers.OrderEnforcing(NewerIsaacLabEnv(array))),
    ],
)
@pytest.mark.parametrize(
    "library",
    ["numpy", *(pytest.param(n, marks=pytest.mark.heavy) for n in ("torch", "jax.numpy"))],
)
def test_a_simulator_s_steps_have_their_true_successors(build, library):
    steps = collect(build(pytest.importorskip(library).asarray))
    assert (len(steps["reward"]), steps["truncated"].sum()) == (27, 9)
    assert (steps["next_obs"]["policy"] == steps["obs"]["policy"] + 1).all()


def test_maniskill_without_autoreset_stores_every_row():
    for env in (gym.Wrapper(ManiSkillTask()), ManiSkillVectorEnv(ManiSkillTask(), False)):
        buffer = ReplayBuffer.for_env(env, 9)
        assert (buffer.num_envs, buffer.autoreset) == (3, "disabled")


def test_isaac_lab_without_final_observations_is_told_what_to_do():
    with pytest.raises(ValueError, match=r"cfg.compute_final_obs = True.*autoreset='disabled'"):
        collect(IsaacLabEnv(compute_final_obs=False))
    assert len(collect(IsaacLabEnv(compute_final_obs=False), autoreset="disabled")["reward"]) == 27


def test_a_wrapper_s_own_space_wins_over_the_single_space_inside():
    wrapped = gym.Wrapper(IsaacLabEnv())
    wrapped.observation_space = spaces.Box(0, 1, (3, 5))
    assert ReplayBuffer.for_env(gym.Wrapper(wrapped), 9).obs_spec == Field(5)


@pytest.mark.filterwarnings("ignore:.*don't match as expected")
@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-9, 9, (4,)), Field(4)),
        (spaces.Box(-9, 9, (4, 4)), Field(4)),
        (spaces.Box(-9, 9, (4, 2)), Field(2)),
        (
            spaces.Dict(all=spaces.Box(-9, 9, (4,)), half=spaces.Box(-9, 9, (2,))),
            {"all": Field(4), "half": Field(2)},
        ),
    ],
)
def test_a_width_that_equals_the_number_of_environments_is_no_batch_axis(space, expected):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 4)
    wrapped = gym.wrappers.vector.TransformObservation(envs, lambda obs: obs, space)
    assert ReplayBuffer.for_env(wrapped, 9).obs_spec == expected


def test_a_wrapper_may_take_the_axis_off_a_batch_of_one():
    task = ManiSkillTask()
    task.num_envs, wrapped = 1, gym.Wrapper(task)
    wrapped.observation_space = task.single_observation_space
    wrapped.action_space = task.single_action_space
    assert ReplayBuffer.for_env(wrapped, 9).num_envs is None


def test_a_wrapper_that_misses_the_final_observations_is_refused():
    env = gym.wrappers.TransformObservation(IsaacLabEnv(), lambda obs: obs, None)
    with pytest.raises(ValueError, match=r"TransformObservation changes .* not the final"):
        ReplayBuffer.for_env(env, 9)


def test_a_dense_final_observation_is_converted_once_and_never_indexed():
    class Dense:
        dtype, conversions = np.float32, 0

        def __len__(self):
            return 4096

        def __array__(self, dtype=None, copy=None):
            self.conversions += 1
            return np.arange(4096.0)

    buffer = ReplayBuffer(4096, obs=Field(), action=Field(), num_envs=4096, autoreset="same_step")
    final, zeros = Dense(), np.zeros(4096)
    handles = buffer.add(zeros, 0, zeros, zeros + 1, True, False, info={"final_obs": final})
    assert (buffer.get(handles)["next_obs"] == np.arange(4096)).all()
    assert final.conversions == 1


@pytest.mark.parametrize(
    "info",
    [
        {"final_obs": (np.array([np.nan, 7]), np.array([[0, 0], [8, 9]]))},
        {"final_observation": (None, (7, [8, 9])), "_final_observation": [False, True]},
        [{}, {"terminal_observation": (7, [8, 9])}],
    ],
)
def test_only_the_final_observations_of_rows_that_ended_count(info):
    obs = (Field((), "uint8"), Field(2))
    buffer = ReplayBuffer(9, obs=obs, action=Field(), num_envs=2, autoreset="same_step")
    shown = ([1, 1], np.ones((2, 2)))
    handles = buffer.add(shown, 0, [0, 0], shown, [False, True], False, info=info)
    np.testing.assert_equal(buffer.get(handles)["next_obs"], ([1, 7], [[1, 1], [8, 9]]))


def test_a_final_observation_that_its_mask_denies_is_missing():
    buffer = ReplayBuffer(9, obs=Field(), action=Field(), num_envs=2, autoreset="same_step")
    info = {"final_obs": np.zeros(2), "_final_obs": np.array([True, False])}
    with pytest.raises(ValueError, match="environment 1, but it is missing"):
        buffer.add([0, 0], 0, [0, 0], [1, 1], True, False, info=info)


@pytest.mark.parametrize("ids", [[2], [0, 2], [2, 0], [2, 1, 0]])
@pytest.mark.parametrize("finals", [np.array([None, None, 7]), np.array([0, 0, 7])])
def test_the_mask_follows_env_ids(ids, finals):
    buffer = ReplayBuffer(9, obs=Field(), action=Field(), num_envs=3, autoreset="same_step")
    ended, ones = np.array([False, False, True]), np.ones(len(ids))
    info = {"final_obs": finals[ids], "_final_obs": ended[ids]}
    handles = buffer.add(ones, 0, ones, ones, ended[ids], False, info=info, env_ids=ids)
    assert buffer.get(handles)["next_obs"].tolist() == np.array([1, 1, 7])[ids].tolist()
    info["_final_obs"] = np.zeros_like(info["_final_obs"])
    with pytest.raises(ValueError, match="environment 2, but it is missing"):
        buffer.add(ones, 0, ones, ones, ended[ids], False, info=info, env_ids=ids)
