"""Handles may come in any shape, and results follow it."""

import numpy as np
import pytest

import ecore
from ecore import Field
from tests.support.replay_model import tree_map
from tests.support.specimens import SPECIMENS


def recycling_buffer():
    buffer = ecore.ReplayBuffer(
        30,
        obs=Field(2),
        action=Field(),
        extras={"state": Field(3)},
        sampler=ecore.Prioritized(epsilon=0),
        eviction=ecore.PrioritizedEviction(),
        snapshots=True,
    )
    states, times = np.arange(26.0).reshape(13, 2), np.arange(12)
    extras, snapshots = {"state": np.zeros((12, 3))}, [bytes([t, 0]) for t in times]
    buffer.extend(states[:-1], times, times, states[1:], False, extras=extras, snapshot=snapshots)
    return buffer


@pytest.mark.parametrize(
    "name", ["replay", "episodic", "counts", "dictionary", "graph_max", "novelty"]
)
@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3), (0, 3), (3, 1), (1, 3), (1, 1)])
def test_reads_follow_the_shape(name, shape):
    memory = recycling_buffer() if name == "replay" else SPECIMENS[name].used()
    flat = memory.handles()[: np.prod(shape)]
    got, expected = memory.get(flat.reshape(shape)), memory.get(flat)
    expected = tree_map(lambda rows: rows.reshape(shape + rows.shape[1:]), expected)
    tree_map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)


def test_a_column_of_values_serves_a_vector_of_handles_and_the_reverse():
    buffer = recycling_buffer()
    handles = buffer.handles()[:4]
    assert buffer.update_priorities(handles, np.ones((4, 1))) == 4
    assert buffer.update_priorities(handles[:, None], np.arange(4)) == 4
    assert buffer.get_priorities(handles[None]).tolist() == [[0, 1, 2, 3]]


def test_the_step_handles_of_padded_sequences_go_straight_back_in():
    buffer = recycling_buffer()
    batch = buffer.get(buffer.handles()[[0, 10]], length=3)
    handles, valid, values = batch["step_handle"], batch["valid"], np.arange(6).reshape(2, 3)
    assert np.array_equal(buffer.is_live(handles), valid)
    assert buffer.update_priorities(handles, values) == buffer.set_rewards(handles, -values) == 5
    assert buffer.set_extras(handles, {"state": np.stack([values] * 3, axis=-1)}) == 5
    live = handles[:, :2]
    assert np.array_equal(buffer.get_priorities(live), values[:, :2])
    assert np.array_equal(buffer.get(live)["reward"], -values[:, :2])
    assert np.array_equal(buffer.get(live, length=2)["extras"]["state"][..., 0, 2], values[:, :2])
    assert buffer.get_snapshots(live) == [[b"\0\0", b"\1\0"], [b"\12\0", b"\13\0"]]
    with pytest.raises(ValueError, match=r"priorities must have shape \(2, 3\), got \(3, 2\)"):
        buffer.update_priorities(handles, values.T)
    renewed = buffer.replace(handles, 0, values, np.zeros((2, 3, 2)), False)
    assert np.array_equal(buffer.is_live(renewed), valid)


def test_a_querys_handles_go_straight_back_in():
    memory = ecore.EpisodicMemory(10, 1)
    memory.write([[0], [1], [10]], [0, 0, 0])
    handles = memory.query([[0], [10]], k=4).handles
    assert memory.set_values(handles, [[1, 1, 1, 1], [4, 3, 2, 9]]) == 6
    assert memory.get(handles[:, :2])["value"].tolist() == [[2, 3], [4, 3]]


def test_a_graph_takes_keys_in_the_shape_of_its_handles():
    graph = SPECIMENS["graph_max"].used()
    handles = graph.handles()[:6].reshape(2, 3)
    keys = graph.get(handles)["key"] + 100
    assert graph.set_keys(handles, keys) == 6
    assert np.array_equal(graph.get(handles)["key"], keys)
