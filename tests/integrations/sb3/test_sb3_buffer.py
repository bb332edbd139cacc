"""The buffer against Stable-Baselines3's own, fed by its own collection loop."""

import copy

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import gymnasium as gym
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import ecore
from ecore.integrations.sb3 import ReplayBuffer
from tests.support.sb3_model import (
    TORQUE,
    VECTOR,
    Noise,
    Tee,
    assert_same_samples,
    every_row,
    tiny,
)

pytestmark = pytest.mark.heavy

CHOICE = spaces.Discrete(3)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


MIXED = spaces.Dict(camera=image(1, 36, 36), joints=VECTOR, mode=spaces.Discrete(4))


def noise(n_envs=1, obs=VECTOR, action=TORQUE):
    return DummyVecEnv([lambda: Noise(copy.deepcopy(obs), action)] * n_envs)


def build(algorithm, env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(policy, env, **tiny(**options))


def collect(env, rows, stock_class=buffers.ReplayBuffer, *, obs=None, **options):
    """Our buffer and SB3's, of 20 rows each, after the same steps."""
    algorithm = DQN if isinstance(env.action_space, spaces.Discrete) else TD3
    model = build(algorithm, env, learning_starts=10**6, train_freq=1)
    arguments = (20 * env.num_envs, model.observation_space, env.action_space, "cpu", env.num_envs)
    pair = ReplayBuffer(*arguments, obs=obs, **options), stock_class(*arguments, **options)
    model.replay_buffer = Tee(*pair)
    model.learn(rows * env.num_envs)
    return pair


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("n_envs", "rows"), [(1, 13), (1, 20), (3, 47)])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_transitions_and_targets_equal_sb3s(n_steps, n_envs, rows, normalize, timeouts):
    env = VecNormalize(noise(n_envs), clip_reward=0.5) if normalize else noise(n_envs)
    options = {"n_steps": 3, "gamma": 0.9} if n_steps == 3 else {}
    stock_class = buffers.NStepReplayBuffer if options else buffers.ReplayBuffer
    ours, stock = collect(env, rows, stock_class, handle_timeout_termination=timeouts, **options)
    assert (ours.pos, ours.full, ours.size()) == (stock.pos, stock.full, stock.size())
    normalizer = env if normalize else None
    assert_same_samples(every_row(ours, normalizer), every_row(stock, normalizer))
    if n_envs == 3:
        assert stock.dones.sum() > stock.timeouts.sum() >= timeouts


@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (spaces.Discrete(5), CHOICE),
        (spaces.MultiDiscrete([3, 4]), CHOICE),
        (spaces.MultiBinary(4), CHOICE),
        (spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-1, 1, (2, 2), np.float64)),
        (image(36, 36, 3), CHOICE),
    ],
)
@pytest.mark.parametrize("n_envs", [1, 2])
def test_each_kind_of_space_gives_sb3s_shapes_and_dtypes(obs, action, n_envs):
    ours, stock = collect(noise(n_envs, obs, action), 25)
    assert_same_samples(every_row(ours), every_row(stock))


@pytest.mark.parametrize("normalize", [False, True])
def test_dict_observations_equal_sb3s(normalize):
    env = noise(2, MIXED)
    env = VecNormalize(env, norm_obs_keys=["joints"]) if normalize else env
    ours, stock = collect(env, 25, buffers.DictReplayBuffer)
    normalizer = env if normalize else None
    assert_same_samples(every_row(ours, normalizer), every_row(stock, normalizer))


def test_sample_draws_every_stored_transition_and_no_other():
    ours, stock = collect(noise(2), 25, buffers.NStepReplayBuffer, n_steps=3, gamma=0.9)
    drawn, expected = (
        torch.hstack(list(buffer.sample(2000))).unique(dim=0) for buffer in (ours, stock)
    )
    assert len(drawn) == 40
    torch.testing.assert_close(drawn, expected)


@pytest.mark.parametrize(
    ("frame", "count", "order", "stack", "axis"),
    [
        ((36, 36, 1), 4, None, 4, 0),
        ((36, 36, 1), 9, None, 9, 0),
        ((36, 36, 3), 1, None, 1, 0),
        ((36, 36, 3), 2, None, 2, 0),
        ((36, 36, 4), 3, None, 3, 0),
        ((3, 36, 36), 4, None, 4, 0),
        ((12, 10), 4, "last", 4, 1),
        ((12, 10), 3, "first", 3, 0),
    ],
)
def test_the_stacking_is_read_from_the_first_step(frame, count, order, stack, axis):
    ours, stock = collect(VecFrameStack(noise(2, image(*frame), CHOICE), count, order), 25)
    assert ours.memory.obs_spec == ecore.Frames(
        ours.obs_shape, stack=stack, axis=axis, compress=True
    )
    assert_same_samples(every_row(ours), every_row(stock))


def test_a_blank_first_step_keeps_the_likeliest_stacking():
    buffer = ReplayBuffer(10, image(4, 36, 36), CHOICE)
    blank = np.zeros((1, 4, 36, 36), np.uint8)
    buffer.add(blank, blank, [0], [0.0], [False], [{}])
    assert (buffer.memory.obs_spec.stack, buffer.memory.obs_spec.axis) == (4, 0)


def test_a_declared_observation_is_kept_and_the_other_keys_are_still_found():
    space = spaces.Dict(left=image(36, 36, 3), right=image(36, 36, 3))
    plain = ecore.Frames((6, 36, 36), stack=3)
    env = VecFrameStack(noise(1, space), 2)
    ours, stock = collect(env, 25, buffers.DictReplayBuffer, obs={"left": plain})
    found = ecore.Frames((6, 36, 36), stack=2, compress=True)
    assert ours.memory.obs_spec == {"left": plain, "right": found}
    assert_same_samples(every_row(ours), every_row(stock))


@pytest.mark.parametrize(("algorithm", "action"), [(DQN, CHOICE), (SAC, TORQUE), (TD3, TORQUE)])
def test_algorithms_train_save_and_resume(algorithm, action, tmp_path):
    def env():
        return VecNormalize(
            noise(2, spaces.Dict(joints=VECTOR, mode=CHOICE), action), norm_obs_keys=["joints"]
        )

    options = {
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99},
    }
    model = build(algorithm, env(), learning_starts=16, **options).learn(32)
    assert model._n_updates > 0
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    resumed = algorithm.load(tmp_path / "model", env())
    resumed.load_replay_buffer(tmp_path / "buffer")
    model.set_random_seed(1)
    expected = model.replay_buffer.sample(16)
    resumed.set_random_seed(1)
    assert_same_samples(resumed.replay_buffer.sample(16), expected)
    resumed.learn(16, reset_num_timesteps=False)
    assert len(resumed.replay_buffer.memory) == 48
    assert resumed._n_updates > model._n_updates


def test_saved_frames_come_back_on_the_loading_models_device(tmp_path):
    env = VecFrameStack(noise(1, image(36, 36, 3), CHOICE), 2)
    model = build(DQN, env, replay_buffer_class=ReplayBuffer).learn(12)
    before = every_row(model.replay_buffer)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same_samples(every_row(model.replay_buffer), before)
    model.device = torch.device("meta")
    model.load_replay_buffer(tmp_path / "buffer")
    assert all(part.is_meta for part in model.replay_buffer.sample(2)[:5])


def test_the_algorithms_seed_fixes_the_draws():
    def draws(seed):
        model = build(TD3, noise(), replay_buffer_class=ReplayBuffer, seed=seed).learn(30)
        return model.replay_buffer.sample_weighted(20).handles.tolist()

    assert draws(1) == draws(1) != draws(2)


def test_a_second_learn_does_not_join_its_episode_to_the_firsts():
    options = tiny(replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99})
    model = TD3("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, **options)
    memory = model.learn(2).learn(4).replay_buffer.memory
    assert memory.get(memory.handles())["steps"].tolist() == [2, 1, 3, 3, 2, 1]


def test_reset_forgets_every_step():
    ours, _ = collect(noise(2), 25)
    ours.reset()
    assert (ours.size(), len(ours.memory)) == (0, 0)


@pytest.mark.parametrize("shape", [(1, 4, 36, 35), (1, 4, 36, 36)])
def test_a_refused_step_changes_nothing(shape):
    buffer = ReplayBuffer(10, image(4, 36, 36), CHOICE)
    memory = buffer.memory
    obs, next_obs = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    reward = np.nan if shape[-1] == 36 else 0.0
    with pytest.raises(ValueError, match="reward" if shape[-1] == 36 else "obs"):
        buffer.add(obs, next_obs, [0], [reward], [False], [{}])
    assert buffer.memory is memory
    assert (buffer.size(), len(memory)) == (0, 0)


@pytest.mark.filterwarnings("ignore:`n_steps")
@pytest.mark.parametrize(
    ("options", "buffer_options", "message"),
    [
        ({"n_steps": 3}, {"n_steps": 5, "gamma": 0.99}, "n_steps=3"),
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.99}, "gamma.*0.9, got 0.99"),
        ({}, {"sampler": ecore.Prioritized()}, "sampler.*PrioritizedDQN"),
        ({}, {"sampler": "prioritized"}, "sampler"),
        ({}, {"n_sampled_goal": 4}, "n_sampled_goal"),
        ({}, {"obs": ecore.Field(4)}, r"obs.*\(3,\)"),
        ({}, {"obs": {"a": ecore.Field(3)}}, "obs"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, buffer_options, message):
    options = {
        **options,
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": buffer_options,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        build(TD3, noise(), **options)


@pytest.mark.filterwarnings("ignore:`n_steps")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_the_algorithms_n_steps_and_gamma_reach_the_buffer(options):
    ours = build(TD3, noise(), gamma=0.5, replay_buffer_class=ReplayBuffer, **options).learn(20)
    stock = build(TD3, noise(), gamma=0.5, n_steps=3).learn(20)
    assert_same_samples(every_row(ours.replay_buffer), every_row(stock.replay_buffer))
    with pytest.raises(ValueError, match="needs gamma too"):
        ReplayBuffer(9, VECTOR, TORQUE, n_steps=3)


def test_an_index_searches_the_steps_even_if_the_first_add_replaces_the_memory():
    space = spaces.Dict(camera=image(6, 36, 36), joints=spaces.Box(-9, 9, (2,)))
    index = ecore.KnnIndex("obs.joints", backend="kdtree")
    buffer = ReplayBuffer(3, space, spaces.Box(0, 3, (1,), np.int64), "cpu", index=index)
    guessed = buffer.memory
    for t in range(5):
        obs = {"camera": np.zeros((1, 6, 36, 36), np.uint8), "joints": np.array([[t, 0.0]])}
        buffer.add(obs, obs, np.array([[0.5]]), np.array([t]), np.array([True]), [{}])
    assert buffer.memory is not guessed
    for memory in buffer.memory, copy.deepcopy(buffer).memory:
        distances, handles = memory.nearest([0, 0], 2)
        assert distances.tolist() == [[4, 9]]
        assert memory.get(handles)["reward"].tolist() == [[2, 3]]


@pytest.mark.parametrize("infos", [{"final_info": [None, None]}, {}, None, []])
def test_infos_may_be_anything_where_sb3_would_not_read_them(infos):
    buffer = ReplayBuffer(4, VECTOR, spaces.Discrete(2), n_envs=2, handle_timeout_termination=False)
    step = np.zeros((2, 3)), np.ones((2, 3)), [0, 1], [0, 0], [True, False]
    buffer.add(*step, infos)
    assert buffer.memory.get(buffer.memory.handles())["terminated"].tolist() == [True, False]
    buffer.handle_timeout_termination = True
    with pytest.raises(ValueError, match="infos must be a list of 2 dicts"):
        buffer.add(*step, infos)


@pytest.mark.parametrize("timeouts", [True, False])
def test_a_time_limit_without_done_ends_the_window_as_in_sb3(timeouts):
    options = {"n_steps": 3, "gamma": 0.9, "handle_timeout_termination": timeouts}
    pair = [
        kind(9, VECTOR, TORQUE, "cpu", **options)
        for kind in (ReplayBuffer, buffers.NStepReplayBuffer)
    ]
    for t in range(6):
        step = np.full((1, 3), t), np.full((1, 3), t + 1), np.zeros((1, 2)), np.ones(1)
        Tee(*pair).add(*step, np.zeros(1), [{"TimeLimit.truncated": t == 1}])
    assert_same_samples(*map(every_row, pair))


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(("obs", "action"), [(VECTOR, TORQUE), (MIXED, CHOICE)])
@pytest.mark.parametrize(("rows", "timeouts"), [(0, True), (13, False), (20, True), (47, True)])
def test_the_public_arrays_equal_sb3s(rows, timeouts, obs, action, n_envs):
    kind = buffers.DictReplayBuffer if obs is MIXED else buffers.ReplayBuffer
    pair = collect(noise(n_envs, obs, action), rows, kind, handle_timeout_termination=timeouts)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        ours, theirs = (getattr(one, name) for one in pair)
        for key in theirs if isinstance(theirs, dict) else [...]:
            np.testing.assert_array_equal(ours[key], theirs[key], strict=True)


def test_an_array_is_indexed_and_computed_with_as_numpys_is():
    ours, theirs = (one.observations for one in collect(noise(2), 27))
    rows, at = np.array([[3, -1], [3, 0]]), np.s_
    keys = [4, -1, at[2:9:3], at[::-1, 1], at[5:5], rows, (rows, [0, 1]), at[rows, :, 2], [], ()]
    keys += [at[..., 0], at[None], theirs > 0, theirs[:, 0, 0] > 0, (1, 1, 1), at[1, :, [0, 2]]]
    for key in keys:
        np.testing.assert_array_equal(ours[key], theirs[key], strict=True)
    for use in (np.array, list, np.sum, copy.deepcopy, lambda a: 1 - a * a[0], lambda a: a.T):
        np.testing.assert_array_equal(use(ours), use(theirs), strict=True)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(ours, name) == getattr(theirs, name)
    for mine in (np.array(ours), ours.copy(), ours[:3].copy(), ours[[0]], ours[:3] + 1):
        mine[0] = 7
        mine += 1
    with pytest.raises(IndexError, match="row 20 is out of bounds"):
        ours[20]


def test_an_index_reads_only_the_rows_that_it_names():
    buffer = ReplayBuffer(10**6, image(16, 256, 256), CHOICE)  # The whole would take a terabyte.
    frames = np.full((1, 16, 256, 256), 7, np.uint8)
    buffer.add(frames, frames, [0], [0], [False], [{}])
    assert buffer.observations[:2].mean(axis=(1, 2, 3, 4)).tolist() == [7, 0]


@pytest.mark.parametrize(
    "write",
    [
        "buffer.rewards[0] = 1",
        "buffer.rewards[0] += 1",
        "buffer.rewards[0][0] = 1",
        "buffer.rewards[[0, 1], 0] *= 2",
        "buffer.rewards /= 2",
        "buffer.rewards = np.ones((20, 1))",
        "np.add.at(buffer.rewards, 0, 1)",
        "np.clip(buffer.rewards, -1, 1, out=buffer.rewards[:])",
        "buffer.dones[buffer.pos - 1] = True",
        "buffer.observations['joints'] = 0",
        "buffer.observations['joints'][0] = 0",
    ],
)
def test_a_write_to_an_array_is_refused_with_the_way_to_do_it(write):
    buffer, stock = collect(noise(1, MIXED), 5, buffers.DictReplayBuffer)
    with pytest.raises((ValueError, AttributeError), match="set_rewards"):
        exec(write, {"buffer": buffer, "np": np})
    assert_same_samples(every_row(buffer), every_row(stock))


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("steps", [3, 4])
def test_under_optimize_memory_usage_a_second_learn_ends_the_episodes(steps, timeouts):
    class Still(gym.Env):
        """Its reset cannot be seen in its observations."""

        observation_space, action_space = VECTOR, TORQUE

        def reset(self, **options):
            return np.zeros(3, np.float32), {}

        def step(self, action):
            return np.zeros(3, np.float32), 0.0, False, False, {}

    options = {"n_steps": 3, "gamma": 0.99, "handle_timeout_termination": timeouts}
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options}
    model = build(TD3, DummyVecEnv([Still] * 2), optimize_memory_usage=True, buffer_size=8, **ours)
    model.learn(2 * steps)
    with pytest.warns(UserWarning, match="The last trajectory"):
        buffer = model.learn(4).replay_buffer
    assert buffer.memory.episodes()["length"].tolist() == [2] * 4
    assert buffer.dones[steps - 1].tolist() == buffer.timeouts[steps - 1].tolist() == [1, 1]
    assert buffer.dones.sum() == 2
    assert not every_row(buffer).dones.any()
    with pytest.raises(ValueError, match="read-only"):
        buffer.dones[buffer.pos] = True


def test_a_subclass_that_builds_its_own_samples_is_asked_for_them():
    class Doubling(ReplayBuffer):
        def _get_samples(self, rows, env=None):
            doubled = self.to_torch(2 * self.rewards[rows])
            return super()._get_samples(rows, env)._replace(rewards=doubled)

    buffer = build(TD3, noise(), replay_buffer_class=Doubling).learn(1).replay_buffer
    assert buffer.sample(1).rewards.item() == 2 * buffer.rewards[0, 0] != 0
    with pytest.raises(ValueError, match="Doubling overrides _get_samples"):
        Doubling(9, VECTOR, TORQUE, sampler=ecore.Prioritized())


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Sequence(VECTOR)], ids=["text", "set"])
def test_a_space_of_any_length_is_refused_by_name(space):
    with pytest.raises(TypeError, match=f"obs.* is a {type(space).__name__} space"):
        ReplayBuffer(10, spaces.Dict(part=space), TORQUE)
