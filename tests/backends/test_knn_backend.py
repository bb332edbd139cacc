"""The contract of every backend, and what the base class promises to plug-ins."""

import copy
import pickle
import signal

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import ecore
from ecore.backends import KnnBackend, create
from ecore.testing import check_backend
from tests.support.backend_model import assert_exact, assert_passes_after_fork, filled, normal
from tests.support.interrupts import assert_ctrl_c_ends


def test_it_passes_the_conformance_suite(backend):
    assert check_backend(backend) == 1.0


def test_every_backend_gives_the_same_bits(backend, simd):
    keys = normal(3000, 37) * 50 + 1000
    assert_exact(filled(backend, keys), keys[:40] + normal(40, 37, seed=1), 11)


@pytest.mark.parametrize("batch", [1, 20, 100_000])
def test_distances_do_not_cancel(backend, batch):
    keys = np.array([[10000, 10000], [10001, 10002], *[[-10000, i] for i in range(30)]])
    distances, slots = filled(backend, keys).search(np.tile(keys[0], (batch, 1)), 2)
    assert (distances == [0, 5]).all()
    assert (slots == [0, 1]).all()


def test_a_forked_child_gives_the_same_answer(backend):
    ecore.set_num_threads(2)
    index = filled(backend, normal(5000, 16))
    assert_exact(index, normal(64, 16, seed=1), 5)
    assert_passes_after_fork(lambda: assert_exact(index, normal(64, 16, seed=1), 5))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_a_copy_holds_the_same_keys_and_is_independent(backend, clone):
    index = filled(backend, normal(100, 3), capacity=200)
    index.remove([5])
    twin = clone(index)
    index.clear()
    assert (twin.name, twin.capacity, len(twin)) == (backend, 200, 99)
    np.testing.assert_array_equal(twin.get(twin.slots()), np.delete(normal(100, 3), 5, axis=0))
    assert_exact(twin, normal(10, 3), 4)


def test_memory_is_committed_as_it_fills(backend):
    index = create(backend, 2_000_000, 64)
    assert index.nbytes < 1e6
    index.set(np.arange(10_000), normal(10_000, 64))
    index.search(normal(1, 64), 1)
    assert 2.56e6 <= index.nbytes < 10e6


def test_it_follows_a_model_under_valid_and_invalid_calls(backend):
    slots = st.lists(st.integers(0, 59), max_size=30)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.index, self.model = create(backend, 60, 3), {}

        @rule(slots=slots, seed=st.integers(0, 99), offset=st.sampled_from([0, 0, 4096]))
        def set(self, slots, seed, offset):
            keys = np.round(normal(len(slots), 3, seed) * 2) + offset
            self.index.set(slots, keys)
            self.model.update(zip(slots, keys.tolist(), strict=True))

        @rule(slots=slots)
        def remove(self, slots):
            self.index.remove(slots[:8])
            self.model = {slot: key for slot, key in self.model.items() if slot not in slots[:8]}

        @rule(now=st.sampled_from([False, False, False, True]))
        def clear(self, now):
            if now:
                self.index.clear()
                self.model = {}

        @rule(slots=slots, bad=st.sampled_from([(60, 0), (-1, 0), (0, np.nan), (0, 2e17)]))
        def refuse(self, slots, bad):
            with pytest.raises((IndexError, ValueError)):
                self.index.set([*slots, bad[0]], [[1, 1, 1]] * len(slots) + [[1, 1, bad[1]]])

        @rule(query=st.tuples(*[st.integers(-3, 3)] * 3), k=st.integers(1, 6))
        def search(self, query, k):
            ranked = sorted(
                (sum((a - b) ** 2 for a, b in zip(query, key, strict=True)), slot)
                for slot, key in self.model.items()
            )
            distances, slots = self.index.search(query, k)
            assert (
                list(zip(distances[0], slots[0], strict=True)) == (ranked + [(np.inf, -1)] * k)[:k]
            )

        @invariant()
        def holds_the_model(self):
            assert self.index.slots().tolist() == sorted(self.model)
            assert self.index.get(list(self.model)).tolist() == list(self.model.values())

    run_state_machine_as_test(Machine)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: create("numpy", 0, 2), ValueError, "capacity must be at least 1, got 0"),
        (lambda index: create("numpy", 5, 2.5), ValueError, "dim must be an integer"),
        (lambda index: create("numpy", 2e9, 1e6), ValueError, "GB when full.*lower the capacity"),
        (lambda index: create("numpy", 5, 2, leaf=3), TypeError, "leaf"),
        (lambda index: index.set([True], [[1, 2]]), TypeError, "slots must hold integers"),
        (lambda index: index.set([0, 1], [1, 2]), ValueError, "one row per slot, 2, got 1"),
        (lambda index: index.get([1, 9]), IndexError, "slots must hold keys, but 9 is empty"),
        (lambda index: index.remove([1, 10]), IndexError, r"slots must be in \[0, 10\), got 10"),
        (lambda index: index.search([1, 2], 1.5), ValueError, "k must be an integer"),
        (lambda index: index.search([1, 2], None), TypeError, "k must be an integer"),
        (lambda index: index.search(np.ones((999, 2)), 2e9), ValueError, "lower k"),
        (lambda index: index.search("ab", 1), TypeError, "queries must hold real numbers"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    index = filled("numpy", normal(4, 2), capacity=10)
    with pytest.raises(error, match=message):
        call(index)
    np.testing.assert_array_equal(index.get(index.slots()), normal(4, 2))


def test_one_slot_needs_no_batch_axis():
    index = create("numpy", 4, 2)
    index.set(3, [1, 2])
    assert index.get(3).tolist() == [1, 2]
    assert repr(index) == "<numpy backend: 1 of 4 keys, width 2>"
    index.remove(np.int8(3))
    assert len(index) == 0


@pytest.mark.parametrize(("name", "dim", "scale"), [("numpy", 64, 1), ("kdtree", 2, 0)])
def test_ctrl_c_ends_a_long_search(name, dim, scale):
    """Equal keys are the worst case of an index, which can then skip none of them."""
    keys = filled(name, scale * normal(100_000, dim))._keys
    queries = normal(60_000, dim)  # Minutes of work.
    assert_ctrl_c_ends(lambda: keys.search(queries, 1))
    assert keys.search(scale * queries[7], 1)[1] == scale * 7


@pytest.mark.parametrize("dim", [32, 64])  # The tree answers the first, and a product the second.
def test_a_batch_among_tied_keys_looks_for_signals_as_often_as_a_scan(dim):
    ecore.set_num_threads(1)
    index, looks = filled("kdtree", np.zeros((100_000, dim))), []
    queries = normal(128, dim)
    before = signal.signal(signal.SIGALRM, lambda *_: looks.append(1))
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
        slots = index.search(queries, 2)[1]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert (slots == [0, 1]).all()
    assert len(looks) >= 3


class Recorder(KnnBackend):
    def __init__(self, capacity, dim):
        super().__init__(capacity, dim)
        self.calls, self.failure, self.answer = [], None, None

    def on_set(self, slots, keys):
        if self.failure:
            raise self.failure
        self.calls.append(("set", dict(zip(slots.tolist(), keys[:, 0].tolist(), strict=True))))

    def on_remove(self, slots):
        self.calls.append(("remove", slots.tolist()))

    def on_clear(self):
        self.calls.append("clear")

    def candidates(self, queries, k):
        assert not queries.flags.writeable
        return [self.slots()] if self.answer is None else self.answer

    def calls_by_a_search(self):
        self.calls = []
        self.search([0], 1)
        return self.calls


@pytest.fixture
def recorder():
    index = filled(Recorder, np.array([[0], [10], [20], [30]]), capacity=8)
    assert index.calls_by_a_search() == [("set", {0: 0, 1: 10, 2: 20, 3: 30})]
    return index


def test_hooks_hear_only_the_net_change(recorder):
    recorder.set([1, 1, 5, 6], [[11], [12], [50], [60]])
    recorder.remove([0, 2, 5, 7])
    recorder.set([2], [[21]])
    assert recorder.calls_by_a_search() == [("remove", [0]), ("set", {1: 12, 6: 60, 2: 21})]
    assert recorder.calls_by_a_search() == []


def test_hooks_start_afresh_after_a_clear(recorder):
    recorder.clear()
    recorder.set([0, 4, 5], [[1], [2], [3]])
    recorder.remove([0])
    assert recorder.calls_by_a_search() == ["clear", ("set", {4: 2, 5: 3})]


def test_a_failed_hook_loses_nothing(recorder):
    recorder.set([1], [[11]])
    recorder.failure = OSError("the disk is gone")
    with pytest.raises(OSError, match="the disk is gone"):
        recorder.search([0], 1)
    recorder.failure = None
    assert recorder.calls_by_a_search() == ["clear", ("set", {0: 0, 1: 11, 2: 20, 3: 30})]


def test_candidates_are_cleaned_and_ranked(recorder):
    recorder.answer = [[3, -1, 7, 3, 2**62, -(2**62), 1]]
    distances, slots = recorder.search([0], 3)
    assert (distances.tolist(), slots.tolist()) == ([[100, 900, np.inf]], [[1, 3, -1]])
    recorder.answer = np.zeros((1, 0), int)
    assert recorder.search([0], 2)[1].tolist() == [[-1, -1]]


@pytest.mark.parametrize("answer", [[0, 1], [[0], [1]], [[0.5]], "none"])
def test_misshapen_candidates_name_the_backend(recorder, answer):
    recorder.answer = answer
    with pytest.raises((TypeError, ValueError), match="candidates of the backend 'Recorder'"):
        recorder.search([0], 1)
