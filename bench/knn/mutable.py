"""The indexes that can follow an agent's writes, behind one interface, and the peers' tuning.

Each holds a full table as a ring, whose oldest key is in slot 0 when it is made.
"""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import faiss
import numpy as np
import rabitqlib

from bench.data.keys import Keys
from bench.knn.tuned import K, Task, write_whole

PROBES = 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 40, 50, 64, 80, 100, 128, 180, 256, 512
KEYS_IN_CELL = 200, 800


class Index(Protocol):
    def search(self, queries: Keys) -> np.ndarray:
        """The K nearest keys' slots, or numbers that equal them modulo the table's size."""

    def overwrite(self, writes: np.ndarray, slots: np.ndarray, keys: Keys) -> None:
        """Replaces the keys in these slots. `writes` counts the overwrites, from 0."""


class Ours:
    def __init__(self, index: Any) -> None:
        self.index = index

    def search(self, queries: Keys) -> np.ndarray:
        return self.index.search(queries, K)[1]

    def overwrite(self, writes: np.ndarray, slots: np.ndarray, keys: Keys) -> None:
        self.index.set(slots, keys)


def centroids(keys: Keys, cells: int) -> Keys:
    """Fitted to the very keys that the race starts with, and cached."""
    path = Task(keys, keys[:0], None).path(f"centroids-{cells}", faiss.__version__, ".f32")
    if not path.exists():
        means = faiss.Kmeans(keys.shape[1], cells, niter=10, max_points_per_centroid=100, seed=0)
        means.train(keys)
        write_whole(path, means.centroids.tofile)
    return np.fromfile(path, np.float32).reshape(cells, -1)


class Rabitq:
    name, version, variants = "rabitqlib", importlib.metadata.version("rabitqlib"), (7, 32)

    def __init__(self, keys: Keys, cells: int, bits: int) -> None:
        self.index = rabitqlib.IvfIndex(keys.shape[1], cells, nbits=bits, seed=0)
        self.index.set_centroids(centroids(keys, cells))
        self.index.add(keys, num_threads=1, fast_quantization=True)
        self.probes = 1

    def search(self, queries: Keys) -> np.ndarray:
        return self.index.search(queries, K, self.probes)[0]

    def overwrite(self, writes: np.ndarray, slots: np.ndarray, keys: Keys) -> None:
        self.index.remove(writes)
        self.index.add(keys, num_threads=1, fast_quantization=True)


class FaissCells:
    name, version, variants = "FAISS IVF,Flat", faiss.__version__, (0,)

    def __init__(self, keys: Keys, cells: int, variant: int) -> None:
        self.index = faiss.index_factory(keys.shape[1], self.recipe(keys.shape[1], cells))
        self.cells = faiss.extract_index_ivf(self.index)
        self.cells.quantizer.add(centroids(keys, cells))
        faiss.cvar.distance_compute_blas_threshold = 20
        self.index.train(keys[:: 1 + len(keys) // 8192])
        self.index.add(keys)
        self.prepare(variant)

    def recipe(self, dim: int, cells: int) -> str:
        return f"IVF{cells},Flat"

    def prepare(self, variant: int) -> None:
        self.index.set_direct_map_type(faiss.DirectMap.Array)

    probes = property(fset=lambda self, probes: setattr(self.cells, "nprobe", probes))

    def search(self, queries: Keys) -> np.ndarray:
        return self.index.search(queries, K)[1]

    def overwrite(self, writes: np.ndarray, slots: np.ndarray, keys: Keys) -> None:
        self.index.update_vectors(slots, keys)


class FaissCodes(FaissCells):
    """It cannot overwrite a key, so it races only where nothing is written."""

    name, variants = "FAISS IVF,PQx4fs,RFlat", (4, 10)

    def recipe(self, dim: int, cells: int) -> str:
        return f"IVF{cells},PQ{dim // 2}x4fs,RFlat"

    def prepare(self, variant: int) -> None:
        self.index.k_factor = variant


class Work:
    """Some of an agent's steps. Each searches for `batch` keys, and may then write them."""

    def __init__(self, size: int, written: int, keys: Keys, batch: int, writes: bool) -> None:
        self.size, self.keys, self.batch, self.writes = size, keys, batch, writes
        numbers = written + np.arange(len(keys))
        parts = (np.split(rows, len(keys) // batch) for rows in (numbers, numbers % size, keys))
        self.steps = list(zip(*parts, strict=True))
        self.truth = np.empty((0, K), np.int64)

    def run(self, index: Index, part: slice = slice(None)) -> list[np.ndarray]:
        found = []
        for step in self.steps[part]:
            found.append(index.search(step[2]))
            if self.writes:
                index.overwrite(*step)
        return found

    def recalls(self, found: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Of each query."""
        slots = np.where(found < 0, -1, found % self.size)
        return (self.truth[rows, :, None] == slots[:, None]).any(axis=2).mean(axis=1)


def _recall_by_probes(peer: Any, work: Work) -> np.ndarray:
    """Plays the work once, and tries every fourth query until it has found all its neighbours."""
    recalls = np.ones((len(work.keys), len(PROBES)))
    for number, step in enumerate(work.steps):
        first = number * work.batch
        for row in range(first + -first % 4, first + work.batch, 4):
            for column, peer.probes in enumerate(PROBES):
                rows = slice(row, row + 1)
                recalls[row, column] = work.recalls(peer.search(work.keys[rows]), rows)[0]
                if recalls[row, column] == 1:
                    break
        if work.writes:
            peer.overwrite(*step)
    return recalls[::4].mean(axis=0)


def _trials(
    kind: Any, keys: Keys, works: list[Work], recall: float
) -> Iterator[tuple[int, float, dict[str, int]]]:
    """For each setting and each work in which it reaches the recall: the work, and its cost."""
    for size, variant in itertools.product(KEYS_IN_CELL, kind.variants):
        cells = max(2, len(keys) // size)
        peer = kind(keys, cells, variant)
        for number, work in enumerate(works):
            enough = np.flatnonzero(_recall_by_probes(peer, work) >= recall)
            if len(enough) == 0:
                continue
            peer.probes = probes = PROBES[enough[0]]
            few = work.keys[:: 1 + len(work.keys) // 200]
            start = time.thread_time()
            for queries in [few] if work.batch > 1 else few[:, None]:
                peer.search(queries)
            cost = time.thread_time() - start
            yield number, cost, {"cells": cells, "variant": variant, "probes": probes}


def tuned(
    kind: Any, keys: Keys, works: list[Work], recall: float
) -> list[Callable[[], Any] | None]:
    """For each of some works, played in turn: what makes the fastest peer of this kind that reaches
    the recall in it, with the earlier works' writes made; or None if no setting does.
    """

    def tune() -> tuple[Any, float]:
        trials = sorted(_trials(kind, keys, works, recall), key=lambda trial: -trial[1])
        return {str(number): settings for number, _, settings in trials}, recall

    def make(number: int) -> Any:
        settings = best[str(number)]
        peer = kind(keys, settings["cells"], settings["variant"])
        for earlier in works[:number]:
            peer.overwrite(*map(np.concatenate, zip(*earlier.steps, strict=True)))
        peer.probes = settings["probes"]
        print(f"  ({kind.name} has {settings})", flush=True)
        return peer

    task = Task(keys, np.concatenate([work.keys for work in works]), None)
    best, _ = task.tuning(f"{kind.__name__}-{recall}", kind.version, tune)
    return [functools.partial(make, n) if str(n) in best else None for n in range(len(works))]
