"""The Baselines adapters, against a list used as a ring."""

import copy
import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

import ecore
from ecore.compat import (
    MinSegmentTree,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    SumSegmentTree,
)


def step(i):
    return np.full(3, float(i)), i, i / 2, np.full(3, i + 0.25), float(i % 4 == 0)


def assert_rows(batch, numbers):
    for got, expected in zip(batch, zip(*map(step, numbers), strict=True), strict=False):
        np.testing.assert_array_equal(got, expected)


def test_uniform_samples_are_the_ring_s_steps():
    buffer = ReplayBuffer(5, seed=0)
    for i in range(13):
        buffer.add(*step(i))
        batch = buffer.sample(200)
        assert len(buffer) == min(i + 1, 5)
        assert set(batch[1]) == set(range(max(0, i - 4), i + 1))
        assert_rows(batch, batch[1])
    assert [array.dtype for array in batch] == ["float64", "int64", "float32", "float64", "float64"]


def test_priorities_follow_ring_positions():
    rng, buffer = np.random.default_rng(0), PrioritizedReplayBuffer(6, 0.7, seed=0)
    numbers, priorities, largest = np.zeros(6, int), np.zeros(6), 1.0
    for i in range(40):
        buffer.add(*step(i))
        numbers[i % 6], priorities[i % 6] = i, largest
        *batch, weights, idxes = buffer.sample(4, 0.5)
        assert_rows(batch, numbers[idxes])
        expected = (priorities[priorities > 0].min() / priorities[idxes]) ** (0.7 * 0.5)
        np.testing.assert_allclose(weights, expected, rtol=1e-5)
        priorities[idxes] = new = rng.uniform(0.5, 3, 4)
        largest = max(largest, new.max())
        buffer.update_priorities(list(idxes), list(new))
    counts = np.bincount(np.concatenate([buffer.sample(1, 1)[-1] for _ in range(3000)]))
    assert chisquare(counts, 3000 * priorities**0.7 / (priorities**0.7).sum()).pvalue > 1e-3


def test_an_integer_first_reward_does_not_round_later_ones():
    buffer = ReplayBuffer(1)
    buffer.add(0, 0, 0, 1, False)
    buffer.add(1, 0, 0.5, 2, True)
    assert [array.tolist() for array in buffer.sample(1)] == [[1], [0], [0.5], [2], [True]]


def test_lazy_images_and_dicts_are_stored_compactly():
    class LazyFrames:
        def __array__(self, dtype=None, copy=None):
            return np.full((84, 84, 4), 7, np.uint8)

    buffer, obs = ReplayBuffer(1_000_000), {"eye": LazyFrames(), "arm": [0.5]}
    for _ in range(500):
        buffer.add(obs, 0, 0.0, obs, False)
    assert (buffer.sample(2)[0]["eye"] == 7).all()
    assert buffer.nbytes < 500 * 84 * 84


def test_refused_calls_change_nothing():
    buffer = PrioritizedReplayBuffer(4, 1.0, seed=0)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1, 0.4)
    with pytest.raises(ValueError, match="reward"):
        buffer.add(np.zeros(9), 0, np.nan, np.zeros(9), False)
    with pytest.raises(TypeError, match="obs_t"):
        buffer.add("text", 0, 0.0, "text", False)
    buffer.add(*step(1))
    buffer.add(*step(2))
    twin = copy.deepcopy(buffer)
    with pytest.raises(ValueError, match="action"):
        buffer.add(np.zeros(3), 0.5, 0.0, np.zeros(3), False)
    with pytest.raises(IndexError):
        buffer.update_priorities([0, 2], [5.0, 5.0])
    with pytest.raises(ValueError, match="priorit"):
        buffer.update_priorities([0, 1], [5.0, -1.0])
    np.testing.assert_equal(buffer.sample(9, 1), twin.sample(9, 1))


@pytest.mark.parametrize("count", [0, 3, 9])
@pytest.mark.parametrize(
    "make", [lambda: ReplayBuffer(5, seed=0), lambda: PrioritizedReplayBuffer(5, 0.6, seed=0)]
)
def test_copies_and_files_go_on_identically(make, count, tmp_path):
    buffer = make()
    for i in range(count):
        buffer.add(*step(i))
    buffer.save(tmp_path / "buffer")
    twins = [pickle.loads(pickle.dumps(buffer)), ecore.load(tmp_path / "buffer")]
    for each in (buffer, *twins):
        each.add(*step(20))
        each.add(*step(21))
    expected = buffer.sample(30)
    for twin in twins:
        assert type(twin) is type(buffer)
        for got, wanted in zip(twin.sample(30), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_the_private_names_that_programs_read_follow_the_buffer():
    buffer = PrioritizedReplayBuffer(3, 0.5)
    assert (buffer._max_priority, buffer._next_idx, buffer._maxsize, buffer._alpha) == (
        1,
        0,
        3,
        0.5,
    )
    for i in range(4):
        buffer.add(*step(i))
    for priority, largest in [(0.25, 1.0), (3, 3.0), (2, 3.0)]:
        buffer.update_priorities([0], [priority])
        buffer = pickle.loads(pickle.dumps(buffer))
        assert buffer._max_priority == largest
    assert (buffer._next_idx, buffer._maxsize, buffer._alpha) == (1, 3, 0.5)
    assert_rows(buffer._encode_sample([2, 0]), [2, 3])


@pytest.mark.parametrize("name", ["_next_idx", "_max_priority", "_maxsize", "_alpha"])
def test_an_assignment_that_the_buffer_would_ignore_is_refused(name):
    with pytest.raises(AttributeError):
        setattr(PrioritizedReplayBuffer(3, 0.5), name, 2)


def test_the_trees_come_from_the_same_module_as_the_buffers():
    assert (SumSegmentTree, MinSegmentTree) == (ecore.SumSegmentTree, ecore.MinSegmentTree)
