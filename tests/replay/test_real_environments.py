"""Vector environments store exactly the transitions that their members give one by one.

Actions are a function of the observation, so a member plays the same game however it is driven.
"""

import functools
import itertools
import zlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import ecore

KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
ENV_EXTRA = {"env": ecore.Field((), "int64")}


def policy(obs, num_actions):
    return zlib.crc32(np.ascontiguousarray(obs)) % num_actions


def assert_stored(buffer, references, at_least):
    """Each environment's steps open its reference run, and are linked within episodes."""
    stored = buffer.get(buffer.handles())
    pairs = buffer.get(buffer.handles(), n_step=2)
    for env, reference in enumerate(references):
        rows = stored["extras"]["env"] == env
        steps = list(itertools.islice(reference, rows.sum()))
        assert len(steps) >= at_least
        for key, column in zip(KEYS, zip(*steps, strict=True), strict=True):
            np.testing.assert_array_equal(stored[key][rows], column, err_msg=key)
        ended = (stored["terminated"] | stored["truncated"])[rows]
        assert ended.sum() >= 3
        np.testing.assert_array_equal(pairs["steps"][rows][:-1], np.where(ended, 1, 2)[:-1])
    assert buffer.num_cuts == 0


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=18)


def stacked_cartpole():
    return gym.wrappers.FrameStackObservation(cartpole(), 3)


def alone(env, seed):
    obs, _ = env.reset(seed=seed)
    while True:
        action = policy(obs, 2)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, next_obs, terminated, truncated
        obs = env.reset()[0] if terminated or truncated else next_obs


def play_gymnasium(envs, buffer, calls):
    obs, _ = envs.reset(seed=0)
    extras = {"env": np.arange(envs.num_envs)}
    for _ in range(calls):
        action = np.array([policy(row, 2) for row in obs])
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info, extras=extras)
        obs, ended = next_obs, terminated | truncated
        if buffer.autoreset == "disabled" and ended.any():
            obs, _ = envs.reset(options={"reset_mask": ended})
    envs.close()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cartpole, {}),
        (stacked_cartpole, {"obs": ecore.Frames((3, 4), "float32", stack=3, compress=True)}),
    ],
    ids=["field", "frames"],
)
def test_gymnasium_vector_environments(mode, make, options):
    envs = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    buffer = ecore.ReplayBuffer.for_env(envs, 1000, extras=ENV_EXTRA, **options)
    play_gymnasium(envs, buffer, 150)
    assert_stored(buffer, [alone(make(), seed) for seed in range(3)], at_least=135)
    stored = buffer.get(buffer.handles())
    assert stored["terminated"].any()
    assert stored["truncated"].any()


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasium_environments_in_subprocesses(mode):
    envs = gym.vector.AsyncVectorEnv([cartpole] * 2, autoreset_mode=mode)
    buffer = ecore.ReplayBuffer.for_env(envs, 1000, extras=ENV_EXTRA)
    play_gymnasium(envs, buffer, 80)
    assert_stored(buffer, [alone(cartpole(), seed) for seed in range(2)], at_least=70)


def test_one_environment_in_an_autoreset_wrapper():
    env = gym.wrappers.Autoreset(cartpole())
    buffer = ecore.ReplayBuffer.for_env(gym.Wrapper(env), 1000, extras=ENV_EXTRA)
    obs, _ = env.reset(seed=0)
    for _ in range(100):
        action = policy(obs, 2)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, extras={"env": 0})
        obs = next_obs
    assert_stored(buffer, [alone(cartpole(), 0)], at_least=90)


def test_final_observations_of_dict_and_tuple_spaces():
    def make():
        env = gym.make("Blackjack-v1")
        space = gym.spaces.Dict(hand=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda hand: {"hand": hand}, space)

    envs, single = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep"), make()
    buffer = ecore.ReplayBuffer.for_env(envs, 100)
    obs, _ = envs.reset(seed=0)
    single.reset(seed=0)
    for _ in range(30):
        next_obs, reward, terminated, truncated, info = envs.step([1, 1])
        handles = buffer.add(obs, [1, 1], reward, next_obs, terminated, truncated, info=info)
        expected, _, ended, _, _ = single.step(1)
        np.testing.assert_equal(buffer.get(handles[0])["next_obs"], expected)
        obs = next_obs
        if ended:
            single.reset()


def breakout(num_envs, lives, **options):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", num_envs, num_threads=1, **{lives: True}, **options)


def breakout_alone(lives, seed):
    env = breakout(1, lives)
    obs, _ = env.reset(seed=seed)
    while True:
        action = policy(obs, 4)
        next_obs, reward, terminated, truncated, _ = env.step(np.array([action]))
        if next_obs[0, -2].any():  # only a reset pads the stack with zeros this far
            yield obs[0], action, reward[0], next_obs[0], terminated[0], truncated[0]
        obs = next_obs


@functools.cache
def reference_run(lives, seed):
    """Played once: each tee of this iterator starts from the beginning."""
    return itertools.tee(breakout_alone(lives, seed), 1)[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("lives", "mode", "batch_size"),
    [
        ("life_loss_info", "NextStep", 2),
        ("life_loss_info", "SameStep", 2),
        ("life_loss_info", "NextStep", 1),
        ("life_loss_info", "SameStep", 1),
        ("episodic_life", "NextStep", 2),
    ],
)
def test_ale_vector_environments(lives, mode, batch_size):
    envs = breakout(2, lives, autoreset_mode=mode, batch_size=batch_size)
    buffer = ecore.ReplayBuffer.for_env(envs, 2000, extras=ENV_EXTRA)
    assert buffer.obs_spec.compress
    obs, info = envs.reset(seed=0)
    last_obs, last_action = np.zeros((2, *obs.shape[1:]), np.uint8), np.zeros(2, np.int64)
    calls = np.zeros(2, int)  # 0 until an environment's first observation has come
    calls[info["env_id"]] = 1
    while calls.min() < (220 if lives == "life_loss_info" else 110):
        ids = info["env_id"]
        last_obs[ids], last_action[ids] = obs, [policy(row, 4) for row in obs]
        envs.send(last_action[ids])
        obs, reward, terminated, truncated, info = envs.recv()
        ids = info["env_id"]
        if calls[ids].all():
            step = last_obs[ids], last_action[ids], reward, obs, terminated, truncated
            buffer.add(*step, info=info, env_ids=ids, extras={"env": ids})
        calls[ids] += 1
    references = [itertools.tee(reference_run(lives, seed))[1] for seed in range(2)]
    assert_stored(buffer, references, at_least=0.9 * calls.min())
    openings = ~buffer.get(buffer.handles())["obs"][:, -2].any(axis=(1, 2))
    assert openings.sum() > 2, "no game ended"


class EpisodicLife(gym.Wrapper):
    """Ends an episode at each lost life, and then resets by one idle step of the same game."""

    game_over, lives = True, 0

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.game_over, lost = terminated or truncated, info["lives"] < self.lives
        self.lives = info["lives"]
        return obs, reward, terminated or lost, truncated, info

    def reset(self, **options):
        obs, *_, info = self.env.reset(**options) if self.game_over else self.env.step(0)
        self.lives = info["lives"]
        return obs, info


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasium_resets_at_a_lost_life_though_the_frame_number_goes_on(mode):
    def make():
        firing = gym.make("ale_py:ALE/Breakout-v5", obs_type="ram")
        return EpisodicLife(gym.wrappers.TransformAction(firing, lambda _: 1, firing.action_space))

    envs = gym.vector.SyncVectorEnv([make], autoreset_mode=mode)
    buffer = ecore.ReplayBuffer.for_env(envs, 200, extras=ENV_EXTRA)
    play_gymnasium(envs, buffer, 150)
    assert_stored(buffer, [alone(make(), 0)], at_least=140)
