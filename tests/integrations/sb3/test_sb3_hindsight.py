"""HerReplayBuffer beside SB3's own, and under SB3's and SBX's algorithms."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from ecore.integrations.sb3 import HerReplayBuffer, PrioritizedDQN
from tests.support.allocations import traced_memory
from tests.support.frequencies import assert_frequencies
from tests.support.sb3_model import Tee, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::RuntimeWarning")]

LENGTH = 4


class Walk(gym.Env):
    """Counts up from `start`, so a number names its step. Every other episode terminates."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], spaces.Box(-9, 9999, (1,)))
    )

    def __init__(self, start=0):
        self.place = start

    def observe(self):
        values = {"observation": 2 * self.place, "achieved_goal": self.place, "desired_goal": -1}
        return {key: np.float32([value]) for key, value in values.items()}

    def reset(self, *, seed=None, options=None):
        self.place = self.place // 10 * 10 + 10
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        ended, terminates = self.place % 10 == LENGTH, self.place // 10 % 2 == 0
        info = {"toll": [self.place / 8]}
        return self.observe(), 0.5, ended and terminates, ended and not terminates, info

    def compute_reward(self, achieved, desired, infos):
        tolls = [info.get("toll", [0])[0] for info in infos]
        for info in infos:  # The stored dicts must survive this.
            info["spoilt"] = True
        return (achieved - 3 * desired)[:, 0] - tolls


def walks(count=1):
    return DummyVecEnv([lambda i=i: Walk(1000 * i) for i in range(count)])


def dqn(env, buffer_options=None, algorithm=sb3.DQN, **options):
    ours = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": buffer_options}
    return algorithm("MultiInputPolicy", env, **tiny(**ours, **options))


def both_filled(env, steps, **buffer_options):
    model = dqn(env, buffer_options, learning_starts=10**6, train_freq=1)
    arguments = 200, env.observation_space, env.action_space, env, "cpu", env.num_envs
    buffers = model.replay_buffer, sb3.HerReplayBuffer(*arguments, **buffer_options)
    model.replay_buffer = Tee(*buffers)
    model.learn(steps * env.num_envs)
    return buffers


def rows(samples):
    """Each sample as a tuple of all its numbers."""
    obs, next_obs = (
        [part[key] for key in sorted(part)]
        for part in (samples.observations, samples.next_observations)
    )
    table = torch.hstack([*obs, *next_obs, samples.actions, samples.dones, samples.rewards])
    return list(map(tuple, table.tolist()))


def places_and_goals(buffer, count=2000):
    obs = buffer.sample(count).observations
    return (obs[key].numpy()[:, 0] for key in ("achieved_goal", "desired_goal"))


def layout(samples):
    tensors = [*samples.observations.values(), samples.actions, samples.dones, samples.rewards]
    return type(samples), [(one.dtype, one.shape) for one in tensors], samples.discounts


@pytest.mark.parametrize(
    ("options", "normalized"),
    [
        ({}, False),
        ({"goal_selection_strategy": "Final", "copy_info_dict": True}, False),
        ({"goal_selection_strategy": GoalSelectionStrategy.EPISODE}, True),
        ({"handle_timeout_termination": False, "n_sampled_goal": 1}, True),
    ],
)
def test_it_draws_the_same_set_of_samples_as_sb3s_own(options, normalized):
    env = VecNormalize(walks(2)) if normalized else walks(2)
    ours, theirs = both_filled(env, 2 * LENGTH, **options)
    for name in ("n_sampled_goal", "her_ratio", "goal_selection_strategy", "copy_info_dict", "env"):
        assert getattr(ours, name) == getattr(theirs, name)
    mine, expected = (one.sample(4000, env if normalized else None) for one in (ours, theirs))
    assert layout(mine) == layout(expected)
    assert set(rows(mine)) == set(rows(expected))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_it_draws_sb3s_very_batches_as_episodes_begin_and_are_evicted(strategy, n_envs):
    env, options = make_vec_env(lambda: BitFlippingEnv(3), n_envs, seed=0), {"device": "cpu"}
    options |= {"n_envs": n_envs, "goal_selection_strategy": strategy, "copy_info_dict": True}
    arguments = 10 * n_envs, env.observation_space, env.action_space, env
    buffers = HerReplayBuffer(*arguments, **options), sb3.HerReplayBuffer(*arguments, **options)
    model = dqn(env, learning_starts=10**6, train_freq=1)
    model.replay_buffer = Tee(*buffers)
    model.learn(3 * n_envs)
    for seed in range(30):
        model.learn(n_envs, reset_num_timesteps=False)
        batches = []
        for buffer in buffers:
            set_random_seed(seed)
            batches.append(rows(buffer.sample(33)))
        assert batches[0] == batches[1]


def add_random_steps(buffers, count, chance_to_end, seed=0):
    """Every environment counts its steps, and its episodes end at random."""
    random, envs = np.random.default_rng(seed), buffers[0].n_envs
    for step in range(count):
        places = np.float32(1000 * np.arange(envs)[:, None] + step)
        obs, next_obs = (dict.fromkeys(Walk.observation_space, places + ahead) for ahead in (0, 1))
        done = random.random(envs) < chance_to_end
        for buffer in buffers:
            buffer.add(obs, next_obs, np.zeros(envs, int), np.zeros(envs), done, [{}] * envs)
        yield


def bare(size, n_envs, kind=HerReplayBuffer):
    return kind(size, Walk.observation_space, Walk.action_space, walks(), "cpu", n_envs)


@pytest.mark.parametrize("n_envs", [1, 2, 9])
def test_it_draws_sb3s_very_batches_from_episodes_of_very_different_lengths(n_envs):
    buffers = bare(40 * n_envs, n_envs), bare(40 * n_envs, n_envs, sb3.HerReplayBuffer)
    compared = 0
    for seed, _ in enumerate(add_random_steps(buffers, 130, 0.15)):
        if buffers[1].ep_length.any():
            batches = []
            for buffer in buffers:
                np.random.seed(seed)  # noqa: NPY002
                batches.append(rows(buffer.sample(20)))
            assert batches[0] == batches[1]
            compared += 1
    assert compared > 100


def test_a_draw_does_not_list_the_steps_of_long_open_episodes():
    buffer = bare(200_000, 100)
    list(add_random_steps([buffer], 1, 1))
    list(add_random_steps([buffer], 1000, 0))
    buffer.sample(32)
    with traced_memory() as traced:
        places = buffer.sample(32).observations["observation"]
    assert traced.peak < 100_000
    assert (places % 1000 == 0).all()


def test_episodes_that_lie_across_the_columns_are_drawn_until_they_are_gone():
    source, buffer = bare(100, 1), bare(30, 3)
    list(add_random_steps([source], 23, 0.1))
    buffer.extend_from(source)
    for added, _ in enumerate(add_random_steps([buffer], 7, 0), 1):
        ended = buffer.memory.handles()[: -3 * added]
        drawn = set(buffer.sample_weighted(2000).handles.tolist())
        assert set(ended[1:].tolist()) <= drawn <= set(ended.tolist())


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_both_choose_goals_with_the_same_chances(strategy):
    chances = {(10 + t, -1): 1 for t in range(LENGTH)}
    for t in range(LENGTH):
        goals = range(10 + {"future": t + 1, "final": LENGTH, "episode": 1}[strategy], 11 + LENGTH)
        chances |= {(10 + t, goal): 3 / len(goals) for goal in goals}
    buffers = both_filled(walks(), LENGTH, goal_selection_strategy=strategy, n_sampled_goal=3)
    buffers[0].reseed(0)  # It then draws in its own way.
    for buffer in buffers:
        assert_frequencies(list(zip(*places_and_goals(buffer), strict=True)), chances)


def test_infos_stay_with_their_steps_through_eviction_files_and_copies():
    model = dqn(walks(3), {"copy_info_dict": True}, buffer_size=20, learning_starts=20).learn(100)
    buffer = model.replay_buffer
    twins = [pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)]
    model.learn(30, reset_num_timesteps=False)
    for twin in twins:
        with pytest.raises(RuntimeError, match="call its set_env"):
            twin.sample(50)
        twin.set_env(model.env)
    for one in (buffer, *twins):
        samples = one.sample(300)
        reached, goal = (samples.next_observations[f"{k}_goal"] for k in ("achieved", "desired"))
        expected = torch.where(goal == -1, 0.5, reached - 3 * goal - reached / 8)
        assert torch.equal(samples.rewards, expected)
        assert not any("spoilt" in info for info in one._reward.infos)
    with pytest.raises(ValueError, match="already has an environment"):
        buffer.set_env(model.env)


@pytest.mark.parametrize("copies", [True, False])
def test_its_arrays_equal_sb3s_before_and_after_the_last_episodes_are_cut(copies):
    ours, theirs = both_filled(walks(2), 2 * LENGTH + 2, copy_info_dict=copies)
    for _ in range(2):
        for name in ("dones", "timeouts", "ep_start", "ep_length"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
        tolls = [[info.get("toll") for info in one.infos.ravel()] for one in (ours, theirs)]
        assert tolls[0] == tolls[1]
        assert any(tolls[0]) == copies
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)  # Old garbage may give one.
            ours.truncate_last_trajectory()
            count = len(notices)
            theirs.truncate_last_trajectory()
        assert len(notices) == 2 * count


@pytest.mark.parametrize("n_envs", [2, 3])
def test_extend_from_brings_the_infos_along(n_envs):
    sources = both_filled(walks(2), 2 * LENGTH, copy_info_dict=True)
    for source in sources:
        buffer = dqn(walks(n_envs), {"copy_info_dict": True}).replay_buffer
        buffer.extend_from(source)
        assert set(rows(buffer.sample(4000))) == set(rows(sources[1].sample(4000)))
    for source in both_filled(walks(2), LENGTH):
        with pytest.raises(ValueError, match="source kept no infos"):
            buffer.extend_from(source)


@pytest.mark.parametrize("wide", ["achieved_goal", "desired_goal"])
def test_goals_of_different_dtypes_train_as_in_sb3(wide):
    class Mixed(Walk):
        observation_space = spaces.Dict(
            Walk.observation_space.spaces | {wide: spaces.Box(-9, 9999, (1,), np.float64)}
        )

    ours, theirs = both_filled(DummyVecEnv([Mixed]), 2 * LENGTH)
    mine, expected = ours.sample(2000), theirs.sample(2000)
    assert layout(mine) == layout(expected)
    assert set(rows(mine)) == set(rows(expected))
    for key, array in theirs.observations.items():
        np.testing.assert_array_equal(ours.observations[key], array, strict=True)
    assert dqn(Mixed(), learning_starts=8).learn(16)._n_updates > 0


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("truncate", [True, False])
def test_a_loaded_buffer_ends_its_open_episode_or_goes_on_with_it(truncate, tmp_path):
    model = dqn(walks(), {"goal_selection_strategy": "final"}, train_freq=1).learn(2)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    model.load_replay_buffer(tmp_path / "buffer.pkl", truncate_last_traj=truncate)
    model.learn(2, reset_num_timesteps=False)
    places, goals = places_and_goals(model.replay_buffer)
    assert set(goals[places < 12]) == {-1, 12 if truncate else 14}
    assert not model.replay_buffer.sample(100).dones.any()


def test_a_saved_model_and_buffer_draw_alike_under_one_seed(tmp_path):
    model = dqn(walks(), {"n_sampled_goal": 2}, learning_starts=10).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded = sb3.DQN.load(tmp_path / "model", walks())
    assert type(loaded.replay_buffer) is HerReplayBuffer
    assert loaded.replay_buffer.n_sampled_goal == 2
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    assert loaded.replay_buffer.env is loaded.env

    def draws(each, seed):
        each.set_random_seed(seed)
        return rows(each.replay_buffer.sample(50))

    assert draws(loaded, 1) == draws(model, 1) != draws(model, 2)


def test_n_step_windows_are_relabelled_at_every_step_under_priorities():
    model = dqn(walks(), algorithm=PrioritizedDQN, n_steps=2, gamma=0.5, learning_starts=8)
    buffer = model.learn(5 * LENGTH).replay_buffer
    assert len(set(buffer.memory.get_priorities(buffer.memory.handles()))) > 1
    samples = buffer.sample(200)
    place, goal = (samples.observations[f"{key}_goal"] for key in ("achieved", "desired"))
    first, second = (torch.where(goal == -1, 0.5, place + t - 3 * goal) for t in (1, 2))
    assert torch.equal(samples.rewards, first + 0.5 * second * (place % 10 < LENGTH - 1))


@pytest.mark.parametrize(
    ("algorithm", "env_options"),
    [
        ("DQN", {"discrete_obs_space": True}),
        ("DQN", {"image_obs_space": True, "channel_first": False}),
        ("SAC", {"continuous": True}),
        ("TD3", {"continuous": True}),
        ("sbx.SAC", {"continuous": True}),
    ],
)
def test_algorithms_get_the_rewards_of_their_new_goals(algorithm, env_options):
    library = pytest.importorskip("sbx") if algorithm.startswith("sbx") else sb3
    algorithm = getattr(library, algorithm.removeprefix("sbx."))
    # Compiling SBX's update would take longer than all these tests together.
    starts = 16 if library is sb3 else 100
    model = dqn(BitFlippingEnv(3, **env_options), algorithm=algorithm, learning_starts=starts)
    samples = model.learn(20).replay_buffer.sample(100)
    reached, goal = (samples.next_observations[f"{k}_goal"] for k in ("achieved", "desired"))
    missed = (reached != goal).flatten(1).any(dim=1)
    assert 0 < missed.sum() < 90
    assert torch.equal(samples.rewards[:, 0], -missed.float())


def test_rewards_come_from_an_environment_in_another_process():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of every fork, but these children never use it.
        env = SubprocVecEnv([Walk, lambda: Walk(1000)], start_method="fork")
    try:
        ours, theirs = both_filled(env, LENGTH, copy_info_dict=True)
        assert set(rows(ours.sample(1000))) == set(rows(theirs.sample(1000)))
    finally:
        env.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal_selection_strategy": "past"}, "goal_selection_strategy must"),
        ({"n_sampled_goal": -1}, "n_sampled_goal must"),
        ({"copy_info_dict": "yes"}, "copy_info_dict must"),
        ({"online_sampling": True}, "online_sampling"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dqn(walks(), options)


def test_what_would_be_ignored_is_refused():
    class OwnGoals(HerReplayBuffer):
        def _sample_goals(self, batch_indices, env_indices):
            raise NotImplementedError

    with pytest.raises(TypeError, match="OwnGoals overrides _sample_goals"):
        sb3.DQN("MultiInputPolicy", walks(), replay_buffer_class=OwnGoals)
    with pytest.raises(AttributeError):
        dqn(walks()).replay_buffer.her_ratio = 0.5
    with pytest.raises(ValueError, match="achieved_goal"):
        HerReplayBuffer(10, spaces.Box(0, 1), spaces.Discrete(2), None)


def test_dqn_solves_bit_flipping():
    bits = 4
    model = sb3.DQN(
        "MultiInputPolicy",
        BitFlippingEnv(bits),
        replay_buffer_class=HerReplayBuffer,
        learning_rate=5e-3,
        gamma=0.9,
        batch_size=128,
        train_freq=2,
        target_update_interval=50,
        exploration_fraction=0.5,
        policy_kwargs={"net_arch": [64]},
        device="cpu",
        seed=0,
    ).learn(900)
    env, solved = BitFlippingEnv(bits), 0
    for seed in range(30):
        (obs, _), terminated, truncated = env.reset(seed=seed), False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0])
        solved += terminated
    assert solved >= 27  # Random actions solve about 7.


def test_a_bad_beta_is_refused_without_priorities_too():
    buffer = bare(10, 1)
    list(add_random_steps([buffer], 3, 1))
    with pytest.raises(ValueError, match="beta"):
        buffer.sample_weighted(2, beta=-1)
