"""Whole runs under SB3 and SBX: their seeds, their files, and the options that they drop."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv

import ecore
from ecore.integrations.sb3 import PrioritizedDQN, PrioritizedSAC, ReplayBuffer
from tests.support.sb3_model import TORQUE, VECTOR, Noise, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::RuntimeWarning")]


def env():
    return Noise(VECTOR, spaces.Discrete(3))


def dqn(buffer_options=None, **options):
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": buffer_options}
    return DQN("MlpPolicy", env(), **tiny(**ours, **options))


def draws(model, global_seed=None):
    if global_seed is not None:
        set_random_seed(global_seed)
    return model.replay_buffer.sample(20).rewards.tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A buffer's file, and what its model drew under the global seed 0."""
    model, path = dqn().learn(40), tmp_path_factory.mktemp("sb3") / "buffer.pkl"
    draws(model)
    model.save_replay_buffer(path)
    return path, draws(model, 0)


@pytest.mark.parametrize("space", [VECTOR, spaces.Box(0, 255, (4, 36, 36), np.uint8)])
def test_a_run_on_disk_equals_one_in_memory_and_its_saved_buffer_goes_back_there(space, tmp_path):
    def model(**options):
        ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options}
        return DQN("MlpPolicy", Noise(space, spaces.Discrete(3)), **tiny(**ours))

    expected = draws(model().learn(40), 1)
    on_disk = model(directory=tmp_path / "scratch").learn(40)
    on_disk.save(tmp_path / "model")
    on_disk.save_replay_buffer(tmp_path / "buffer")
    resumed = DQN.load(tmp_path / "model")
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert draws(on_disk, 1) == draws(resumed, 1) == expected
    assert resumed.replay_buffer.memory.directory == str(tmp_path / "scratch")


UNCHANGED_BY_THE_IMPORT = """
import sys, stable_baselines3

def members():
    modules = [one for name, one in sys.modules.items() if name.startswith("stable_baselines3")]
    classes = [one for module in modules for one in vars(module).values() if isinstance(one, type)]
    return {(owner, name): one for owner in modules + classes for name, one in vars(owner).items()}

before = members()
import ecore.integrations.sb3
after = members()
changed = [key for key in before | after if before.get(key) is not after.get(key)]
assert len(before) > 1000 and not changed, changed
"""


def test_importing_the_adapter_changes_nothing_in_sb3():
    subprocess.run([sys.executable, "-c", UNCHANGED_BY_THE_IMPORT], check=True)


def test_sb3s_function_set_random_seed_reaches_the_buffer():
    model = dqn().learn(40)
    assert draws(model, 0) == draws(model, 0) != draws(model)
    assert draws(model, 0) != draws(model, 1)


@pytest.mark.parametrize(
    ("n_envs", "space", "options"),
    [
        (1, VECTOR, {}),
        (3, VECTOR, {"n_steps": 3}),
        (2, spaces.Dict(a=VECTOR, b=spaces.Discrete(4)), {}),
        (2, VECTOR, {"optimize_memory_usage": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_seeded_run_trains_the_same_network_as_on_sb3s_own_buffer(n_envs, space, options):
    class Endless(Noise):  # Under optimize_memory_usage, SB3 loses each final observation.
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    def weights(kind):
        saves_memory = "optimize_memory_usage" in options
        make = Endless if saves_memory else Noise
        envs = DummyVecEnv([lambda: make(copy.deepcopy(space), spaces.Discrete(3))] * n_envs)
        policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
        more = {"handle_timeout_termination": not saves_memory}
        more = {"replay_buffer_class": kind, "replay_buffer_kwargs": more, **options}
        model = DQN(policy, envs, **tiny(buffer_size=30, learning_starts=6, train_freq=1, **more))
        return model.learn(60).q_net.parameters_to_vector()

    np.testing.assert_allclose(weights(ReplayBuffer), weights(None), rtol=0, atol=1e-6)


def test_a_seeded_run_repeats_its_direct_draws_from_the_memory():
    def handles(seed):
        model = dqn(seed=seed, learning_starts=99).learn(40)
        return model.replay_buffer.memory.sample(20)["handle"].tolist()

    assert handles(1) == handles(1) != handles(2)


def test_set_random_seed_reaches_a_loaded_buffer(saved):
    model = dqn()

    def after(seed):
        model.load_replay_buffer(saved[0])
        model.set_random_seed(seed)
        return draws(model)

    assert after(1) == after(1) != after(2)
    model.set_random_seed(1)
    assert draws(model) == after(1)


def test_a_loaded_buffer_follows_the_seed_of_its_new_run(saved):
    def under(seed):
        model = dqn(seed=seed)
        model.load_replay_buffer(saved[0])
        return draws(model)

    assert under(1) == under(1) != under(2)


def test_seeding_anything_else_leaves_the_stream_alone(saved):
    model = dqn()
    model.load_replay_buffer(saved[0])
    set_random_seed(0)
    model.action_space.seed(9)
    assert draws(model) == saved[1]
    first, second = (dqn({"seed": np.random.SeedSequence(3)}).learn(40) for _ in range(2))
    second.set_random_seed(1)
    assert draws(first) == draws(second)


def test_a_wrapper_that_seeds_its_action_space_does_not_rewind_the_stream():
    class Reseeding(gym.Wrapper):
        def reset(self, **options):
            self.action_space.seed(0)
            return super().reset(**options)

    model = DQN("MlpPolicy", Reseeding(env()), **tiny(replay_buffer_class=ReplayBuffer, seed=0))
    model.learn(40)
    first, second = ((model.env.reset(), draws(model))[1] for _ in range(2))
    assert first != second


@pytest.mark.parametrize("seeded", ["by option", "by reseed", "by the memory's reseed"])
def test_a_stream_of_its_own_goes_on_after_loading(seeded, tmp_path):
    model, resumed = dqn({"seed": 5} if seeded == "by option" else None).learn(40), dqn(seed=1)
    if seeded != "by option":
        (model.replay_buffer if seeded == "by reseed" else model.replay_buffer.memory).reseed(5)
    draws(model)
    model.save_replay_buffer(tmp_path / "buffer")
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert draws(resumed, 1) == draws(model, 2)


@pytest.mark.parametrize(
    ("old", "follows"),
    [
        ({"_seed": 123}, False),
        ({"_follows_algorithm": False, "_algorithm_seed": 0}, False),
        ({"_follows_algorithm": True, "_algorithm_seed": 0}, True),
    ],
)
def test_an_older_file_follows_global_seeds_if_it_followed_its_algorithm(old, follows, monkeypatch):
    def as_released(buffer):
        state = vars(buffer) | old
        del state["_follows_global"], state["_options"], state["_resets"]
        return state

    model, resumed = dqn({"seed": 123}).learn(40), dqn()
    monkeypatch.setattr(ReplayBuffer, "__getstate__", as_released)
    resumed.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
    assert vars(resumed.replay_buffer).keys() == vars(model.replay_buffer).keys() - {"_resets"}
    assert (draws(resumed) == draws(model)) != follows
    assert (draws(resumed, 1) == draws(resumed, 1)) == follows


def test_set_random_seed_before_loading_counts_as_the_run_s_seed(saved):
    def after(seed):
        model = dqn()
        model.set_random_seed(seed)
        model.load_replay_buffer(saved[0])
        return draws(model)

    assert after(0) == saved[1] != after(1)


def test_reseed_outlasts_an_earlier_set_random_seed():
    model = dqn().learn(40)
    model.replay_buffer.reseed(5)
    expected = draws(model)
    model.set_random_seed(1)
    model.replay_buffer.reseed(5)
    assert draws(model) == expected


@pytest.mark.parametrize("algorithm", [SAC, TD3, PrioritizedSAC])
def test_an_integer_box_trains_on_its_scaled_actions(algorithm):
    options = tiny(replay_buffer_class=ReplayBuffer, learning_starts=8)
    model = algorithm("MlpPolicy", Noise(VECTOR, spaces.Box(0, 8, (2,), np.int64)), **options)
    actions = model.learn(12).replay_buffer.sample(50).actions
    assert model._n_updates == 4
    assert actions.abs().max() <= 1
    assert (actions != actions.round()).any()


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("changes", "n_steps"), [({}, 3), ({"n_steps": 2}, 2)])
def test_a_plain_n_step_dqn_loads_as_prioritized_with_a_new_gamma(own, changes, n_steps, tmp_path):
    options = {"n_steps": 3, "gamma": 0.99}
    (dqn(options) if own else DQN("MlpPolicy", env(), **tiny(**options))).save(tmp_path / "dqn")
    model = PrioritizedDQN.load(tmp_path / "dqn", env(), gamma=0.5, **changes)
    assert (model.replay_buffer.memory.gamma, model.replay_buffer.n_steps) == (0.5, n_steps)
    model.save(tmp_path / "again")
    assert PrioritizedDQN.load(tmp_path / "again").replay_buffer.gamma == 0.5


def test_the_advice_for_a_new_gamma_works(tmp_path):
    dqn({"n_steps": 3, "gamma": 0.99}).save(tmp_path / "dqn")
    advice = {"n_steps": 3, "gamma": 0.5}
    with pytest.raises(ValueError, match=f"pass replay_buffer_kwargs={advice}"):
        DQN.load(tmp_path / "dqn", gamma=0.5)
    model = DQN.load(tmp_path / "dqn", gamma=0.5, replay_buffer_kwargs=advice)
    assert model.replay_buffer.gamma == 0.5


def test_the_buffers_gamma_serves_an_algorithm_that_was_given_none(tmp_path):
    def discount(model):
        return model.replay_buffer.sample(99).discounts.min().item()

    model = dqn({"n_steps": 3, "gamma": 0.5}).learn(20)
    model.save(tmp_path / "dqn")
    model.save_replay_buffer(tmp_path / "buffer")
    for algorithm in (DQN, PrioritizedDQN):
        loaded = algorithm.load(tmp_path / "dqn", env())
        assert loaded.replay_buffer.gamma == 0.5
        loaded.load_replay_buffer(tmp_path / "buffer")
        assert discount(loaded) == discount(model) == 0.5**3
    for overriding in ({"gamma": 0.99}, {"custom_objects": {"gamma": 0.99}}):
        with pytest.raises(ValueError, match=r"must be the algorithm's, 0\.99"):
            DQN.load(tmp_path / "dqn", **overriding)


def test_a_loaded_buffer_says_that_it_needs_its_number_of_environments(saved):
    model = DQN("MlpPolicy", DummyVecEnv([env] * 2), **tiny())
    model.load_replay_buffer(saved[0])
    with pytest.raises(ValueError, match="of 1 environments, but the step has 2"):
        model.learn(2)


def test_it_takes_sb3s_positional_arguments_and_passes_over_spare_keys():
    buffer = ReplayBuffer(4, spaces.Dict(arm=VECTOR), TORQUE, "cpu", 1, False, False)
    obs = {"arm": np.ones((1, 3)), "spare": "x"}
    buffer.add(obs, obs, np.zeros((1, 2)), [0], [True], [{"TimeLimit.truncated": True}])
    samples = buffer.sample(1)
    assert (list(samples.observations), samples.dones.item()) == (["arm"], 1)


@pytest.mark.parametrize(
    ("options", "buffer_options", "message"),
    [
        ({"n_steps": 3}, {"n_steps": 2}, "n_steps=3"),
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.99}, "must be the algorithm's, 0.9"),
        ({}, {"sampler": ecore.Prioritized()}, "sampler must be uniform"),
    ],
)
@pytest.mark.parametrize("name", ["SAC", "TQC"])
def test_sbx_is_held_to_the_same_checks(name, options, buffer_options, message):
    algorithm = getattr(pytest.importorskip("sbx"), name)
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": buffer_options}
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", Noise(), **tiny(**ours, **options))


def test_sbx_trains_on_n_step_targets_and_seeds_a_loaded_buffer(tmp_path):
    sbx = pytest.importorskip("sbx")
    options = {"n_steps": 3, "gamma": 0.9}
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options}
    sizes = tiny(policy_kwargs={"net_arch": [8]}, learning_starts=16)
    model = sbx.DQN("MlpPolicy", env(), **sizes, **ours, **options).learn(24)
    assert model._n_updates > 0
    assert model.replay_buffer.sample(50).discounts.min() == pytest.approx(0.9**3)
    model.save_replay_buffer(tmp_path / "buffer")

    def after(seed):
        model.load_replay_buffer(tmp_path / "buffer")
        model.set_random_seed(seed)
        return draws(model)

    assert after(1) == after(1) != after(2)
