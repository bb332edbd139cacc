"""Dotted fields, a window length for each row, and vector or edited rewards."""

import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer
from tests.support.replay_model import same

TIMES = np.arange(6)


def counting_buffer(**options):
    """Step t has t in every array, and reward t or (t, -t)."""
    obs = {"front": Field(), "a.b": Field(), "pair": (Field(), ecore.Frames((2,), stack=2))}
    buffer = ReplayBuffer(10, obs=obs, action=Field(), gamma=0.5, **options)
    obs, next_obs = ({"front": t, "a.b": t, "pair": (t, np.c_[t, t])} for t in (TIMES, TIMES + 1))
    reward = np.c_[TIMES, -TIMES] if "reward" in options else TIMES
    return buffer, buffer.extend(obs, TIMES, reward, next_obs, TIMES == 5)


def test_dotted_names_pick_parts_and_keep_their_nesting():
    buffer, handles = counting_buffer()
    batch = buffer.get(handles[2], fields=["obs.front", "next_obs.pair.1", "obs.a.b", "action"])
    assert same(
        batch, {"obs": {"front": 2, "a.b": 2}, "next_obs": {"pair": {1: [3, 3]}}, "action": 2}
    )
    assert same(buffer.get(handles, fields=["obs.front", "obs"]), buffer.get(handles, fields="obs"))
    out = {"all_obs": {"front": np.empty(5, np.float32)}}
    buffer.get(handles[3], length=4, fields="all_obs.front", out=out)
    assert out["all_obs"]["front"].tolist() == [3, 4, 5, 6, 0]
    with pytest.raises(ValueError, match=r"'obs.front'.* got 'obs.back'"):
        buffer.sample(1, fields="obs.back")
    with pytest.raises(ValueError, match="got 'all_obs'"):
        buffer.sample(1, fields="all_obs")


def test_hindsight_relabels_the_parts_that_were_picked():
    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    hindsight = ecore.Hindsight(
        lambda a, d, _: a - d, compute_terminated=lambda a, d, _: a == d, strategy="final", k=10**9
    )
    buffer = ReplayBuffer(10, obs=goals, action=Field(), hindsight=hindsight)
    obs, next_obs = ({"achieved_goal": t, "desired_goal": 0 * t} for t in (TIMES, TIMES + 1))
    buffer.extend(obs, TIMES, TIMES, next_obs, False)
    batch = buffer.sample(20, fields=["obs.desired_goal", "next_obs.achieved_goal", "reward"])
    assert batch["obs"]["desired_goal"].tolist() == [6] * 20
    assert np.array_equal(batch["reward"], batch["next_obs"]["achieved_goal"] - 6)


def test_each_row_may_have_its_own_window_length():
    buffer, handles = counting_buffer()
    batch = buffer.get(
        handles[:4].reshape(2, 2),
        n_step=[[1, 3], [2, 4]],
        fields=["reward", "steps", "step_rewards"],
    )
    assert batch["steps"].tolist() == [[1, 3], [2, 3]]
    assert batch["reward"].tolist() == [[0, 1 + 2 / 2 + 3 / 4], [2 + 3 / 2, 3 + 4 / 2 + 5 / 4]]
    assert batch["step_rewards"][0].tolist() == [[0, 0, 0, 0], [1, 2, 3, 0]]
    for lengths in ([1, 0], [1, 2, 3], [1, 1.5]):
        with pytest.raises(ValueError, match="n_step must"):
            buffer.get(handles[:2], n_step=lengths)


def test_vector_rewards_are_summed_element_by_element():
    buffer, handles = counting_buffer(reward=Field((2,)))
    batch = buffer.get(handles[[1, 4]], n_step=3)
    assert batch["reward"].tolist() == [[2.75, -2.75], [6.5, -6.5]]
    assert batch["discount"].tolist() == [0.125, 0]
    assert buffer.episodes()["total_reward"].tolist() == [[15, -15]]


@pytest.mark.parametrize("reward", [Field((2, 2)), Field((0,)), Field((2,), "float64"), (2,)])
def test_a_reward_that_is_no_float32_vector_is_refused(reward):
    with pytest.raises((TypeError, ValueError), match="reward must be"):
        counting_buffer(reward=reward)


@pytest.mark.parametrize(
    ("options", "rewards"),
    [
        ({}, [1, np.nan]),
        ({}, [1, 2, 3]),
        ({"reward": Field(2)}, [[1, 1], [1, np.inf]]),
        ({"reward": Field(2)}, [1, 2, 3]),
    ],
)
def test_bad_rewards_change_none(options, rewards):
    buffer, handles = counting_buffer(**options)
    before = buffer.get(handles)
    with pytest.raises(ValueError, match="reward must"):
        buffer.set_rewards(handles[:2], rewards)
    assert same(buffer.get(handles), before)


@pytest.mark.parametrize(
    "options", [{"admission": ecore.WholeEpisodes()}, {"sampler": ecore.EpisodePrioritized(len)}]
)
def test_rewards_behind_stored_returns_and_scores_cannot_be_edited(options):
    buffer, handles = counting_buffer(**options)
    with pytest.raises(ValueError, match="set_rewards does not combine"):
        buffer.set_rewards(handles, TIMES)
