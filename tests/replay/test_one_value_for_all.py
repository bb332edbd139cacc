"""In an edit of stored steps, one step's value serves all the handles."""

import numpy as np
import pytest

import ecore
from ecore import Field, Frames, ReplayBuffer

EXTRAS = {"age": Field((), "int64"), "state": Field((2,)), "map": Frames((8, 8), compress=True)}


def filled(reward_shape=()):
    buffer = ReplayBuffer(
        8,
        obs=Field(),
        action=Field(),
        extras=EXTRAS,
        reward=Field(reward_shape),
        sampler=ecore.Prioritized(epsilon=0),
    )
    extras = {key: np.zeros((8, *spec.shape)) for key, spec in EXTRAS.items()}
    rewards = np.zeros((8, *reward_shape))
    return buffer, buffer.extend(np.arange(8), 0, rewards, np.arange(1, 9), False, extras=extras)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize("reward", [4.0, np.float32(4), [4, 5]])
def test_every_handle_gets_the_value(shape, reward):
    buffer, handles = filled(np.shape(reward))
    chosen = handles[:6].reshape(shape)
    extras = {"age": 3, "state": [1, 2], "map": np.eye(8)}
    assert buffer.update_priorities(chosen, 9) == 6
    assert buffer.set_rewards(chosen, reward) == buffer.set_extras(chosen, extras) == 6

    batch = buffer.get(handles)
    assert buffer.get_priorities(handles).tolist() == [9] * 6 + [1] * 2
    for got, value in [
        (batch["reward"], reward),
        *((batch["extras"][k], extras[k]) for k in extras),
    ]:
        assert (got[:6] == value).all()
        assert not got[6:].any()


def test_the_value_is_checked_and_must_be_a_whole_step_s():
    buffer, handles = filled()
    with pytest.raises(ValueError, match="priorities"):
        buffer.update_priorities(handles, -1)
    with pytest.raises(ValueError, match="reward"):
        buffer.set_rewards(handles, np.nan)
    for state in (1.0, np.ones(8)):
        with pytest.raises(ValueError, match=r"must have shape \(8, 2\)"):
            buffer.set_extras(handles, {"state": state})


@pytest.mark.heavy
def test_so_it_does_on_a_torch_device():
    from ecore.integrations.torch import DeviceReplayBuffer

    sampler = ecore.Prioritized(epsilon=0)
    buffer = DeviceReplayBuffer(8, obs=Field(), action=Field(), num_envs=2, sampler=sampler)
    handles = buffer.add([0, 1], 0, [0, 0], [2, 3], False)
    assert buffer.update_priorities(handles, 9) == 2
    assert buffer.get(handles, fields="priority")["priority"].tolist() == [9, 9]
