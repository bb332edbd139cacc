"""EpisodicMemory on cases with known answers, awkward input and backends that misbehave."""

import math
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ecore
from ecore.backends import KnnBackend


class ScanBackend(KnnBackend):
    """Offers every slot, after whatever mischief the test has asked for."""

    before_search = staticmethod(lambda index: None)

    def candidates(self, queries, k):
        self.before_search(self)
        return np.tile(self.slots(), (len(queries), 1))


def random_keys(count, dim=4, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim)).astype("f4")


def test_padding_is_not_averaged(backend):
    memory = ecore.EpisodicMemory(10, 1, k=5, backend=backend)
    memory.write([[0], [1]], [2, 4])
    assert memory.estimate([[7]]).tolist() == [[3]]


@pytest.mark.parametrize("batch", [1, 20, 3000])
def test_distances_far_from_the_origin_do_not_cancel(backend, batch):
    memory = ecore.EpisodicMemory(10, 2, backend=backend)
    memory.write([[10000, 10000], [10001, 10002], [0, 0]], [0, 0, 0])
    found = memory.query(np.full((batch, 2), 10000), k=2)
    assert found.distances.tolist() == [[0, 5]] * batch


def test_after_churn_live_keys_find_themselves_and_evicted_ones_are_gone(backend):
    memory = ecore.EpisodicMemory(100, 4, backend=backend)
    keys = random_keys(10_100)
    for start in range(0, len(keys), 505):
        handles = memory.write(keys[start : start + 505], np.arange(start, start + 505))
        memory.estimate(keys[0], touch=False)
    assert_array_equal(memory.lookup(keys), [math.nan] * 10_000 + list(range(10_000, 10_100)))
    assert_array_equal(memory.query(keys[-100:], k=1).handles[:, 0], handles[-100:])
    assert memory.query(keys[::20], k=3).values.min() >= 10_000


def play_gridworld(backend):
    """Episodic control on a grid whose cells have keys full of exact ties."""
    rng = np.random.default_rng(0)
    project = ecore.RandomProjection((2,), 12, seed=0)
    memory = ecore.EpisodicMemory(20, 12, 4, k=5, backend=backend)
    moves, history = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]]), []
    for _ in range(20):
        cell, steps = rng.integers(12, size=2), []
        for _ in range(15):
            key = project(cell + 100)
            values = memory.estimate(key)
            best = np.flatnonzero(values == values.max())
            action = rng.integers(4) if rng.random() < 0.2 else rng.choice(best)
            cell = np.clip(cell + moves[action], 0, 11)
            steps.append((key, action, cell.sum() / 7))
            history.append((action, values.tolist()))
        keys, actions, rewards = zip(*steps, strict=True)
        memory.write(keys, np.cumsum(rewards[::-1])[::-1], actions)
    assert memory.sizes.max() == memory.capacity
    return history


def test_a_seeded_run_picks_identical_actions_on_every_exact_backend(backend):
    assert play_gridworld(backend) == play_gridworld(ScanBackend)


def test_a_late_update_misses_the_entry_that_took_the_slot():
    memory = ecore.EpisodicMemory(1, 1)
    old, new = memory.write([[0], [1]], [1, 2])
    assert memory.set_values(old, 100) == 0
    assert memory.get(new)["value"] == 2
    for handle in old, -1, new + 1, 2**62:
        with pytest.raises(IndexError, match="stale"):
            memory.get([new, handle])


def test_negative_zero_matches_zero():
    memory = ecore.EpisodicMemory(4, 3)
    memory.write([0.0, -0.0, 0.0], 5)
    assert memory.lookup([-0.0, 0.0, -0.0]) == 5


def test_the_threshold_is_a_plain_distance_and_inclusive():
    memory = ecore.EpisodicMemory(4, 2, threshold=5)
    memory.write([0, 0], 1)
    assert_array_equal(memory.lookup([[3, 4], [3, 4.001]]), [1, math.nan])


def test_many_equal_keys_stay_quick_and_the_lowest_slot_matches():
    count = 50_000
    memory = ecore.EpisodicMemory(count, 2, backend="numpy")
    memory.write(np.ones((count, 2)), np.arange(count), merge=False)
    memory.write(random_keys(count - 5, 2), np.zeros(count - 5))
    assert memory.lookup([1, 1]) == count - 5


@pytest.mark.parametrize("kernel", ["inverse", "softmax"])
def test_weights_fall_with_distance_at_any_scale(kernel):
    for scale in 1, 1e16:
        memory = ecore.EpisodicMemory(4, 1, kernel=kernel)
        memory.write([[scale], [9 * scale]], [0, 1])
        assert 0 <= memory.estimate([0])[0] < 0.05


@pytest.mark.parametrize("update", ["mean", 0.5])
def test_huge_values_average_without_overflow(update):
    memory = ecore.EpisodicMemory(4, 1, update=update)
    memory.write([[0], [0], [1], [2]], [1.5e308, -1.5e308, 1.5e308, 1.5e308])
    assert_allclose(memory.estimate([[0], [5]]), [[0], [1e308]])


def test_one_key_gives_results_without_the_batch_axis():
    memory = ecore.EpisodicMemory(4, 2, 3, k=2)
    handle = memory.write([1, 2], 5, 1)
    assert np.shape(handle) == np.shape(memory.lookup([1, 2], 1)) == ()
    assert memory.estimate([1, 2]).tolist() == [0, 5, 0]
    assert memory.read([1, 2]).matched.tolist() == [False, True, False]
    assert memory.query([1, 2], 1).keys.tolist() == [[1, 2], [0, 0]]
    assert memory.get(handle)["key"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "awkward",
    [
        lambda array: array.tolist(),
        lambda array: array.astype(">f8"),
        lambda array: array.astype("f2"),
        lambda array: np.asfortranarray(array),
        lambda array: np.repeat(array, 2, axis=0)[::2],
        lambda array: array[:, None],
    ],
)
def test_arrays_as_users_have_them_work_like_clean_ones(awkward):
    keys, values, actions = np.arange(6).reshape(3, 2), np.array([4, 5, 6]), np.array([1, 0, 1])
    memory = ecore.EpisodicMemory(4, 2, 2)
    memory.write(*map(awkward, (keys, values, actions, values)))
    assert_array_equal(memory.lookup(keys, actions, values), values)
    assert_array_equal(memory.lookup(awkward(keys), awkward(actions)), values)


def test_inputs_are_copied_and_outputs_are_fresh():
    memory, keys = ecore.EpisodicMemory(4, 4), random_keys(2)
    memory.write(keys, [1, 2])
    keys[:] = 0
    memory.get(memory.handles())["key"][:] = 0
    first = memory.estimate(random_keys(2))
    memory.estimate(keys)
    assert first.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "actions are required", lambda m: m.write([0, 1], 1)),
        (ValueError, "actions are required", lambda m: m.lookup([0, 1])),
        (ValueError, "one action or 2", lambda m: m.query(np.eye(2), [0, 1, 0])),
        (ValueError, "actions must fit", lambda m: m.write([0, 1], 1, 0.5)),
        (IndexError, r"actions must be in \[0, 2\), got 2", lambda m: m.handles(2)),
        (ValueError, "values must have shape", lambda m: m.write(np.eye(2), [1], 0)),
        (ValueError, "values must be finite", lambda m: m.set_values(m.handles(), [1, math.nan])),
        (TypeError, "values must hold real", lambda m: m.write([0, 1], None, 0)),
        (ValueError, "written without ids", lambda m: m.write([0, 1], 1, 0, ids=3)),
        (ValueError, "written without ids", lambda m: m.estimate([0, 1], ids=3)),
        (ValueError, "keys must be finite", lambda m: m.estimate([[1, 0], [0, math.nan]])),
        (ValueError, "k must be at least 1", lambda m: m.query([0, 1], 0, k=0)),
        (ValueError, "lower k", lambda m: m.query(np.zeros((1000, 2)), 0, k=2**31 - 1)),
        (TypeError, "touch must be True or False", lambda m: m.estimate([1, 0], touch="no")),
    ],
)
def test_a_refused_call_names_its_fault_and_changes_nothing(error, message, call):
    memory = ecore.EpisodicMemory(2, 2, 2)
    handles = memory.write(np.eye(2), [3, 4], 0)
    with pytest.raises(error, match=message):
        call(memory)
    assert_array_equal(memory.handles(), handles)
    assert memory.get(handles)["value"].tolist() == [3, 4]


def test_ids_are_required_once_used_until_the_memory_is_cleared():
    memory = ecore.EpisodicMemory(2, 2)
    memory.write([0, 1], 1, ids=7)
    with pytest.raises(ValueError, match="ids are required"):
        memory.write([0, 1], 1)
    memory.clear()
    assert "id" not in memory.get(memory.write([0, 1], 1))


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"dim": 1.5},
        {"num_actions": 0},
        {"k": 0},
        {"update": "min"},
        {"update": 1.5},
        {"kernel": "gauss"},
        {"delta": 0},
        {"bandwidth": 0},
        {"threshold": -1},
        {"default": math.nan},
        {"best_actions": 3, "num_actions": 2},
        {"capacity": 2**31 - 1, "num_actions": 60_000},
    ],
)
def test_impossible_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ecore.EpisodicMemory(**{"capacity": 4, "dim": 2, **options})


def test_memory_is_committed_as_it_fills():
    memory = ecore.EpisodicMemory(500_000, 64, 2, backend="kdtree")
    empty = memory.nbytes
    memory.write(random_keys(2000, 64), np.zeros(2000), 0)
    assert empty < 1e6
    assert 2000 * 256 < memory.nbytes - empty < 4e6


def test_exact_matches_never_reach_the_backend(monkeypatch):
    monkeypatch.setattr(ScanBackend, "search", None)
    memory, keys = ecore.EpisodicMemory(9, 4, k=2, backend=ScanBackend), random_keys(9)
    memory.write(keys, np.arange(9))
    assert_array_equal(memory.estimate(keys)[:, 0], np.arange(9))
    assert np.isnan(memory.lookup(keys + 1)).all()


def test_a_backend_that_fails_on_a_later_action_changes_nothing(monkeypatch):
    memory = ecore.EpisodicMemory(9, 4, 2, k=2, threshold=0.1, backend=ScanBackend)
    handles = memory.write(random_keys(9), np.arange(9), [0] * 4 + [1] * 5)
    monkeypatch.setattr(ScanBackend, "before_search", lambda _, index: 1 / (len(index) - 5))
    with pytest.raises(ZeroDivisionError):
        memory.estimate(random_keys(3, seed=1))
    with pytest.raises(ZeroDivisionError):
        memory.write(random_keys(2, seed=1), [0, 0], [0, 1])
    assert_array_equal(memory.handles(), handles)


def test_a_backend_that_changes_the_memory_in_mid_search_is_caught(monkeypatch):
    memory = ecore.EpisodicMemory(9, 4, k=2, backend=ScanBackend)
    memory.write(random_keys(9), np.arange(9))
    monkeypatch.setattr(ScanBackend, "before_search", lambda *_: memory.clear())
    with pytest.raises(RuntimeError, match="changed the memory"):
        memory.estimate(np.zeros(4))


def test_an_interrupted_write_keeps_the_rows_that_it_completed():
    memory, keys = ecore.EpisodicMemory(10**6, 4, threshold=1e-9), random_keys(10**6)
    values = np.arange(len(keys), dtype=float)

    def interrupt_once_begun(*_):
        if len(memory):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt_once_begun)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            memory.write(keys, values)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert 0 < len(memory) < len(keys)
    assert_array_equal(memory.lookup(keys[: len(memory)]), values[: len(memory)])
