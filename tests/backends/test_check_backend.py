"""Each rule of the conformance suite catches a backend that breaks it."""

import threading

import numpy as np
import pytest

from ecore import testing
from ecore.backends._numpy import NumpyBackend


class KeepsTheFirstDuplicate(NumpyBackend):
    def set(self, slots, keys):
        super().set(slots[::-1], keys[::-1])


class PadsWithFloatMax(NumpyBackend):
    def search(self, queries, k, allow=None):
        distances, slots = super().search(queries, k, allow=allow)
        return np.minimum(distances, 3.4e38), slots


class ForgetsToSquare(NumpyBackend):
    def search(self, queries, k, allow=None):
        distances, slots = super().search(queries, k, allow=allow)
        return np.sqrt(distances), slots


class Mirror(NumpyBackend):
    """Sound: it searches a copy of the keys that its hooks keep."""

    def __init__(self, capacity, dim):
        super().__init__(capacity, dim)
        self.on_clear()

    def on_clear(self):
        self.copy = np.full((self.capacity, self.dim), np.inf)

    def on_set(self, slots, keys):
        self.copy[slots] = keys

    def on_remove(self, slots):
        self.copy[slots] = np.inf

    def scores(self, queries):
        return np.square(self.copy - queries[:, None]).sum(axis=2)

    def candidates(self, queries, k):
        return np.argsort(self.scores(queries), axis=1, kind="stable")[:, :k]


class IgnoresOverwrites(Mirror):
    def on_set(self, slots, keys):
        new = np.isinf(self.copy[slots, 0])
        super().on_set(slots[new], keys[new])


class KeepsTombstones(Mirror):
    def on_remove(self, slots):
        pass


class IgnoresClear(Mirror):
    def on_clear(self):
        if not hasattr(self, "copy"):
            super().on_clear()


class WearsOut(Mirror):
    writes = 0

    def on_set(self, slots, keys):
        self.writes += len(slots)
        if self.writes < 3 * self.capacity:
            super().on_set(slots, keys)


class WritesUntilTheBadRow(NumpyBackend):
    def set(self, slots, keys):
        for slot, key in zip(slots, keys, strict=True):
            super().set(slot, key)


class AcceptsNan(NumpyBackend):
    def search(self, queries, k, allow=None):
        return super().search(np.nan_to_num(queries), k, allow=allow)


class IgnoresMasks(NumpyBackend):
    def _search_allowed(self, queries, k, mask):
        return self.search(queries, k)


class NeedsArrays(NumpyBackend):
    def set(self, slots, keys):
        super().set(slots, keys.astype(np.float32))


class ReusesItsOutput(NumpyBackend):
    last = None

    def search(self, queries, k, allow=None):
        distances, slots = super().search(queries, k, allow=allow)
        if self.last is None:
            self.last = distances
        self.last[:] = distances
        return self.last, slots


class SharesItsCopy(Mirror):
    shared = np.full((200, 5), np.inf)

    def on_clear(self):
        self.copy = self.shared


class BoundToItsThread(Mirror):
    def on_set(self, slots, keys):
        if threading.current_thread() is threading.main_thread():
            super().on_set(slots, keys)


class BreaksTiesUpwards(Mirror):
    def candidates(self, queries, k):
        order = np.argsort(self.scores(queries)[:, ::-1], axis=1, kind="stable")
        return self.capacity - 1 - order[:, :k]


class TrustsFloat32Products(Mirror):
    def scores(self, queries):
        keys = self.copy.astype(np.float32)
        return (keys * keys).sum(axis=1) - 2 * queries @ keys.T


class StopsAt2048(Mirror):
    def candidates(self, queries, k):
        return super().candidates(queries, min(k, 2048))


class MissesOneInTen(Mirror):
    exact = False
    min_recall = 0.4

    def candidates(self, queries, k):
        found = super().candidates(queries, k + 1)
        return found[:, 1:] if k == 10 else found


class KeepsItsFirstAxes(Mirror):
    """Searches only along the axes on which its first keys were widest."""

    exact = False
    min_recall = 0.7
    axes = None

    def scores(self, queries):
        if self.axes is None:
            self.axes = np.argsort(self.get(self.slots()).std(axis=0))[-12:]
        return np.square(self.copy[:, self.axes] - queries[:, None, self.axes]).sum(axis=2)


class OverridesSetAndNotItsHook(NumpyBackend):
    def __init__(self, capacity, dim):
        super().__init__(capacity, dim)
        self.rows = np.zeros((capacity, dim))

    def set(self, slots, keys):
        with self._keys.lock:
            super().set(slots, keys)
            self.rows[slots] = self.get(slots)

    def candidates(self, queries, k):
        slots = self.slots()
        distances = np.square(queries[:, None] - self.rows[slots]).sum(axis=2)
        return slots[np.argsort(distances, axis=1, kind="stable")[:, :k]]


BROKEN = [
    (IgnoresMasks, "filters"),
    (OverridesSetAndNotItsHook, "memory_writes"),
    (KeepsTheFirstDuplicate, "storage"),
    (PadsWithFloatMax, "padding"),
    (ForgetsToSquare, "neighbours"),
    (IgnoresOverwrites, "overwriting"),
    (KeepsTombstones, "removal"),
    (IgnoresClear, "clearing"),
    (WearsOut, "churn"),
    (WritesUntilTheBadRow, "refusal"),
    (AcceptsNan, "refusal"),
    (NeedsArrays, "arrays"),
    (ReusesItsOutput, "fresh_outputs"),
    (SharesItsCopy, "independence"),
    (BoundToItsThread, "threads"),
    (BreaksTiesUpwards, "ties"),
    (TrustsFloat32Products, "precision"),
    (StopsAt2048, "large_calls"),
    (KeepsItsFirstAxes, "lasting_recall"),
]


@pytest.mark.parametrize(("cls", "rule"), BROKEN)
def test_a_rule_catches_its_fault(cls, rule, monkeypatch):
    monkeypatch.setattr(testing, "_RULES", (getattr(testing, f"_{rule}"),))
    monkeypatch.setattr(testing, "_EXACT_RULES", ())
    with pytest.raises(AssertionError, match=f"backend '{cls.__name__}' breaks the rule '{rule}'"):
        testing.check_backend(cls)


def test_every_rule_runs_and_has_a_fault_to_catch():
    rules = {
        rule.__name__ for rule in testing._RULES + testing._EXACT_RULES + testing._APPROXIMATE_RULES
    }
    assert rules == {f"_{rule}" for _, rule in BROKEN}


def test_the_class_under_the_broken_ones_is_sound():
    assert testing.check_backend(Mirror) == 1.0


def test_an_approximate_backend_is_held_to_its_own_recall(monkeypatch):
    assert testing.check_backend(MissesOneInTen) == pytest.approx(0.9)
    monkeypatch.setattr(MissesOneInTen, "min_recall", 0.95)
    with pytest.raises(AssertionError, match=r"recall is 0.9.*below its min_recall of 0.95"):
        testing.check_backend(MissesOneInTen)
    monkeypatch.setattr(MissesOneInTen, "exact", True)
    with pytest.raises(AssertionError, match=r"'neighbours'.*but the nearest are at"):
        testing.check_backend(MissesOneInTen)
