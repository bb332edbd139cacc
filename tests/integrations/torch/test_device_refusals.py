"""DeviceReplayBuffer refuses bad options, bad arguments and steps that never happened."""

import pickle

import numpy as np
import pytest

import ecore
from ecore import Field
from tests.support.device_buffers import (
    ENVS,
    arguments,
    assert_equal,
    new_buffer,
    scalars,
    turn,
)

torch = pytest.importorskip("torch")


pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", [0, np.nan], "reward must be finite"),
        ("reward", [0, 1e300], "reward must fit its dtype"),
        ("action", [0, 256], "action must fit"),
        ("action", np.array([0, -1], "i1"), "action must fit"),
        ("next_obs", [2, 2**24 + 1], "next_obs must fit"),
        ("terminated", [0, 0.5], "terminated must fit"),
        ("priority", [1, -1], "priority must be finite"),
        ("priority", [1, 1e308], "priority must be finite"),
        ("env_ids", [0, 2], "env_ids must be distinct and below"),
    ],
)
def test_a_row_with_a_bad_value_is_left_out_and_a_later_call_raises_once(name, value, message):
    sampler = ecore.Prioritized(alpha=1)
    buffer = scalars(action=Field((), "uint8"), num_envs=2, sampler=sampler, n_step=3, gamma=1)

    def add(time, **changes):
        row = {"obs": [time] * 2, "action": 0, "reward": [1, 1], "next_obs": [time + 1] * 2}
        return buffer.add(**row | {"terminated": False} | changes)

    first = add(0)
    assert (add(1, **{name: torch.from_numpy(np.asarray(value))}) >= 0).tolist() == [True, False]
    with pytest.raises(ValueError, match=f"{message}.* 1 .*earlier call"):
        add(2)
    assert len(buffer) == 3
    add(2)
    assert buffer.get(first)["steps"].tolist() == [3, 1]


def test_bad_priorities_are_skipped_and_other_faults_of_a_draw_are_raised_later():
    buffer = scalars(sampler=ecore.Prioritized(epsilon=0), n_step=2, gamma=1)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    handles = torch.stack([buffer.add(t, 0, 3e38, t + 1, False) for t in range(2)])
    assert buffer.update_priorities(handles, torch.tensor([[5], [torch.inf]])) == 1
    with pytest.raises(ValueError, match=r"priorities must be finite.* number 1"):
        buffer.sample(1)
    assert buffer.get(handles, n_step=1, fields="priority")["priority"].tolist() == [5, 1]
    for options, message in ({}, "overflowed"), ({"beta": torch.tensor(-1)}, "beta must"):
        buffer.sample(8, **options)
        with pytest.raises(ValueError, match=message):
            len(buffer)
    buffer.update_priorities(handles, [0, 0])
    batch = buffer.sample(2, n_step=1)
    assert (batch["handle"].tolist(), batch["weight"].tolist()) == ([-1, -1], [0, 0])
    with pytest.raises(ValueError, match="every priority 0"):
        len(buffer)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reward": torch.zeros(3)}, ValueError, r"reward must have shape \(4,\), got \(3,\)"),
        ({"obs": {"x": torch.zeros(2, 4)}}, ValueError, r"obs\['x'\] must have shape"),
        ({"obs": torch.zeros(4, 2)}, TypeError, "obs must be a dict"),
        ({"next_obs": {"y": 0}}, ValueError, "next_obs must have the keys"),
        ({"action": torch.zeros(4, 1, dtype=torch.cfloat)}, TypeError, "action must fit"),
        ({"action": np.full((4, 1), "a")}, TypeError, "action"),
        ({"env_ids": torch.arange(4.0)}, TypeError, "env_ids must fit"),
        ({"env_ids": torch.ones(4, dtype=bool)}, TypeError, "mask"),
        ({"extras": 1}, ValueError, "extras"),
        ({"truncated": None}, TypeError, "truncated must be given"),
        ({"info": 3}, TypeError, "info must be a dict"),
        ({"info": {"final_obs": {"x": torch.zeros(1, 2)}}}, ValueError, "must have shape"),
        ({"info": {"episode_frame_number": 1, "env_id": 0}}, TypeError, "episode_end"),
        ({"duration": 1}, TypeError, "duration"),
    ],
)
def test_a_bad_shape_or_dtype_raises_at_once_and_changes_nothing(changes, error, message):
    buffer = new_buffer(autoreset="same_step")
    buffer.add(**arguments(0))
    before = pickle.dumps(buffer)
    with pytest.raises(error, match=message):
        buffer.add(**arguments(1) | changes)
    assert_equal(turn(buffer, arguments(1)), turn(pickle.loads(before), arguments(1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": ecore.Frames((8, 8))}, "obs must be a Field.*Frames"),
        ({"obs": {"words": ecore.Text()}}, "words.*Text"),
        ({"extras": ecore.Ragged((2,))}, "extras.*Ragged"),
        ({"sampler": ecore.Uniform(draw="distinct")}, "distinct"),
        ({"sampler": {"a": ecore.Uniform()}}, "sampler must be one"),
        ({"sampler": ecore.EpisodePrioritized(len)}, "EpisodePrioritized"),
        ({"admission": ecore.WholeEpisodes()}, "admission"),
        ({"num_envs": 101}, "at least num_envs"),
        ({"n_step": 2}, "gamma must be given"),
        ({"obs": Field((2**20, 2**15))}, "GB when full"),
    ],
)
def test_other_options_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scalars(**options)


@pytest.mark.parametrize("name", ["n_step", "gamma", "sampler", "device"])
def test_an_assignment_to_an_option_is_refused(name):
    with pytest.raises(AttributeError, match=f"pass {name}="):
        setattr(scalars(), name, 1)


def test_narrowed_handles_are_refused():
    buffer = scalars()
    handle = buffer.add(0, 0, 0, 1, False)
    with pytest.raises(TypeError, match="int64"):
        buffer.update_priorities(handle.int(), 1)


@pytest.mark.parametrize("in_dict", [False, True])
def test_an_observation_that_the_environment_overwrites_is_never_stored_again(in_dict):
    buffer, obs, refusals = new_buffer(), {"x": torch.zeros(ENVS, 2)}, 0
    for _ in range(9):
        if in_dict:
            obs["x"] = obs["x"] + 1
            next_obs = obs
        else:
            next_obs = {"x": obs["x"].add_(1)[:]}
        buffer.add(obs, torch.zeros(ENVS), torch.zeros(ENVS), next_obs, False)
        try:
            assert len(buffer) == ENVS
        except ValueError as error:
            refusals += "overwritten" in str(error)
    assert refusals == 8


def test_a_clone_of_next_obs_for_the_call_alone_does_not_hide_an_overwritten_obs():
    buffer, shared = scalars(num_envs=2), torch.zeros(2)
    handles = [buffer.add(shared, 0, [0, 0], shared.add_(1).clone(), False) for _ in range(2)]
    assert handles[1].tolist() == [-1, -1]
    with pytest.raises(ValueError, match="overwritten"):
        len(buffer)


def test_a_loop_that_does_not_clone_the_observation_from_reset_is_refused():
    buffer, shared = scalars(), torch.zeros(1)
    buffer.add(shared - 1, 0, 0, shared, True)
    shared.fill_(101)  # The reset showed 100 here, and then the step overwrote that.
    assert buffer.add(shared, 0, 0, shared, False) == -1
    with pytest.raises(ValueError, match=r"reset\(\)'s too"):
        len(buffer)


def test_a_goal_that_is_one_tensor_for_a_whole_episode_is_not_refused():
    buffer, (old, new) = scalars(autoreset="same_step"), torch.tensor([[1.0], [2.0]])
    buffer.add(old, 0, 0, new, True, info={"final_obs": old})
    buffer.add(new, 0, 0, new, False)
    assert len(buffer) == 2


def test_two_tensors_that_are_refilled_for_each_call_are_not_refused():
    buffer, obs, next_obs = scalars(num_envs=2), torch.zeros(2), torch.zeros(2)
    # Both move, both stay, and then the first is reset unannounced and stays.
    for start, end in ([0, 0], [1, 1]), ([1, 1], [1, 1]), ([7, 1], [7, 2]):
        obs.copy_(torch.tensor(start))
        buffer.add(obs, 0, [0, 0], next_obs.copy_(torch.tensor(end)), False)
    assert len(buffer) == 6


@pytest.mark.parametrize("n_step", [1, 3])
def test_environments_that_share_a_stream_are_refused_where_windows_are_drawn(n_step):
    buffer = scalars(n_step=n_step, gamma=1)
    for state in 0, 100, 1:
        buffer.add(state, 0, 1, state + 1, False)
    if n_step == 1:
        assert len(buffer.sample(4)["obs"]) == 4
        buffer.sample(4, n_step=3)
    with pytest.raises(ValueError, match="share one stream"):
        len(buffer)


def test_a_loaded_buffer_remembers_where_its_streams_were_cut():
    buffer, loaded = scalars(n_step=3, gamma=1), scalars(n_step=3, gamma=1)
    for state in 0, 100:
        buffer.add(state, 0, 1, state + 1, False)
    loaded.load_state_dict(buffer.state_dict())
    loaded.add(1, 0, 1, 2, False)
    with pytest.raises(ValueError, match="share one stream"):
        len(loaded)
    loaded.load_state_dict(scalars().state_dict())
    loaded.add(1, 0, 1, 2, False)
    assert len(loaded) == 1
