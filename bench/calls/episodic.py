"""The calls of the memories, backends and trees, beside a dict and a brute-force search."""

from __future__ import annotations

import copy
import itertools
from typing import Any, ClassVar

import numpy as np

import ecore
from bench.calls.table import RESEEDING, SAVING, Rows, Scene, Size, both

DIM, K = 32, 11
COLUMNS: dict[str, Any] = {"payload_shape": (), "extras": ecore.Field()}


class Table:
    """Keys and values in arrays, with a dict for exact matches. It keeps no order of use."""

    def __init__(self, keys: Any) -> None:
        self.keys, self.values = keys.copy(), np.zeros(len(keys))
        self.norms = (keys * keys).sum(axis=1)
        self.slots = {key.tobytes(): slot for slot, key in enumerate(keys)}

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: Any) -> Any:
        return np.array([self.slots.get(key.tobytes(), -1) for key in keys])

    def lookup(self, keys: Any) -> Any:
        return self.values[self.find(keys)]

    def write(self, keys: Any, values: Any) -> None:
        slots = self.find(keys)
        self.values[slots] = np.maximum(self.values[slots], values)

    def get(self, slots: Any) -> tuple[Any, Any]:
        return self.keys[slots], self.values[slots]

    def set_keys(self, slots: Any, keys: Any) -> None:
        for slot, key in zip(slots.tolist(), keys, strict=True):
            self.slots.pop(self.keys[slot].tobytes(), None)
            self.slots[key.tobytes()] = slot
        self.keys[slots], self.norms[slots] = keys, (keys * keys).sum(axis=1)

    def search(self, queries: Any) -> tuple[Any, Any]:
        distances = self.norms - 2 * queries @ self.keys.T + (queries * queries).sum(1)[:, None]
        slots = np.argpartition(distances, K)[:, :K]
        return np.take_along_axis(distances, slots, 1), slots

    def estimate(self, queries: Any) -> Any:
        distances, slots = self.search(queries)
        weights = 1 / (np.abs(distances) + 1e-3)
        return (weights * self.values[slots]).sum(axis=1) / weights.sum(axis=1)

    def descend(self, slots: Any, gradients: Any) -> None:
        np.subtract.at(self.keys, slots, 1e-6 * gradients)
        np.subtract.at(self.values, slots, 1e-6 * gradients[..., 0])
        self.norms[slots] = (self.keys[slots] ** 2).sum(axis=-1)


class Keys(Scene):
    """Keys whose axes shrink as an embedding's do. Some of them are the arguments."""

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.count, self.batch = max(size.stored // 10, 200), size.batch // 32
        keys = self.rng.standard_normal((self.count + self.batch, DIM)) / np.arange(1, DIM + 1)
        self.all, self.queries = np.split(keys.astype(np.float32), [self.count])
        self.plain, self.zeros = Table(self.all), np.zeros(self.count)
        self.places = self.rng.permutation(self.count)[: self.batch]
        self.keys, self.numbers = self.all[self.places], self.rng.random(self.batch)
        self.arrays = {"keys": self.plain.keys, "values": self.plain.values}
        self.moved = itertools.cycle([self.queries, self.keys]).__next__
        self.gradients = self.rng.standard_normal((self.batch, K, DIM))
        self.neighbours = self.plain.search(self.queries)[1]


class Memory(Keys):
    """A subclass makes `ours`, and says how keys are written to it."""

    def make(self) -> Any:
        raise NotImplementedError

    def write(self, keys: Any, values: Any) -> Any:
        return self.ours.write(keys, values)

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.ours = self.make()
        self.handles = self.write(self.all, self.zeros)[self.places]
        #: A plain array for each of the columns that the memory keeps.
        self.arrays = self.ours.get(self.ours.handles())


def remove_and_write(s: Any) -> None:
    s.ours.remove(s.handles)
    s.handles = s.write(s.keys, s.numbers)


def search(s: Any) -> Any:
    return s.plain.search(s.queries)


def estimate(s: Any) -> Any:
    return s.plain.estimate(s.queries)


def set_values(s: Any) -> None:
    s.plain.values[s.places] = s.numbers


# The rows that come last move or forget entries, so each scene ends with them.
ENTRIES: Rows = {
    "__len__": both(lambda s, x: len(x)),
    "find": both(lambda s, x: x.find(s.keys)),
    "lookup": both(lambda s, x: x.lookup(s.keys)),
    "estimate": both(lambda s, x: x.estimate(s.queries)),
    "get": (
        lambda s: s.ours.get(s.handles),
        lambda s: {name: column[s.places] for name, column in s.arrays.items()},
    ),
    "handles": (lambda s: s.ours.handles(), lambda s: np.fromiter(s.plain.slots.values(), int)),
    **SAVING,
    # A copy that can find its keys again needs the dict too.
    "save ecore.load": (
        SAVING["save ecore.load"][0],
        lambda s: (s.save_arrays(), Table(s.load_arrays()["key"])),
    ),
    "__deepcopy__": (
        SAVING["__deepcopy__"][0],
        lambda s: (copy.deepcopy(s.arrays), s.plain.slots.copy()),
    ),
    "set_keys": (
        lambda s: [s.ours.set_keys(s.handles, keys) for keys in (s.queries, s.keys)],
        lambda s: [s.plain.set_keys(s.places, keys) for keys in (s.queries, s.keys)],
    ),
    "remove": (remove_and_write, lambda s: s.plain.set_keys(s.places, s.keys)),
    "clear": (lambda s: (s.ours.clear(), s.write(s.all, s.zeros)), lambda s: Table(s.all)),
}
VALUES: Rows = {
    "write": (lambda s: s.write(s.keys, s.numbers), lambda s: s.plain.write(s.keys, s.numbers)),
    "query": (lambda s: s.ours.query(s.queries), search),
    "set_values": (lambda s: s.ours.set_values(s.handles, s.numbers), set_values),
}
PAYLOADS: Rows = {
    "set_payloads": (lambda s: s.ours.set_payloads(s.handles, s.numbers), set_values),
    "set_extras": (lambda s: s.ours.set_extras(s.handles, s.numbers), set_values),
}


class WithPayloads(Memory):
    def write(self, keys: Any, values: Any) -> Any:
        return self.ours.write(keys, values, payloads=values, extras=values)


class Episodic(WithPayloads):
    of = "EpisodicMemory"
    rows: ClassVar[Rows] = {
        **VALUES,
        **PAYLOADS,
        "read": (lambda s: s.ours.read(s.queries), estimate),
        **ENTRIES,
    }

    def make(self) -> Any:
        return ecore.EpisodicMemory(self.count, DIM, k=K, **COLUMNS)


class CountBased(Memory):
    of = "CountBasedMemory"
    rows: ClassVar[Rows] = {
        **VALUES,
        "write_episode": (
            lambda s: s.ours.write_episode(s.keys, s.numbers),
            lambda s: s.plain.write(s.keys, np.cumsum(s.numbers[::-1])[::-1]),
        ),
        **ENTRIES,
    }

    def make(self) -> Any:
        # Like the dict, it matches only equal keys. A threshold would add a search to each write.
        return ecore.CountBasedMemory(self.count, DIM, k=K, threshold=0)

    def write(self, keys: Any, values: Any) -> Any:
        return self.ours.write(keys, values, values)


def backward(s: Any) -> tuple[Any, Any]:
    offsets = s.queries[:, None] - s.plain.keys[s.neighbours]
    pulls = s.numbers[:, None] * s.plain.values[s.neighbours] / ((offsets**2).sum(axis=2) + 1e-3)
    return (gradients := pulls[..., None] * offsets), -gradients.sum(axis=1)


class Dictionary(WithPayloads):
    of = "DifferentiableDictionary"
    rows: ClassVar[Rows] = {
        **VALUES,
        **PAYLOADS,
        **RESEEDING,
        "forward": (lambda s: s.ours.forward(s.queries), estimate),
        "backward": (lambda s: s.ours.backward(s.forward, s.numbers), backward),
        "apply_gradients": (
            lambda s: s.ours.apply_gradients(
                s.forward.neighbors.handles, s.gradients, learning_rate=1e-6
            ),
            lambda s: s.plain.descend(s.neighbours, s.gradients),
        ),
        "sample_keys": (
            lambda s: s.ours.sample_keys(s.batch),
            lambda s: s.plain.keys[s.rng.integers(s.count, size=s.batch)],
        ),
        "kernel_scale": (
            lambda s: s.ours.kernel_scale(s.batch + 1),
            lambda s: s.plain.search(s.plain.keys[s.rng.integers(s.count, size=s.batch + 1)]),
        ),
        **ENTRIES,
    }

    def make(self) -> Any:
        return ecore.DifferentiableDictionary(self.count, DIM, k=K, **COLUMNS)

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.forward = self.ours.forward(self.queries)


class Graph(Memory):
    of = "GraphMemory"
    rows: ClassVar[Rows] = {
        "add sweep": (
            lambda s: (s.write(s.keys, s.rng.random(s.batch)), s.ours.sweep(s.batch)),
            lambda s: s.plain.write(s.keys, s.rng.random(s.batch) + s.plain.lookup(s.keys[::-1])),
        ),
        "read": (lambda s: s.ours.read(s.queries), estimate),
        "edges": (
            lambda s: s.ours.edges(s.handles),
            lambda s: np.array([s.edges[place] for place in s.places.tolist()]),
        ),
        **ENTRIES,
    }

    def make(self) -> Any:
        self.edges = {place: (place, 0, place + 1, 1, 0.0) for place in range(self.count)}
        return ecore.GraphMemory(self.count, DIM, num_actions=1, k=K)

    def write(self, keys: Any, values: Any) -> Any:
        return self.ours.add(keys, np.zeros(len(keys), int), values, keys[::-1])


def observe_episode(s: Any) -> None:
    for keys in s.episode:
        s.ours.observe(keys)


def novelty(seen: Any, keys: Any) -> Any:
    distances = np.sort(((seen - keys) ** 2).sum(axis=2), axis=0)[:10]
    return 1 / (np.sqrt((1e-4 / (distances / distances.mean() + 1e-4)).sum(axis=0)) + 1e-3)


def observe_plainly(s: Any) -> None:
    for t in range(1, len(s.episode)):
        novelty(s.episode[:t], s.episode[t])


class Novelty(Scene):
    of = "EpisodicNovelty"
    rows: ClassVar[Rows] = {
        "__len__": (lambda s: len(s.ours), lambda s: len(s.episode)),
        "peek": (lambda s: s.ours.peek(s.episode[0]), lambda s: novelty(s.episode, s.episode[0])),
        "get": (lambda s: s.ours.get(s.handles), lambda s: s.episode.reshape(-1, DIM)[s.places]),
        "handles": (lambda s: s.ours.handles(), lambda s: np.arange(s.episode[..., 0].size)),
        **SAVING,
        "end_episodes observe": (
            lambda s: (s.ours.end_episodes(), observe_episode(s)),
            observe_plainly,
        ),
        "clear observe": (lambda s: (s.ours.clear(), observe_episode(s)), observe_plainly),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        envs = max(size.envs // 16, 2)
        self.episode, self.places = self.floats(20, envs, DIM), self.rng.permutation(20 * envs)
        self.ours = ecore.EpisodicNovelty(1000, DIM, num_envs=envs)
        observe_episode(self)
        self.handles, self.arrays = self.ours.handles()[self.places], {"keys": self.episode}


class Projection(Scene):
    of = "RandomProjection"
    rows: ClassVar[Rows] = {
        "__call__": (
            lambda s: s.ours(s.frames),
            lambda s: s.frames.reshape(len(s.frames), -1) @ s.arrays["weights"],
        ),
        **SAVING,
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.frames = self.floats(size.batch // 32, 84, 84)
        self.ours = ecore.RandomProjection((84, 84), 64)
        self.arrays = {"weights": self.floats(84 * 84, 64)}


def set_keys(s: Any) -> None:
    keys = s.moved()
    s.plain.keys[s.places], s.plain.norms[s.places] = keys, (keys * keys).sum(axis=1)


class Backend(Keys):
    of = "backends.KnnBackend"
    rows: ClassVar[Rows] = {
        "__len__": both(lambda s, x: len(x)),
        "search": (lambda s: s.ours.search(s.queries, K), search),
        "get": (lambda s: s.ours.get(s.places), lambda s: s.plain.keys[s.places]),
        "slots": (lambda s: s.ours.slots(), lambda s: np.flatnonzero(s.plain.norms >= 0)),
        "set": (lambda s: s.ours.set(s.places, s.moved()), set_keys),
        "remove set": (
            lambda s: (s.ours.remove(s.places), s.ours.set(s.places, s.moved())),
            lambda s: (s.plain.norms.__setitem__(s.places, np.inf), set_keys(s)),
        ),
        "clear set": (
            lambda s: (s.ours.clear(), s.ours.set(s.slots, s.all)),
            lambda s: Table(s.all),
        ),
        "backends.create set": (
            lambda s: ecore.backends.create("kdtree", s.count, DIM).set(s.slots, s.all),
            lambda s: Table(s.all),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.ours, self.slots = self.make(), np.arange(self.count)
        self.ours.set(self.slots, self.all)

    def make(self) -> Any:
        return ecore.backends.create("kdtree", self.count, DIM)


def scan_rows(name: str) -> Rows:
    """Another backend differs only in how it searches, and catches up on writes as it does."""
    return {
        f"search ({name})": Backend.rows["search"],
        f"set search ({name})": (
            lambda s: (s.ours.set(s.places, s.moved()), s.ours.search(s.queries, K)),
            lambda s: (set_keys(s), search(s)),
        ),
    }


class NumpyBackend(Backend):
    name, rows = "numpy", scan_rows("numpy")

    def make(self) -> Any:
        return ecore.backends.create(self.name, self.count, DIM)


class FaissBackend(NumpyBackend):
    name, rows = "faiss-cpu", scan_rows("faiss-cpu")


class TorchBackend(NumpyBackend):
    name, rows = "torch", scan_rows("torch")


def tree_rows(name: str, reduce: Any) -> Rows:
    """The baseline is the leaves alone, so it writes faster and reduces more slowly."""
    row = lambda s: getattr(s.ours, name)(1, s.end), lambda s: reduce(s.plain[1 : s.end])
    return {
        name: row,
        "reduce": (lambda s: s.ours.reduce(1, s.end), row[1]),
        "__len__": both(lambda s, x: len(x)),
        "__getitem__": both(lambda s, x: x[s.places]),
        "__setitem__": both(lambda s, x: x.__setitem__(s.places, s.numbers)),
        **SAVING,
        "clear __setitem__": (
            lambda s: (s.ours.clear(), s.ours.__setitem__(s.slots, s.plain)),
            lambda s: np.zeros(len(s.plain)).__setitem__(s.slots, s.plain),
        ),
    }


class Tree(Scene):
    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.plain, self.slots = self.rng.random(size.stored), np.arange(size.stored)
        self.places, self.end = self.rng.integers(size.stored, size=size.batch), size.stored - 1
        self.numbers, self.arrays = self.rng.random(size.batch), {"leaves": self.plain}
        self.ours = getattr(ecore, self.of)(size.stored)
        self.ours[self.slots] = self.plain


class SumTree(Tree):
    of = "SumSegmentTree"
    rows: ClassVar[Rows] = {
        "find_prefixsum_idx": (
            lambda s: s.ours.find_prefixsum_idx(s.numbers),
            lambda s: np.searchsorted(np.cumsum(s.plain), s.numbers),
        ),
        **tree_rows("sum", np.sum),
    }


class MinTree(Tree):
    of, rows = "MinSegmentTree", tree_rows("min", np.min)


class MaxTree(Tree):
    of, rows = "MaxSegmentTree", tree_rows("max", np.max)
