"""The adapters' checkpoints load as adapters, which draw and go on as the originals do."""

import pickle

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv

import ecore
from ecore._core.attributes import added_attributes
from ecore.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from tests.support.checkpoints import assert_holds, files_of, size_of
from tests.support.sb3_model import VECTOR, Noise, tiny
from tests.support.specimens import assert_identical
from tests.support.subprocesses import output_of

pytestmark = pytest.mark.heavy

MIXED = spaces.Dict(
    {
        "picture": spaces.Box(0, 255, (36, 36, 1), np.uint8),
        "mode": spaces.Discrete(3),
        "buttons": spaces.MultiBinary(2),
        "dials": spaces.MultiDiscrete([2, 3]),
    }
)


def drawn(buffer):
    np.random.seed(1)  # noqa: NPY002
    return tuple(buffer.sample(8))


@pytest.mark.parametrize("options", [{}, {"seed": 3, "n_steps": 2, "gamma": 0.99}])
def test_a_loaded_adapter_takes_the_place_of_its_original(options, tmp_path):
    env = Noise(MIXED, spaces.Discrete(2))
    settings = tiny(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    model = sb3.DQN("MultiInputPolicy", env, learning_starts=1000, **settings).learn(150)
    buffer = model.replay_buffer
    buffer.note = "mine"
    buffer.checkpoint(tmp_path, wait=False).result()
    twin = ecore.load(tmp_path)
    assert (type(twin), added_attributes(twin)) == (ReplayBuffer, {"note": "mine"})
    assert (twin.pos, twin.observation_space) == (buffer.pos, buffer.observation_space)
    assert twin._env_space == buffer._env_space
    assert_identical(drawn(twin), drawn(buffer))
    assert_identical(drawn(pickle.loads(pickle.dumps(twin))), drawn(buffer))

    model.replay_buffer, before = twin, files_of(tmp_path)
    del buffer
    model.learn(2, reset_num_timesteps=False)
    twin.checkpoint(tmp_path)
    assert size_of(tmp_path, but=before) < size_of(tmp_path) / 10
    assert_holds(tmp_path, twin)


@pytest.mark.parametrize("first_call", ["learn", "train"])
def test_an_assigned_adapter_takes_the_algorithms_settings(first_call, tmp_path):
    env = Noise(VECTOR, spaces.Discrete(2))
    old = sb3.DQN("MlpPolicy", env, learning_starts=1000, **tiny(replay_buffer_class=ReplayBuffer))
    old.learn(40).replay_buffer.save(tmp_path / "file")
    model = PrioritizedDQN("MlpPolicy", env, n_steps=3, gamma=0.5, learning_starts=0, **tiny())
    model.set_logger(old.logger)
    buffer = model.replay_buffer = ecore.load(tmp_path / "file")
    buffer.checkpoint(tmp_path / "folder", wait=False)
    model.learn(4) if first_call == "learn" else model.train(1)
    memory = buffer.memory
    assert (memory.n_step, memory.gamma, memory.sampler) == (3, 0.5, model.sampler)
    assert (len(memory), added_attributes(buffer)) == (44 if first_call == "learn" else 40, {})
    assert_identical(drawn(buffer), drawn(buffer))  # It still follows NumPy's global stream.
    buffer.checkpoint(tmp_path / "folder")
    assert_holds(tmp_path / "folder", buffer)


def test_an_adapter_and_its_memory_may_both_checkpoint(tmp_path):
    buffer, obs = ReplayBuffer(10, VECTOR, spaces.Discrete(2), "cpu"), np.zeros((1, 3), np.float32)
    for step in range(14):
        buffer.add(obs, obs, np.zeros(1, int), np.full(1, step), np.zeros(1, bool), [{}])
        for name, thing in (("memory", buffer.memory), ("adapter", buffer)):
            thing.checkpoint(tmp_path / name)
            assert_holds(tmp_path / name, thing)


@pytest.mark.parametrize("copies", [False, True])
def test_a_hindsight_adapter_is_given_its_environment(copies, tmp_path):
    options = {"copy_info_dict": copies, "n_sampled_goal": 2, "goal_selection_strategy": "final"}
    settings = tiny(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=options)
    model = sb3.DQN("MultiInputPolicy", BitFlippingEnv(4), learning_starts=1000, **settings)
    buffer = model.learn(50).replay_buffer
    buffer.checkpoint(tmp_path)
    twin = ecore.load(tmp_path, env=model.env)
    assert (twin.n_sampled_goal, twin.copy_info_dict, added_attributes(twin)) == (2, copies, {})
    assert repr(twin.infos[:50].tolist()) == repr(buffer.infos[:50].tolist())
    assert_identical(drawn(twin), drawn(buffer))


def test_a_new_process_loads_a_checkpoint_and_a_pickle_has_no_stray_attributes(tmp_path):
    buffer = ReplayBuffer(10, spaces.Box(-1, 1, (2,)), spaces.Discrete(2), "cpu")
    buffer.checkpoint(tmp_path / "folder")
    (tmp_path / "pickle").write_bytes(pickle.dumps(buffer))
    code = """
    import pickle
    from ecore._core.attributes import added_attributes
    from ecore._persistent import _class_of
    _class_of("sb3.ReplayBuffer")
    with open("pickle", "rb") as file:
        print(added_attributes(pickle.load(file)), ecore.load("folder").buffer_size)
    """
    assert output_of(code, cwd=tmp_path) == "{} 10"
