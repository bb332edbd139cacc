"""The exact searches that the KD-tree is measured against, each at its best, and its floors."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import faiss
import numpy as np
import torch
from scipy.spatial import cKDTree
from sklearn.neighbors import KDTree

import ecore
from bench.data.keys import Keys
from bench.harness import timings
from ecore.backends import _key_store

Search = Callable[[Keys], Any]

EPISODE = 500
CLOSE = 1.3


def filled(keys: Keys, *, overwrite: float = 0.25) -> Any:
    """A KD-tree of these keys, written an episode at a time, a share of them over other keys."""
    index = ecore.backends.create("kdtree", *keys.shape)
    late = int(len(keys) * overwrite)
    slots = np.arange(len(keys))
    for start in range(0, len(keys), EPISODE):
        rows = slots[start : start + EPISODE]
        index.set(rows, keys[np.where(rows < late, len(keys) - 1 - rows, rows)])
    for start in range(0, late, EPISODE):
        rows = slots[start : min(start + EPISODE, late)]
        index.set(rows, keys[rows])
    return index


def verify(index: Any, keys: Keys, queries: Keys, k: int) -> None:
    """Raises AssertionError unless some of the queries get a plain scan's results, bit for bit.

    They are asked alone and within the whole batch, since those take different routes.
    """
    scan = _key_store.LockedKeyStore(*keys.shape)
    scan.set(np.arange(len(keys)), keys)
    rows = np.linspace(0, len(queries) - 1, 3 if keys.size > 2e7 else 8).astype(int)
    together = [part[rows] for part in index.search(queries, k)]
    alone = map(np.concatenate, zip(*(index.search(queries[row], k) for row in rows), strict=True))
    distances, slots = scan.search(queries[rows], k)
    for found_distances, found_slots in together, alone:
        np.testing.assert_array_equal(found_slots, slots)
        np.testing.assert_array_equal(found_distances, distances)


def faiss_flat(keys: Keys, k: int) -> Search:
    index = faiss.IndexFlatL2(keys.shape[1])
    index.add(keys)

    def search(queries: Keys) -> Any:
        # FAISS's default leaves batches of hundreds on its much slower direct route.
        faiss.cvar.distance_compute_blas_threshold = 0 if len(queries) >= 8 else 2**30
        return index.search(queries, k)

    if len(keys) > 10_000:
        return search
    # On a small index, setting that would be a noticeable part of one query.
    return lambda queries: search(queries) if len(queries) > 1 else index.search(queries, k)


def torch_product(keys: Keys, k: int) -> Search:
    stored = torch.from_numpy(keys)
    norms = torch.linalg.vector_norm(stored, dim=1).square()

    def search(queries: Keys) -> Any:
        rows = torch.from_numpy(queries)
        step = max(4096, (1 << 21) // len(rows))  # Blocks of distances that stay in the cache.
        found = []
        for start in range(0, len(stored), step):
            block = stored[start : start + step]
            scores = torch.addmm(norms[start : start + step], rows, block.T, alpha=-2)
            values, columns = scores.topk(min(k, len(block)), largest=False)
            if len(stored) <= step:
                return values, columns
            found.append((values, columns + start))
        values, columns = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        values, order = values.topk(k, largest=False)
        return values, columns.gather(1, order)

    return search


def scipy_tree(keys: Keys, k: int) -> Search:
    return functools.partial(cKDTree(keys, leafsize=32, balanced_tree=False).query, k=k)


def sklearn_tree(keys: Keys, k: int) -> Search:
    return functools.partial(KDTree(keys).query, k=k)


PEERS: dict[str, Callable[[Keys, int], Search]] = {
    "faiss": faiss_flat,
    "torch": torch_product,
    "scipy": scipy_tree,
    "sklearn": sklearn_tree,
}


def elapsed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run_all(search: Search, batches: Sequence[Keys]) -> None:
    for batch in batches:
        search(batch)


def race(
    searches: Mapping[str, Search], batches: Sequence[Keys], seconds: float
) -> dict[str, float]:
    """Seconds per batch for each search, of which "ecore" is ours.

    A peer that a short trial shows to be far behind the best peer keeps its trial's time, and a
    search that takes much longer than `seconds` is timed once. A close race is run again, longer.
    """
    faiss.cvar.distance_compute_blas_threshold = 2**30
    few = batches[:: max(1, len(batches) // 8)]
    times = {}
    for name, search in searches.items():
        trial = functools.partial(run_all, search, few)
        tries = [elapsed(trial)]
        while sum(tries) < seconds and len(tries) < 20:
            tries.append(elapsed(trial))
        times[name] = min(tries) / len(few)
    best = min((time for name, time in times.items() if name != "ecore"), default=0)
    calls = {
        name: functools.partial(run_all, search, batches)
        for name, search in searches.items()
        if name == "ecore" or times[name] < 2 * best
    }
    for name in [name for name in calls if times[name] * len(batches) > 2 * seconds]:
        call = calls.pop(name)
        if len(few) < len(batches):
            times[name] = elapsed(call) / len(batches)
    repeated = timings(calls, seconds=seconds, rounds=3)
    times |= {name: time / len(batches) for name, time in repeated.items()}
    if "ecore" not in times or len(times) == 1:
        return times
    peer = min(times.keys() - {"ecore"}, key=times.__getitem__)
    if 1 / CLOSE < times[peer] / times["ecore"] < CLOSE and times[peer] < 2:
        pair = {
            name: functools.partial(run_all, searches[name], batches) for name in ("ecore", peer)
        }
        rerun = timings(pair, seconds=max(seconds, 0.5), rounds=9)
        times |= {name: time / len(batches) for name, time in rerun.items()}
    return times


@functools.cache
def bandwidth(megabytes: float) -> float:
    """Bytes a second that one core reads, again and again, from an array of this size."""
    words = np.full(int(megabytes * 2**20) // 8, 2**64 - 1, np.uint64)
    # NumPy's array has huge pages, but only memchr keeps up with the core's own cache.
    reads = words.max, functools.partial(words.tobytes().find, 0)
    repeats = int(5 + 100 / megabytes)
    return words.nbytes / min(elapsed(read) for read in reads for _ in range(repeats))


def floor(index: Any, batches: Sequence[Keys], k: int) -> float | None:
    """Seconds per batch to do nothing but make the call and stream the bytes that it reads.

    Lone queries read from wherever the codes fit, and a batch from the core's own cache. A batch
    that takes 16 bits of every coordinate, as a product does, has none: its queries share reads.
    """
    before = index._tree.bytes_read
    run_all(functools.partial(index.search, k=k), batches)
    read = (index._tree.bytes_read - before) / len(batches)
    if len(batches[0]) > 1 and read > 1.9 * len(batches[0]) * len(index) * index.dim:
        return None
    megabytes = 0.25 if len(batches[0]) > 1 else max(0.25, len(index) * index.dim // 2**20)
    empty = ecore.backends.create("kdtree", 1, index.dim)
    call = timings({"call": lambda: empty.search(batches[0], k)}, seconds=0.02)["call"]
    return float(call + read / bandwidth(megabytes))
