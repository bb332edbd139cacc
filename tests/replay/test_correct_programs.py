"""Seeded loops over real Gymnasium environments store exactly what those environments did."""

import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest

from ecore import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
GAMES = ("CartPole-v1", "MountainCar-v0", "FrozenLake-v1", "CliffWalking-v1")


class Recorded(gym.Wrapper):
    """Lists every step that its environment really takes."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log = log

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        *outcome, info = super().step(action)
        next_obs, reward, terminated, truncated = outcome
        self.log.append((self.obs, action, reward, next_obs, terminated, truncated))
        self.obs = next_obs
        return *outcome, info


class Program:
    def __init__(self, seed, mode):
        self.random, self.mode = np.random.default_rng(seed), mode
        self.game, self.limit = self.pick(*GAMES), self.pick(1, 2, 7, 30)
        self.rewards, self.is_blind = self.pick("as is", "zero", "sparse"), self.chance(0.2)
        self.bonus = self.pick(0, 0, 1)
        self.logs = [[] for _ in range(self.pick(1, 3))]
        self.envs = self.new_envs()
        options = self.pick({}, {"n_step": 3, "gamma": 0.9})
        self.buffer = ReplayBuffer.for_env(self.envs, 1000, **options)
        self.uses_writer = self.chance(0.3)
        self.target = self.buffer.writer() if self.uses_writer else self.buffer
        self.chunk = self.pick(0, 0, 5) if mode == "NextStep" else 0
        self.unsent, self.just_reset = [], False
        self.obs = self.envs.reset(seed=seed)[0]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def new_env(self, log):
        env = gym.make(self.game, max_episode_steps=self.limit)
        if self.rewards != "as is":
            share = 0.1 * (self.rewards == "sparse")
            env = gym.wrappers.TransformReward(env, lambda _: float(self.chance(share)))
        if self.is_blind:
            env = gym.wrappers.TransformObservation(env, lambda obs: 0 * obs, None)
        return Recorded(env, log)

    def new_envs(self):
        makers = [functools.partial(self.new_env, log) for log in self.logs]
        envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=self.mode)
        return gym.wrappers.vector.TransformReward(envs, lambda reward: reward + self.bonus)

    def step(self):
        action = self.random.integers(self.envs.single_action_space.n, size=len(self.logs))
        next_obs, reward, terminated, truncated, info = self.envs.step(action)
        step = self.obs, action, reward, next_obs, terminated, truncated
        if self.chunk and not self.just_reset:
            self.unsent.append(step)
            if len(self.unsent) == self.chunk:
                self.send()
        else:
            self.add(step, info)
        self.obs, self.just_reset = next_obs, False
        if self.mode == "Disabled" and (ended := terminated | truncated).any():
            self.obs = self.envs.reset(options={"reset_mask": ended})[0]

    def add(self, step, info):
        """Only the step after an unannounced reset may be refused, and the remedy must work."""
        try:
            self.target.add(*step, info=info)
        except ValueError as error:
            if not (self.just_reset and "end_episodes()" in str(error)):
                raise
            self.target.end_episodes()
            self.target.add(*step, info=info)

    def send(self):
        if self.unsent:
            self.target.extend(*map(np.stack, zip(*self.unsent, strict=True)))
            self.unsent = []
        if self.uses_writer:
            self.target.flush()

    def restart(self):
        """Resets the environments by hand, or resumes a copy of the buffer on new ones."""
        self.send()
        if not self.uses_writer and self.chance(0.5):
            self.target = self.buffer = pickle.loads(pickle.dumps(self.buffer))
            self.envs = self.new_envs()
        last, self.obs = self.obs, self.envs.reset(seed=int(self.random.integers(2**31)))[0]
        is_unseen = (self.obs == last).reshape(len(last), -1).all(axis=1).any()
        if is_unseen or self.chance(0.3):
            self.target.end_episodes()
        else:
            self.just_reset = True


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("seed", range(40))
def test_what_is_stored_is_what_the_environments_did(seed, mode):
    program = Program(seed, mode)
    for _ in range(120):
        program.step()
        if program.chance(0.05):
            program.restart()
    program.send()
    stored = program.buffer.get(program.buffer.handles(), n_step=1, fields=[*KEYS, "env_id"])
    stored["reward"] -= program.bonus
    for env, log in enumerate(program.logs):
        for key, column in zip(KEYS, zip(*log, strict=True), strict=True):
            np.testing.assert_array_equal(stored[key][stored["env_id"] == env], column, key)
