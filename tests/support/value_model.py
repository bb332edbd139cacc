"""Slow, obvious value memories: lists of entries, scanned in full, one row at a time."""

import math
from dataclasses import dataclass, field

import numpy as np


def unit(key):
    """A key of length 1. For keys on a small grid, this has the bits that ecore gives."""
    key = np.asarray(key, np.float64)
    return (key / np.linalg.norm(key, axis=-1, keepdims=True)).astype(np.float32)


def squared_distance(a, b):
    """Three squares, summed in ecore's order so that near ties between unit keys fall alike."""
    x, y, z = (a.astype(np.float64) - b) ** 2
    return float((x + z) + y)


@dataclass(eq=False)
class Entry:
    action: int
    slot: int
    key: np.ndarray
    value: float
    id: int | None = None
    internal: float = 0.0
    count: int = 1
    flags: set = field(default_factory=set)
    payload: object = None
    extras: object = None
    live: bool = True

    @property
    def total(self):
        return self.value + self.internal


class ValueModel:
    """Each table is a list of entries, the least recently used first."""

    def __init__(
        self,
        capacity,
        num_actions,
        *,
        k,
        update="max",
        kernel="uniform",
        delta=1e-3,
        bandwidth=1.0,
        threshold=0.0,
        default=0.0,
        alpha=0.0,
    ):
        self.capacity, self.k, self.update, self.kernel = capacity, k, update, kernel
        self.delta, self.bandwidth, self.threshold = delta, bandwidth, threshold
        self.default, self.alpha = default, alpha
        self.tables = [[] for _ in range(num_actions)]
        self.holes = [[] for _ in range(num_actions)]

    def entries(self):
        return [entry for table in self.tables for entry in table]

    def clear(self):
        for entry in self.entries():
            entry.live = False
        self.tables = [[] for _ in self.tables]
        self.holes = [[] for _ in self.tables]

    def remove(self, entry):
        entry.live = False
        self.tables[entry.action].remove(entry)
        self.holes[entry.action].append(entry.slot)

    def touch(self, entry):
        self.tables[entry.action].remove(entry)
        self.tables[entry.action].append(entry)

    def nearest(self, key, action, k, touch=False, radius=math.inf, among=None):
        """(squared distance, entry) pairs, ranked by distance and then slot."""
        entries = [entry for entry in self.tables[action] if among is None or entry in among]
        pairs = [(squared_distance(entry.key, key), entry) for entry in entries]
        pairs = [pair for pair in pairs if math.sqrt(pair[0]) <= radius]
        pairs = sorted(pairs, key=lambda pair: (pair[0], pair[1].slot))[:k]
        if touch:
            for _, entry in reversed(pairs):
                self.touch(entry)
        return pairs

    def match(self, key, action, id=None, touch=False):
        if id is not None:
            matches = [entry for entry in self.tables[action] if entry.id == id]
        else:
            pairs = self.nearest(key, action, 1)
            matches = [entry for squared, entry in pairs if math.sqrt(squared) <= self.threshold]
        entry = min(matches, key=lambda entry: entry.slot, default=None)
        if entry and touch:
            self.touch(entry)
        return entry

    def write(self, key, value, action, id=None, *, merge=True, internal=0.0, flag=None, **kept):
        """`kept` may hold the entry's payload and its extras."""
        entry = self.match(key, action, id, touch=True) if merge else None
        if entry is None:
            table = self.tables[action]
            slot = self.holes[action].pop() if self.holes[action] else len(table)
            if slot == self.capacity:
                evicted = table.pop(0)
                evicted.live, slot = False, evicted.slot
            table.append(Entry(action, slot, key.copy(), value, id, internal, flags={flag}, **kept))
            return table[-1]
        old = entry.value
        entry.count += 1
        entry.value = self._merged(old, value, entry.count)
        entry.internal += self.alpha * (internal - entry.internal)
        if entry.value > old:
            entry.flags.add(flag)
        if entry.value > old or self.update != "max":
            vars(entry).update(kept)
        if id is not None:
            entry.key = key.copy()
        return entry

    def _merged(self, old, new, count):
        if self.update == "max":
            return max(old, new)
        if self.update == "replace":
            return new
        if self.update == "mean":
            return old + (new - old) / count
        return old + self.update * (new - old)

    def weighted(self, key, action, touch):
        """(weight, entry) pairs over the k nearest, with weights that sum to 1."""
        pairs = self.nearest(key, action, self.k, touch)
        weigh = {
            "uniform": lambda squared: 1.0,
            "inverse": lambda squared: 1 / (squared + self.delta),
            "softmax": lambda squared: math.exp(-math.sqrt(squared) / self.bandwidth),
        }[self.kernel]
        total = sum(weigh(squared) for squared, _ in pairs)
        return [(weigh(squared) / total, entry) for squared, entry in pairs]

    def sources(self, key, action, id, touch):
        """The weighted entries behind an estimate, and whether the key matched."""
        if entry := self.match(key, action, id, touch):
            return [(1.0, entry)], True
        return self.weighted(key, action, touch), False

    def value(self, sources):
        return sum(weight * entry.total for weight, entry in sources) if sources else self.default
