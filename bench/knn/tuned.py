"""The kNN peers that have settings, each tuned on the very queries that it will be timed on.

Settings and hnswlib's graphs are cached, under a name made of the library's version and the data.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import hnswlib
import numpy as np

from bench.data.atari import CACHE
from bench.data.keys import Keys

K = 11
K_FACTORS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256
EFS = 11, 14, 17, 20, 25, 30, 40, 50, 60, 80, 100, 130, 160, 200, 300, 400, 600, 1000, 2000
LEVELS = 2, 4, 8, 16, 32
BLOCKS = 128, 512, 2048
HNSWLIB = importlib.metadata.version("hnswlib")


class Tuned(NamedTuple):
    """A peer's search for K neighbours, and what its tuning chose."""

    search: Callable[[Keys], Any]
    settings: dict[str, int]
    recall: float


class Task:
    """Keys and queries to tune on. `exact` gives the true (distances, slots) of some queries."""

    def __init__(self, keys: Keys, queries: Keys, exact: Callable[[Keys], Any]) -> None:
        self.keys, self.queries, self._exact = keys, queries, exact
        self.dim = keys.shape[1]

    @functools.cached_property
    def _farthest(self) -> np.ndarray:
        return self._exact(self.queries)[0][:, -1:]

    def recall(self, slots: np.ndarray) -> float:
        """The share of these neighbours that are as near as the true K-th, so ties count."""
        gaps = self.keys[slots].astype(np.float64) - self.queries[:, None]
        near = np.square(gaps).sum(axis=-1) <= self._farthest * (1 + 1e-12)
        return float(np.mean(near & (slots >= 0)))

    def path(self, peer: str, version: str, suffix: str) -> Path:
        sample = self.keys[:: 1 + len(self.keys) // 1000]
        digest = hashlib.sha256(sample.tobytes() + self.queries.tobytes()).hexdigest()[:12]
        folder = CACHE / "peers"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{peer}-{version}-{len(self.keys)}x{self.dim}-{digest}{suffix}"

    def tuning(
        self, peer: str, version: str, tune: Callable[[], tuple[dict[str, int], float]]
    ) -> tuple[dict[str, int], float]:
        """The settings and recall that `tune` gives, or gave in an earlier run."""
        path = self.path(peer, version, ".json")
        if not path.exists():
            write_whole(path, lambda partial: partial.write_text(json.dumps(tune())))
        settings, recall = json.loads(path.read_text())
        return settings, recall

    def least(
        self, name: str, values: Iterable[int], find: Callable[[int], np.ndarray], recall: float
    ) -> tuple[dict[str, int], float]:
        """The first value of a setting at which `find`'s slots reach this recall."""
        for value in values:
            if (reached := self.recall(find(value))) >= recall:
                return {name: value}, reached
        raise RuntimeError(f"no {name} reaches a recall of {recall}: the largest gives {reached}")


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    write(partial)
    partial.replace(path)


def fast_scan(task: Task) -> Tuned:
    """FAISS's 4-bit scan, which re-ranks just enough keys for a recall of 0.999."""
    index = faiss.IndexRefineFlat(faiss.IndexSQFastScan(task.dim, faiss.ScalarQuantizer.QT_4bit))
    index.train(task.keys)
    index.add(task.keys)

    def find(k_factor: int) -> np.ndarray:
        index.k_factor = k_factor
        return index.search(task.queries, K)[1]

    settings, recall = task.tuning(
        "fast-scan", faiss.__version__, lambda: task.least("k_factor", K_FACTORS, find, 0.999)
    )
    index.k_factor = settings["k_factor"]
    return Tuned(lambda queries: index.search(queries, K), settings, recall)


def panorama(task: Task) -> Tuned:
    """FAISS's exact scan on principal axes, at its fastest number of levels and size of block."""
    rotation = faiss.PCAMatrix(task.dim, task.dim)
    rotation.train(task.keys)
    rotated = rotation.apply(task.keys)

    def build(levels: int, block: int) -> Any:
        flat = faiss.IndexFlatL2Panorama(task.dim, levels, block)
        flat.add(rotated)
        return faiss.IndexPreTransform(rotation, flat)

    @functools.cache
    def cost(levels: int, block: int) -> float:
        index, times = build(levels, block), []
        few = task.queries[:: len(task.queries) // 8, None]
        for _ in range(3):
            start = time.thread_time()
            for query in few:
                index.search(query, K)
            times.append(time.thread_time() - start)
        return min(times)

    def tune() -> tuple[dict[str, int], float]:
        levels = min(LEVELS, key=lambda levels: cost(levels, BLOCKS[1]))
        block = min(BLOCKS, key=lambda block: cost(levels, block))
        slots = build(levels, block).search(task.queries, K)[1]
        return {"levels": levels, "block": block}, task.recall(slots)

    settings, recall = task.tuning("panorama", faiss.__version__, tune)
    index = build(**settings)
    return Tuned(lambda queries: index.search(queries, K), settings, recall)


def hnsw_graph(task: Task) -> Any:
    index, path = hnswlib.Index("l2", task.dim), task.path("hnswlib", HNSWLIB, ".graph")
    if path.exists():
        index.load_index(str(path))
    else:
        index.init_index(len(task.keys), M=16, ef_construction=200)
        index.add_items(task.keys, num_threads=1)
        write_whole(path, lambda partial: index.save_index(str(partial)))
    index.set_num_threads(1)
    return index


def hnsw(task: Task) -> Tuned:
    """hnswlib's graph, searched just widely enough for a recall of 0.99."""
    index = hnsw_graph(task)

    def find(ef: int) -> np.ndarray:
        index.set_ef(ef)
        return index.knn_query(task.queries, K)[0].astype(np.int64)

    settings, recall = task.tuning("hnswlib", HNSWLIB, lambda: task.least("ef", EFS, find, 0.99))
    index.set_ef(settings["ef"])
    return Tuned(lambda queries: index.knn_query(queries, K), settings, recall)
