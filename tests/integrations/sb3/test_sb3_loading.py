"""A loaded buffer follows its new algorithm's settings, and no option is assigned in vain."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import ecore
from ecore.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from tests.support.sb3_model import VECTOR, Noise, assert_same_samples, every_row, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::RuntimeWarning")]

IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)


def dqn(buffer_options=None, algorithm=sb3.DQN, space=VECTOR, own=False, **options):
    """A model that only collects. Models of one seed collect the same steps."""
    env = DummyVecEnv([lambda: Noise(copy.deepcopy(space), spaces.Discrete(3))] * 2)
    kind = {} if own else {"replay_buffer_class": ReplayBuffer}
    options = tiny(replay_buffer_kwargs=buffer_options, learning_starts=999, **kind, **options)
    return algorithm("MlpPolicy", env, **options | {"buffer_size": 40})


def goal_dqn(kind=HerReplayBuffer, **buffer_options):
    options = tiny(replay_buffer_class=kind, replay_buffer_kwargs=buffer_options)
    return sb3.DQN("MultiInputPolicy", BitFlippingEnv(6), **options)


def hand_over(old, new):
    file = io.BytesIO()
    old.save_replay_buffer(file)
    file.seek(0)
    new.load_replay_buffer(file)
    return new.replay_buffer


@pytest.mark.parametrize("space", [VECTOR, IMAGE])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"n_steps": 3, "gamma": 0.99}, {"n_steps": 3, "gamma": 0.5}),
        ({"n_steps": 3, "gamma": 0.99}, {}),
        ({}, {"n_steps": 2, "gamma": 0.5}),
        ({}, {"handle_timeout_termination": False}),
        ({"handle_timeout_termination": False}, {}),
    ],
)
def test_it_gives_the_targets_that_the_algorithm_would_have_collected(before, after, space):
    old, new, expected = (
        dqn(dict(options), space=space, gamma=options.get("gamma", 0.9)).learn(56)
        for options in (before, after, after)
    )
    assert_same_samples(every_row(hand_over(old, new)), every_row(expected.replay_buffer))
    for model in (new, expected):  # The open episodes go on.
        model.learn(8, reset_num_timesteps=False)
    np.testing.assert_array_equal(
        *(one.memory.episodes()["length"] for one in (new.replay_buffer, expected.replay_buffer))
    )


@pytest.mark.parametrize("n_steps", [1, 2])
def test_an_algorithm_with_sb3s_own_buffer_or_none_has_its_way_too(n_steps):
    old = dqn({"n_steps": 3, "gamma": 0.99}).learn(24)
    new = dqn(own=True, n_steps=n_steps, gamma=0.5).learn(24)
    expected = every_row(new.replay_buffer)
    assert_same_samples(every_row(hand_over(old, new)), expected)
    new.replay_buffer = None
    assert_same_samples(every_row(hand_over(old, new)), expected)


def with_one_great_priority():
    model = dqn(algorithm=PrioritizedDQN, sampler=ecore.Prioritized(epsilon=0.5)).learn(40)
    model.replay_buffer.update_priorities(model.replay_buffer.memory.handles(), [1e9] + [1] * 39)
    return model


def test_a_plain_algorithm_does_not_draw_by_priorities_that_nothing_updates():
    buffer = hand_over(with_one_great_priority(), dqn())
    assert len(buffer.sample(1000).observations.unique(dim=0)) == 40


def test_a_prioritized_algorithm_weighs_the_saved_priorities_by_its_own_sampler():
    sampler = ecore.Prioritized(alpha=0.1, epsilon=0.25)
    new = dqn(algorithm=PrioritizedDQN, sampler=sampler, n_steps=2)
    memory = hand_over(with_one_great_priority(), new).memory
    assert memory.get_priorities(memory.handles()).tolist() == [1e9 + 0.25] + [1.25] * 39
    weights = new.replay_buffer.sample_weighted(200, beta=1).weights
    assert weights.min() == pytest.approx((1.25 / 1e9) ** 0.1)


def test_a_plain_buffer_gains_priorities_that_training_updates():
    new = dqn(algorithm=PrioritizedDQN).learn(8)
    memory = hand_over(dqn().learn(40), new).memory
    assert set(memory.get_priorities(memory.handles())) == {1}
    new.train(1, 8)
    assert len(set(memory.get_priorities(memory.handles()))) > 1


def test_the_algorithms_index_directory_and_seed_are_not_dropped(tmp_path):
    old = dqn().learn(40)
    options = {"index": ecore.KnnIndex("obs"), "directory": tmp_path, "seed": 3}
    first, second = (hand_over(old, dqn(options)) for _ in range(2))
    assert first.memory.directory == str(tmp_path)
    steps = first.memory.get(first.memory.handles())
    assert first.memory.nearest(steps["obs"], 1)[1][:, 0].tolist() == steps["handle"].tolist()
    assert_same_samples(first.sample(20), second.sample(20))


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_hindsight_relabels_as_the_algorithm_says():
    old = goal_dqn(n_sampled_goal=9).learn(24)
    buffer = hand_over(old, goal_dqn(n_sampled_goal=0, goal_selection_strategy="final"))
    assert buffer.memory.hindsight.strategy == "final"
    assert not buffer.memory.sample(100)["relabeled"].any()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"kind": ReplayBuffer}, "HerReplayBuffer relabels goals"),
        ({"kind": ReplayBuffer}, {}, "does not relabel goals"),
        ({}, {"copy_info_dict": True}, "kept no infos"),
    ],
)
def test_a_file_that_cannot_serve_the_algorithm_is_refused(before, after, message):
    new = goal_dqn(**after)
    present = new.replay_buffer
    with pytest.raises(ValueError, match=message):
        hand_over(goal_dqn(**before), new)
    assert new.replay_buffer is present


def test_a_model_loads_for_prediction_where_its_buffer_could_not_be(tmp_path):
    model = dqn({"directory": tmp_path / "scratch"})
    model.save(tmp_path / "on_disk")
    (tmp_path / "scratch").rmdir()
    (tmp_path / "scratch").touch()
    model = dqn(algorithm=PrioritizedDQN, n_steps=3, space=spaces.Box(-1, 1, (10**4,)))
    model.buffer_size = 2**30
    model.save(tmp_path / "huge")
    for name, algorithm, error in [
        ("on_disk", sb3.DQN, OSError),
        ("huge", PrioritizedDQN, ValueError),
    ]:
        loaded = algorithm.load(tmp_path / name)
        assert loaded.predict(loaded.observation_space.sample())[0] in range(3)
        with pytest.raises(error, match=r"directory|lower the capacity"):
            loaded.replay_buffer.size()


def test_a_model_loads_on_a_machine_without_ecore(tmp_path):
    model = dqn({"obs": ecore.Field(3)}, algorithm=PrioritizedDQN, n_steps=3)
    model.save(tmp_path / "model")
    program = """
import sys, stable_baselines3 as sb3
sys.modules["ecore"] = None
without = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "sampler": None}
print(sb3.DQN.load(sys.argv[1], custom_objects=without).predict([0, 0, 0], deterministic=True)[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"])
    assert int(printed) == model.predict([0, 0, 0], deterministic=True)[0]


def test_assigning_to_an_option_works_or_raises():
    model = dqn(algorithm=PrioritizedDQN, n_steps=2).learn(40)
    buffer = model.replay_buffer
    fixed = "n_steps gamma sampler index directory seed memory buffer_size n_envs pos full"
    for name in fixed.split():
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned: "):
            setattr(buffer, name, 1)
    for name in ("sampler", "n_steps", "gamma"):
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(model, name, 1)
    before = every_row(buffer).dones
    buffer.handle_timeout_termination = False
    assert torch.all(every_row(buffer).dones >= before)
    assert every_row(buffer).dones.sum() > before.sum()
