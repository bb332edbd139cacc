"""Steps move between an SB3 model, SB3's own buffers and datasets, each in its right forms."""

import copy
import pickle

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")
pytest.importorskip("minari")

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import ecore
from ecore.integrations.minari import from_minari, to_minari
from ecore.integrations.sb3 import ReplayBuffer
from tests.support.replay_model import same, stack
from tests.support.sb3_model import VECTOR, Noise, assert_same_samples, every_row, tiny

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None"),
]

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
CHOICE, LOPSIDED = spaces.Discrete(3), spaces.Box(1, 9, (2, 2))
KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


@pytest.fixture(autouse=True)
def _datasets_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Recorded(gym.Wrapper):
    """Keeps what the environment really gave and took."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        step = self.obs, action, np.float32(reward), obs, terminated, truncated and not terminated
        self.steps.append(copy.deepcopy(dict(zip(KEYS, step, strict=True))))
        self.obs = obs
        return obs, reward, terminated, truncated, info


def noise(n_envs=1, obs=VECTOR, action=LOPSIDED):
    return DummyVecEnv([lambda: Recorded(Noise(copy.deepcopy(obs), action))] * n_envs)


def build(env, kind=ReplayBuffer, buffer_options=None, **options):
    algorithm = DQN if env.action_space == CHOICE else SAC
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    buffer = {"replay_buffer_class": kind, "replay_buffer_kwargs": buffer_options}
    return algorithm(policy, env, **tiny(train_freq=1, **buffer, **options))


def stored(buffer):
    return buffer.get(buffer.handles(), n_step=1, fields=KEYS)


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (VECTOR, LOPSIDED),
        (IMAGE, CHOICE),
        (spaces.Box(0, 255, (3, 36, 40), np.uint8), CHOICE),
        (spaces.Discrete(5), spaces.Box(0, 8, (2,), np.int64)),
        (spaces.Dict(camera=IMAGE, mode=CHOICE, switches=spaces.MultiBinary(2)), LOPSIDED),
    ],
)
def test_a_dataset_has_what_the_environment_did_and_fills_a_model_alike(obs, action, timeouts):
    env, options = noise(1, obs, action), {"handle_timeout_termination": timeouts}
    original = build(env, buffer_options=options).learn(30).replay_buffer
    dataset = to_minari(original, "run-v0")
    assert dataset.observation_space == obs
    steps, expected = stored(from_minari(dataset)), stack(env.envs[0].steps)
    np.testing.assert_allclose(steps.pop("action"), expected.pop("action"), atol=1e-6)
    expected["truncated"][-1] = not expected["terminated"][-1]
    assert same(steps, expected)

    model = build(noise(1, obs, action), buffer_options=options, learning_starts=0)
    model.replay_buffer.extend_from(from_minari(dataset))
    again, first = stored(model.replay_buffer.memory), stored(original.memory)
    np.testing.assert_allclose(again.pop("action"), first.pop("action"), atol=1e-6)
    assert same(again, first | {"truncated": expected["truncated"]})
    assert model.learn(2)._n_updates == 2


def test_pendulums_torques_go_out_unscaled_by_every_route(tmp_path):
    env = Recorded(gym.make("Pendulum-v1"))
    model = build(VecNormalize(DummyVecEnv([lambda: env])), learning_starts=5).learn(8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = SAC.load(tmp_path / "model")
    loaded.load_replay_buffer(tmp_path / "buffer")
    buffer, expected = model.replay_buffer, stack(env.steps)
    routes = buffer, buffer.memory, pickle.loads(pickle.dumps(buffer)), loaded.replay_buffer
    for number, route in enumerate(routes):
        episode = to_minari(route, f"pendulum-v{number}", env="Pendulum-v1")[0]
        assert same(episode.actions, expected["action"])
        assert same(episode.rewards, expected["reward"])
        assert same(episode.observations[:-1], expected["obs"])


def test_stacked_frames_go_out_as_stacked_and_are_found_again():
    def stacked():
        return build(VecFrameStack(noise(2, IMAGE, CHOICE), 2))

    original, buffer = stacked().learn(20).replay_buffer, stacked().replay_buffer
    dataset = to_minari(original, "stacks-v0")
    assert dataset.observation_space.shape == (36, 40, 6)
    buffer.extend_from(from_minari(dataset))
    assert buffer.memory.obs_spec == original.memory.obs_spec


def test_a_buffer_that_no_algorithm_has_used_does_not_guess_at_its_actions():
    model = build(noise())
    buffer = ReplayBuffer(20, VECTOR, LOPSIDED, "cpu")
    dataset = from_minari(to_minari(build(noise()).learn(5).replay_buffer, "run-v0"))
    for call in (lambda: buffer.extend_from(dataset), lambda: to_minari(buffer, "run-v1")):
        with pytest.raises(ValueError, match="cannot tell whether its actions are scaled"):
            call()
    model.replay_buffer = buffer
    model.learn(5)
    assert to_minari(buffer, "run-v1")[0].actions.min() >= 1


@pytest.mark.parametrize(("n_envs", "rows"), [(1, 13), (2, 20), (3, 47)])
def test_sb3s_own_steps_gain_the_adapters_windows(n_envs, rows, monkeypatch):
    monkeypatch.setattr("ecore.integrations.sb3._sources._STRETCH_BYTES", 100)
    options = {"buffer_size": 20 * n_envs, "learning_starts": 999}
    source, expected = (
        build(noise(n_envs), None, n_steps=n, **options).learn(rows * n_envs).replay_buffer
        for n in (1, 3)
    )
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        getattr(expected, name)[:] = np.roll(getattr(expected, name), -rows * source.full, axis=0)
    expected.pos *= not expected.full
    buffer = build(
        noise(n_envs), ReplayBuffer, {"n_steps": 3, "gamma": 0.99}, **options
    ).replay_buffer
    buffer.extend_from(source)
    assert_same_samples(every_row(buffer), every_row(expected))


def runs(memory):
    return sorted(run["reward"].tolist() for run in memory.iter_episodes())


@pytest.mark.parametrize("kind", ["own", "adapter", "memory"])
@pytest.mark.parametrize("n_envs", [1, 3, 4])
def test_steps_move_to_another_number_of_environments_and_collection_goes_on(kind, n_envs):
    own, adapter = (build(noise(2), k).learn(22).replay_buffer for k in (None, ReplayBuffer))
    model = build(noise(n_envs), buffer_size=36)
    buffer = model.replay_buffer
    buffer.extend_from({"own": own, "adapter": adapter, "memory": adapter.memory}[kind])
    assert runs(buffer.memory) == runs(adapter.memory)
    assert set(buffer.actions[: buffer.pos].ravel()) == set(own.actions[:11].ravel())
    assert set(every_row(buffer).rewards.ravel().tolist()) <= set(own.rewards[:11].ravel().tolist())
    for _ in range(16):
        model.learn(n_envs, reset_num_timesteps=False)
        latest = [env.steps[-1]["reward"] for env in model.env.envs]
        assert buffer.rewards[buffer.pos - 1].tolist() == latest
        visible = buffer.rewards[: buffer.size()].ravel()
        assert set(visible) == set(stored(buffer.memory)["reward"])


class Ring(gym.Env):
    """Starts anywhere on a ring and pays nothing, so resets often look like steps that go on."""

    action_space = CHOICE

    def __init__(self, size):
        self.observation_space, self.lengths = spaces.Discrete(size), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(self.observation_space.n)
        self.lengths.append(0)
        return self.place, {}

    def step(self, action):
        self.place = (self.place + 1) % self.observation_space.n
        self.lengths[-1] += 1
        return self.place, 0.0, self.np_random.random() < 0.1, self.lengths[-1] == 4, {}


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(("size", "n_envs"), [(1, 2), (30, 1), (30, 2)])
def test_many_short_runs_are_not_refused_and_keep_their_episodes_apart(size, n_envs, n_steps):
    def rings(kind=ReplayBuffer, options=None):
        env = DummyVecEnv([lambda: Ring(size)] * n_envs)
        return build(env, kind, options, buffer_size=999, learning_starts=999)

    model, own = rings(options={"n_steps": n_steps}), rings(None)
    for turn in range(60):
        for one in (model, own):
            one.learn(3 * n_envs, reset_num_timesteps=turn % 5 > 0)
    lengths = sorted(length for env in model.env.envs for length in env.lengths if length)
    dataset = to_minari(model.replay_buffer, "ring-v0")
    assert sorted(map(len, dataset)) == lengths

    offline = from_minari(dataset, n_step=3, gamma=0.9, num_envs=2)
    assert sorted(offline.episodes()["length"]) == lengths
    for source in (offline, model.replay_buffer, own.replay_buffer):
        buffer = rings(options={"n_steps": 3}).replay_buffer
        buffer.extend_from(source)
        assert len(buffer.memory) == sum(lengths)
        assert len(buffer.sample(4).rewards) == len(offline.sample(4)["reward"]) == 4


def test_a_memory_optimized_source_loses_only_the_row_that_sb3_has_overwritten():
    options = {"buffer_options": {"handle_timeout_termination": False}, "buffer_size": 20}
    env = noise()
    source = build(env, None, optimize_memory_usage=True, **options).learn(33).replay_buffer
    buffer = build(noise()).replay_buffer
    buffer.extend_from(source)
    steps, expected = stored(buffer.memory), stack(env.envs[0].steps[-19:])
    assert same(steps["obs"], expected["obs"])
    goes_on = ~steps["terminated"]
    assert same(steps["next_obs"][goes_on], expected["next_obs"][goes_on])


def dataset(obs=(3,), action=(2, 2), last=1.0, **options):
    buffer = ecore.ReplayBuffer(4, obs=ecore.Field(obs), action=ecore.Field(action), **options)
    for value in (1.0, last):
        reward = np.zeros(options["reward"].shape if "reward" in options else ())
        buffer.add(np.zeros(obs), np.full(action, value), reward, np.ones(obs), True)
    return buffer


def test_an_action_that_is_out_of_bounds_by_rounding_becomes_the_bound():
    buffer = build(noise(action=LOPSIDED)).replay_buffer
    buffer.extend_from(dataset(last=np.nextafter(np.float32(9), 10)))
    assert buffer.actions[:2, 0, 0].tolist() == [-1, 1]


def with_unscaled_actions():
    source = build(noise(2), None).learn(8).replay_buffer
    source.actions[3, 1] = 5
    return source


def with_a_bad_reward():
    source = build(noise(2), None).learn(8).replay_buffer
    source.rewards[3, 1] = np.nan
    return source


@pytest.mark.parametrize(
    ("action", "source", "message"),
    [
        (LOPSIDED, lambda: dataset(obs=(4,)), r"obs must have .* \(3,\), got \(4,\)"),
        (LOPSIDED, lambda: dataset(action=(1,)), r"actions must have the shape \(2, 2\)"),
        (LOPSIDED, lambda: dataset(durations=True), "durations"),
        (LOPSIDED, lambda: dataset(reward=ecore.Field(2)), "one reward a step"),
        (LOPSIDED, lambda: dataset(last=9.001), r"(?s)must be in Box.*9\.001.*clip"),
        (LOPSIDED, lambda: dataset(last=0.999), "actions must be in Box"),
        (LOPSIDED, lambda: dataset(last=np.nan), "actions must be in Box"),
        (LOPSIDED, with_unscaled_actions, r"must be scaled to \[-1, 1\]"),
        (CHOICE, lambda: dataset(action=(), last=3), "actions must be in Discrete"),
        (CHOICE, lambda: dataset(action=(), last=0.5), "action"),
        (LOPSIDED, with_a_bad_reward, "reward must be finite"),
        (spaces.Box(0, 9, (2, 2)), with_a_bad_reward, "action space must be"),
        (LOPSIDED, list, "source must be a replay buffer"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_and_nothing_changes(action, source, message):
    buffer = build(noise(action=action)).learn(3).replay_buffer
    before = stored(buffer.memory), np.array(buffer.dones)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend_from(source())
    assert same((stored(buffer.memory), np.array(buffer.dones)), before)
    with pytest.raises(AttributeError, match="call extend_from"):
        buffer.memory = dataset()
