"""Limits on declarations, and what stays right as a buffer and its episodes grow."""

import copy
import shutil

import gymnasium
import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer
from tests.support.replay_model import same

PLAIN = {"obs": Field(), "action": Field()}


def nested(leaf, wrap, depth):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def test_ten_thousand_fields_are_stored():
    obs = {f"sensor{i}": float(i) for i in range(10_000)}
    buffer = ReplayBuffer(2, obs=dict.fromkeys(obs, Field()), action=Field())
    assert buffer.get(buffer.add(obs, 0, 0, obs, False))["obs"] == obs


@pytest.mark.parametrize(
    ("leaf", "wrap"), [(Field(), tuple), (gymnasium.spaces.Discrete(2), gymnasium.spaces.Tuple)]
)
@pytest.mark.parametrize(("width", "depth", "words"), [(4, 16, "100,000"), (1, 3000, "16 deep")])
def test_a_declaration_beyond_the_limits_is_refused(leaf, wrap, width, depth, words):
    class Env:
        observation_space = nested(leaf, lambda part: wrap([part] * width), depth)
        action_space = gymnasium.spaces.Discrete(2)

    with pytest.raises(ValueError, match=words):
        ReplayBuffer(10, obs=Env.observation_space, action=Field())
    with pytest.raises(ValueError, match=words):
        ReplayBuffer.for_env(Env(), 10)


def test_a_refused_draw_of_full_sequences_keeps_no_index():
    buffer, states = ReplayBuffer(1000, **PLAIN), np.arange(101)
    buffer.extend(states[:-1], 0, np.zeros(100), states[1:], False)
    for _ in range(2):
        before = buffer.nbytes
        with pytest.raises(ValueError, match="full sequence"):
            buffer.sample_sequences(1, 5, burn_in=100, full=True)
        assert buffer.nbytes == before
        buffer.sample_sequences(1, 5, full=True)


@pytest.mark.parametrize(("others", "least"), [(0, 20), (3, 21)])
def test_a_smaller_capacity_must_hold_the_pinned_steps_that_wait(others, least, tmp_path):
    options = {"admission": ecore.WholeEpisodes(), "demonstrations": ecore.Demonstrations()}
    buffer = ReplayBuffer(100, **PLAIN, **options)
    for t in range(20 + others):
        buffer.add(t, 0, 0, t + 1, t == 4, pinned=t < 20)
    buffer.save(tmp_path / "buffer")
    with pytest.raises(ValueError, match=f"at least {least}, .* wait"):
        ecore.load(tmp_path / "buffer", capacity=least - 1)
    loaded = ecore.load(tmp_path / "buffer", capacity=least)
    loaded.end_episodes()
    assert (loaded.num_pinned, len(loaded)) == (20, least)


def test_a_long_episode_waits_on_disk_after_its_folder_was_removed(tmp_path):
    options = {"admission": ecore.WholeEpisodes(), "directory": tmp_path / "runs" / "scratch"}
    buffer = ReplayBuffer(1000, obs=Field(5000), action=Field(), **options)
    shutil.rmtree(tmp_path / "runs")
    for t in range(300):
        buffer.add(np.full(5000, t), 0, 0, np.full(5000, t + 1), t == 299)
    assert buffer.get(buffer.handles())["obs"][:, 0].tolist() == [*range(300)]


def no_reward(achieved, desired, info):
    return np.zeros(len(achieved))


@pytest.mark.parametrize("strategy", ["future", "episode", "final"])
def test_an_episode_with_holes_gives_the_goals_of_a_copy_that_has_none(strategy):
    buffer = ReplayBuffer(
        200,
        obs=dict.fromkeys(["achieved_goal", "desired_goal"], Field(1)),
        action=Field(),
        sampler=ecore.Prioritized(epsilon=0.0),
        eviction=ecore.PrioritizedEviction(candidates=1),
        hindsight=ecore.Hindsight(no_reward, strategy=strategy),
        seed=0,
    )
    for t in range(1500):
        obs, next_obs = ({"achieved_goal": [x], "desired_goal": [-1]} for x in (t, t + 1))
        buffer.add(obs, 0, 0, next_obs, t == 900, priority=1.0 + t % 7)
        if t % 37 == 0:
            twin = copy.deepcopy(buffer)
            assert same(buffer.sample(300), twin.sample(300))
