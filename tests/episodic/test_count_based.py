"""The count-based memory on cases worked out by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ecore


def test_bonuses_shrink_with_visits_and_are_optimistic_on_a_miss():
    memory = ecore.CountBasedMemory(10, 1, 2)
    memory.write([[0], [0.005], [0], [0]], [1, 3, 2, 0], [1, 0, 0, 0], 0)
    value = 3 + 0.9**3
    assert_allclose(memory.lookup([0], 0), [value, 0.005])
    assert_allclose(memory.lookup([1], 0), [math.nan, 24])
    assert_allclose(memory.estimate([0]), [[value, 0.01], [0.005, 0.01]])
    assert_allclose(memory.estimate([1]), [[value, 0.01], [0.01, 0.01]])


def test_an_episode_writes_returns_and_the_bonuses_that_came_after():
    memory = ecore.CountBasedMemory(10, 1)
    handles = memory.write_episode([[0], [1], [2]], [1, 0, 4], gamma=0.5, bonuses=[99, 2, 8])
    stored = memory.get(handles)
    assert stored["value"].tolist() == [2, 2, 4]
    assert stored["internal"].tolist() == [6, 8, 0]


@pytest.mark.parametrize(
    "fault",
    [
        {"rewards": [0, math.inf]},
        {"rewards": [1e308, 1e308]},
        {"bonuses": [math.nan, 0]},
        {"gamma": 2},
        {"rewards": [0]},
    ],
)
def test_a_faulty_episode_is_refused_whole(fault):
    memory = ecore.CountBasedMemory(10, 2)
    with pytest.raises(ValueError, match=next(iter(fault))):
        memory.write_episode(**{"keys": np.eye(2), "rewards": [0, 1], **fault})
    assert len(memory) == 0


def test_a_sum_beyond_float64_reads_as_the_largest_and_spoils_no_estimate():
    memory = ecore.CountBasedMemory(4, 1, bandwidth=1e-3)
    memory.write([[0], [5]], [1, 1e308], [1, 1e308])
    assert memory.query([5], k=1).values == memory.lookup([5]).values == np.finfo(float).max
    assert memory.estimate([1]).values == 2  # The far entry weighs 0.
