"""GraphMemory agrees with its slow model, and with a twin that keeps being saved and loaded."""

import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ecore
from tests.support.graph_model import GraphModel, assert_agrees

ACTIONS = 2
SETTINGS = {
    "max": {"backup": "max", "gamma": 0.9, "budget": 2},
    "max-cycles-threshold": {"backup": "max", "gamma": 1.0, "budget": 5, "threshold": 1.0},
    "expected": {"backup": "expected", "gamma": 0.9, "budget": 3, "default": np.inf},
    "expected-threshold": {"backup": "expected", "budget": 0, "threshold": 1.5, "tolerance": 0.05},
    "pseudo-counts": {"backup": "expected", "budget": 1, "pseudo_counts": True, "bandwidth": 2.0},
}


class Trial:
    """Makes the same random calls on a memory and on its model.

    Keys lie on a small lattice, so that states recur and distances tie.
    """

    def __init__(self, seed, capacity, with_ids, options, backend="kdtree"):
        self.rng = np.random.default_rng(seed)
        self.with_ids = with_ids
        self.memory = ecore.GraphMemory(capacity, 2, ACTIONS, k=3, backend=backend, **options)
        self.model = GraphModel(capacity, ACTIONS, k=3, **options)

    def states(self, count):
        keys = self.rng.integers(4, size=(count, 2)).astype(float)
        return keys, self.rng.integers(16, size=count) if self.with_ids else None

    def add(self):
        count = self.rng.choice([0, 1, 1, 2, 3, 12])
        keys, ids = self.states(count + 1)
        actions, rewards = self.rng.integers(ACTIONS, size=count), self.rng.normal(size=count)
        steps = keys[:-1], actions, rewards, keys[1:], self.rng.random(count) < 0.2
        names = {} if ids is None else {"ids": ids[:-1], "next_ids": ids[1:]}
        self.model.add(*steps, **names)
        return self.memory.add(*steps, **names)

    def sweep(self):
        budget = self.rng.integers(8)
        assert self.memory.sweep(budget) == self.model.sweep(budget)

    def queries(self):
        keys, ids = self.states(3)
        ids = ids if self.rng.random() < 0.8 else None
        rows = list(zip(keys, [None] * 3 if ids is None else ids, strict=True))
        return keys, ids, rows, self.rng.random() < 0.7

    def lookup(self):
        keys, ids, rows, touch = self.queries()
        values = self.memory.lookup(keys, ids, touch=touch)
        expected = [self.model.lookup(*row, touch) for row in rows]
        np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-9)
        return values

    def read(self):
        keys, ids, rows, touch = self.queries()
        reading = self.memory.read(keys, ids, touch=touch)
        expected = zip(*(self.model.read(*row, touch) for row in rows), strict=True)
        got = reading.values, reading.counts, reading.open, reading.matched
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(reading.bonuses, reading.counts < 1)
        return np.concatenate([np.ravel(part) for part in reading])

    def set_keys(self):
        rows = self.rng.permutation(len(self.memory))[:2]
        keys, _ = self.states(len(rows))
        assert self.memory.set_keys(self.memory.handles()[rows], keys) == len(rows)
        for row, key in zip(rows, keys, strict=True):
            self.model.states[self.model.order[row]].key = key

    def find(self):
        keys, ids, rows, _ = self.queries()
        found = self.memory.find(keys, ids=ids)
        slot_of = {-1: None, **dict(zip(self.memory.handles(), self.model.order, strict=True))}
        assert [slot_of[handle] for handle in found] == [self.model.match(*row) for row in rows]
        return found

    def remove(self):
        rows = self.rng.permutation(len(self.memory))[: self.rng.choice([1, 2, 5])]
        handles = self.memory.handles()[rows]
        assert self.memory.remove([-1, *handles, *handles]) == len(rows)
        for slot in [self.model.order[row] for row in rows]:
            self.model.remove(slot)

    def clear(self):
        self.memory.clear()
        self.model.clear()

    def random_call(self):
        calls = [self.add, self.sweep, self.lookup, self.read, self.set_keys, self.clear]
        calls += [self.find, self.remove]
        return self.rng.choice(calls, p=[0.45, 0.08, 0.07, 0.17, 0.05, 0.01, 0.05, 0.12])()


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_agrees_with_the_model_under_heavy_eviction(backend, setting, with_ids):
    for capacity in (2, 7):
        trial = Trial(capacity, capacity, with_ids, SETTINGS[setting], backend)
        for _ in range(60):
            trial.random_call()
            assert_agrees(trial.memory, trial.model)


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_resumed_run_is_bit_identical(setting, with_ids, tmp_path):
    steady, resumed = (Trial(1, 9, with_ids, SETTINGS[setting]) for _ in range(2))
    stops = np.random.default_rng(2)
    for _ in range(80):
        np.testing.assert_array_equal(steady.random_call(), resumed.random_call())
        if stops.random() < 0.1:
            resumed.memory.save(tmp_path / "graph")
            backend = stops.choice(["numpy", "kdtree"]).item()
            resumed.memory = ecore.load(tmp_path / "graph", backend=backend)
    resumed.memory.save(tmp_path / "graph")
    resumed.memory = ecore.load(tmp_path / "graph", backend="kdtree")
    assert pickle.dumps(steady.memory) == pickle.dumps(resumed.memory)


KEY = [0.0, 0.0]
BAD_CALLS = [
    lambda m: m.add([KEY, [9, 9]], [0, ACTIONS], [0, 0], [KEY, KEY]),
    lambda m: m.add([KEY, [9, 9]], 0, [0, np.nan], [KEY, KEY]),
    lambda m: m.add([KEY, [9, 9]], 0, [0, 0], [KEY, [np.inf, 0]]),
    lambda m: m.add([KEY, [9, 9]], 0, [0, 0], [KEY]),
    lambda m: m.add(KEY, 0, 0, KEY, ids=3),
    lambda m: m.add(KEY, 0, 0, KEY, 0.5),
    lambda m: m.read([0, 0, 0]),
    lambda m: m.sweep(-1),
    lambda m: m.find(KEY, 0),
    lambda m: m.remove([*m.handles(), 0.5]),
    lambda m: m.get([-1]),
    lambda m: m.edges(2**62),
    lambda m: m.set_keys(m.handles(), np.zeros((len(m) + 1, 2))),
]


class GraphMachine(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 2**32),
        capacity=st.integers(2, 17),
        with_ids=st.booleans(),
        setting=st.sampled_from(list(SETTINGS)),
    )
    def start(self, seed, capacity, with_ids, setting):
        self.trial = Trial(seed, capacity, with_ids, SETTINGS[setting])

    @rule(name=st.sampled_from(["add", "sweep", "lookup", "read", "set_keys", "find", "remove"]))
    def valid_call(self, name):
        getattr(self.trial, name)()

    @rule()
    def add(self):
        self.trial.add()

    @rule(call=st.sampled_from(BAD_CALLS))
    def refused_call(self, call):
        with pytest.raises((ValueError, IndexError, TypeError)):
            call(self.trial.memory)

    @rule()
    def copy(self):
        self.trial.memory = pickle.loads(pickle.dumps(self.trial.memory))

    @invariant()
    def agrees(self):
        assert_agrees(self.trial.memory, self.trial.model)


TestGraphMachine = GraphMachine.TestCase
