"""A loop that stores wrong steps is warned once, of the real cause. A correct one never is."""

import contextlib
import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@contextlib.contextmanager
def warns_once(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [(words in str(one.message), one.filename) for one in caught] == [(True, __file__)]


def vector(name="CartPole-v1", count=2, **options):
    return gym.vector.SyncVectorEnv([lambda: gym.make(name)] * count, **options)


def play(envs, steps, *, seed=0, keep=lambda obs: obs):
    """The manual's loop, as the arguments of each `add`."""
    envs.action_space.seed(seed)
    obs = keep(envs.reset(seed=seed)[0])
    for _ in range(steps):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        yield (obs, action, reward, next_obs, terminated, truncated), info
        obs = keep(next_obs)


def fill(buffer, steps):
    for step, info in steps:
        buffer.add(*step, info=info)


@pytest.mark.parametrize(
    "options", [{}, {"obs": Field(4, "float64")}, {"n_step": 3, "gamma": 0.9}], ids=str
)
@pytest.mark.parametrize("count", [1, 40])
def test_an_environment_that_reuses_its_array_is_warned_of(options, count):
    envs = vector(count=count, copy=False)
    buffer = ReplayBuffer.for_env(envs, 1000, **options)
    with warns_once("Copy each observation"):
        for step, info in play(envs, 60):
            buffer.add(*step, info=info)
            buffer.sample(1)
    fill(ReplayBuffer.for_env(envs, 1000, **options), play(envs, 60, keep=copy.deepcopy))


def test_views_of_a_reused_array_are_warned_of_for_each_environment_alone():
    buffer = ReplayBuffer(100, obs=Field(2), action=Field(), num_envs=3)
    shared = np.zeros((3, 2))
    with warns_once("obs and next_obs are the same memory"):
        for _ in range(5):
            shared += 1
            for env in range(3):
                buffer.add(shared[env], 0, 0, shared[env], False, env_ids=env)


@pytest.mark.parametrize("reused", ["dict", "leaf", "list"])
def test_the_reused_part_of_a_dict_is_named(reused):
    buffer = ReplayBuffer(100, obs={"goal": Field(1), "arm": Field(1)}, action=Field())
    goal, arm = np.ones(1), [0] if reused == "list" else np.zeros(1)
    obs = {"goal": goal, "arm": arm}
    with warns_once("obs['arm'] and next_obs['arm']"):
        for step in range(5):
            arm[0] = step
            next_obs = obs if reused == "dict" else dict(obs)
            if reused == "dict":
                next_obs["arm"] = arm.copy()
            buffer.add(obs, 0, 0, next_obs, False)
            obs = next_obs


@pytest.mark.heavy
def test_a_reused_tensor_is_warned_of():
    shared = pytest.importorskip("torch").zeros(2, 3)
    buffer = ReplayBuffer(100, obs=Field(3), action=Field(), num_envs=2)
    with warns_once("same memory"):
        for _ in range(5):
            buffer.add(shared.add_(1), 0, [0, 0], shared[:], False)


def test_a_reused_array_is_noticed_after_a_long_still_start():
    buffer, shared = ReplayBuffer(9, obs=Field(1), action=Field()), np.zeros(1, np.float32)
    with warns_once("same memory"):
        for step in range(700):
            shared[0] = max(step - 400, 0)
            buffer.add(shared, 0, 0, shared, False)


def test_a_state_that_stays_the_same_is_no_alias():
    buffer = ReplayBuffer(100, obs={"cell": Field(2), "goal": Field(2)}, action=Field())
    random, cells, goal = np.random.default_rng(0), list(np.eye(2)), np.zeros(2)
    for episode in range(60):
        goal[:] = episode  # It is rewritten only at a reset, of which the buffer is not told.
        obs = {"cell": cells[0], "goal": goal}
        for _ in range(4):
            next_obs = obs if random.random() < 0.6 else obs | {"cell": cells[random.integers(2)]}
            buffer.add(obs, 0, 0, next_obs, False)
            obs = next_obs
    assert len(buffer) == 100


def test_one_array_may_stand_for_both_where_nothing_is_lost():
    buffer, context = ReplayBuffer(100, obs=Field(2), action=Field()), np.zeros(2, np.float32)
    for step in range(10):
        context[:] = step
        buffer.add(context, 0, 1, context, True)
    for step in range(10):
        context[:] = step
        buffer.add(context, 0, 1, context, False)
        buffer.end_episodes()
    for step in range(10):
        fresh = np.full(2, step, np.float32)
        buffer.add(fresh, 0, 1, fresh, False)
    assert len(buffer) == 30


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
@pytest.mark.parametrize(
    "options",
    [{}, {"admission": ecore.WholeEpisodes()}, {"demonstrations": ecore.Demonstrations()}],
)
def test_resuming_on_fresh_environments_needs_end_episodes(name, options):
    def envs():
        return gym.vector.SyncVectorEnv([lambda: gym.make(name, max_episode_steps=4)] * 2)

    saved = ReplayBuffer.for_env(envs(), 100, **options)
    fill(saved, play(envs(), 4))
    careless, careful = (pickle.loads(pickle.dumps(saved)) for _ in range(2))
    with warns_once("Call end_episodes()"):
        fill(careless, play(envs(), 4, seed=5))
        fill(careless, play(envs(), 4, seed=7))
    careful.end_episodes()
    fill(careful, play(envs(), 3, seed=5))
    assert len(careful) + careful.num_waiting == 8 + 6


def test_a_reset_row_is_checked_against_stored_frames():
    frames = ecore.Frames((2, 64), stack=2, compress=True)
    buffer = ReplayBuffer(9, obs=frames, action=Field(), autoreset="next_step")
    screens = np.arange(6, dtype=np.uint8).repeat(128).reshape(6, 2, 64)
    for step in range(3):
        buffer.add(screens[step], 0, 0, screens[step + 1], step != 1)
    with warns_once("end_episodes"):
        buffer.add(screens[4], 0, 0, screens[5], False)


@pytest.mark.parametrize(
    "options", [{}, {"admission": ecore.WholeEpisodes(admit=lambda e: len(e["reward"]) % 2 == 0)}]
)
def test_reset_rows_with_a_bonus_are_still_reset_rows(options):
    envs = gym.wrappers.vector.TransformReward(vector(), lambda reward: reward + 1)
    buffer = ReplayBuffer.for_env(envs, 1000, **options)
    fill(buffer, play(envs, 200))
    assert set(buffer.get(buffer.handles())["reward"]) == {2}


def test_a_same_step_environment_under_next_step_is_warned_of():
    envs = vector(autoreset_mode="SameStep")
    with warns_once("use autoreset='same_step'"):
        fill(ReplayBuffer.for_env(envs, 1000, autoreset="next_step"), play(envs, 100))


def rollout(envs, steps):
    rows = [step for step, _ in play(envs, steps)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("chunk", [1, 50])
def test_a_raw_rollout_in_extend_is_warned_of(chunk):
    envs = vector()
    buffer, columns = ReplayBuffer.for_env(envs, 1000), rollout(envs, 100)
    with warns_once("has been given reset rows"):
        for start in range(0, 100, chunk):
            buffer.extend(*(column[start : start + chunk] for column in columns))
    assert len(buffer) == 200


def test_a_raw_same_step_rollout_in_extend_is_warned_of():
    envs = vector("Pendulum-v1", 5, autoreset_mode="SameStep")
    with warns_once("has been given reset observations"):
        ReplayBuffer.for_env(envs, 2000).extend(*rollout(envs, 201))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_a_cleaned_rollout_is_not(name):
    envs = vector(name, 1)
    source, target = ReplayBuffer.for_env(envs, 1000), ReplayBuffer.for_env(envs, 1000)
    fill(source, play(envs, 300))
    steps = source.get(source.handles())
    keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    target.extend(*(steps[key][:, None] for key in keys))
    assert len(target) == len(source) < 300


def episodes(env, policy, count):
    """Clean episodes, each as the arguments of one `extend`."""
    for _ in range(count):
        rows, obs, has_ended = [], env.reset()[0], False
        while not has_ended:
            action = policy(len(rows))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs, has_ended = next_obs, terminated or truncated
        yield [np.array(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
@pytest.mark.parametrize("per_call", [1, 2, 60])
@pytest.mark.parametrize("policy", ["random", "stays", "paces"])
def test_clean_episodes_that_end_where_the_next_one_starts_are_not(policy, per_call, autoreset):
    if policy == "random":
        env = gym.make("CliffWalking-v1", max_episode_steps=50)
    else:
        env = gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=10)
    random, left, right = np.random.default_rng(0), 0, 2
    policies = {
        "random": lambda step: int(random.integers(4)),
        "stays": lambda step: left,
        "paces": lambda step: (right, left)[step % 2],
    }
    buffer = ReplayBuffer.for_env(env, 5000, autoreset=autoreset)
    played = list(episodes(env, policies[policy], 60))
    for start in range(0, 60, per_call):
        buffer.extend(*map(np.concatenate, zip(*played[start : start + per_call], strict=True)))
    assert len(buffer) == sum(len(episode[0]) for episode in played)


@pytest.mark.parametrize("share_rewarded", [0, 0.05, 0.5, 1])
def test_offline_data_whose_next_obs_is_the_following_obs_is_not(share_rewarded):
    for seed in range(50):
        random = np.random.default_rng(seed)
        obs, terminated = random.random((301, 2)), np.arange(300) % 30 == 29
        reward = 1.0 * (terminated | (random.random(300) < share_rewarded))
        buffer = ReplayBuffer(300, obs=Field(2), action=Field(), autoreset="next_step")
        buffer.extend(obs[:-1], np.zeros(300), reward, obs[1:], terminated)
        assert len(buffer) == 300
