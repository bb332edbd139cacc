"""Text and Ragged fields go to the shards and come back in the order of their handles."""

import numpy as np
import pytest

import ecore
from ecore.integrations.ray import ShardedReplayBuffer
from tests.support.replay_model import unjoined
from tests.support.specimens import WORDS_AND_POINTS, words_and_points

pytestmark = [pytest.mark.ray, pytest.mark.heavy, pytest.mark.usefixtures("cluster")]


def test_each_step_keeps_its_own_values():
    fields = {"obs": WORDS_AND_POINTS, "action": ecore.Field((), "int64"), "extras": ecore.Text()}
    buffer = ShardedReplayBuffer(90, **fields, num_envs=3, seed=0)
    with buffer.writer() as writer:
        for time, adder in enumerate([buffer, writer, writer, writer]):
            states = np.arange(3) + 3 * time
            obs, next_obs = words_and_points(states), words_and_points(states + 3)
            adder.add(obs, states, np.zeros(3), next_obs, False, extras=[""] * 3)
    handles = buffer.handles()
    buffer.set_extras(handles, [str(state) for state in buffer.get(handles)["action"]])

    for batch in map(unjoined, (buffer.sample(40), buffer.get(handles[::-1].reshape(2, 6)))):
        states = batch["action"].ravel()
        assert batch["obs"]["points"].shape == batch["action"].shape
        assert batch["obs"]["words"].ravel().tolist() == words_and_points(states)["words"]
        assert batch["obs"]["points"].ravel().tolist() == [((s, s),) * 3 * s for s in states]
        assert batch["extras"].ravel().tolist() == [str(state) for state in states]
