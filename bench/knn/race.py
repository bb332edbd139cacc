"""Races the KD-tree against FAISS and hnswlib on one set of keys: cold, warm and in a batch."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Mapping, Sequence

import numpy as np

from bench.data.keys import Keys
from bench.harness import Report, timings
from bench.knn import tuned
from bench.knn.peers import Search, elapsed, faiss_flat, filled, floor, run_all, verify
from bench.knn.tuned import K, Task

BATCH = 256
COLD = "One unseen query, cold cache"
WARM = "One query, warm cache"
MANY = f"A batch of {BATCH} queries"
FLAT, PANORAMA, FAST_SCAN, HNSW = "IndexFlatL2", "Panorama", "fast-scan", "hnswlib"

#: The least ratio wanted, by kind of race and peer.
Targets = Mapping[tuple[str, str], float]


class Flush:
    """Empties the CPU's caches, as an emulator or a network does between an agent's queries."""

    def __init__(self, quick: bool) -> None:
        self._words = np.ones((1 if quick else 128) * 2**20 // 8, np.uint64)

    def __call__(self) -> None:
        self._words.max()


def cold_times(
    searches: Mapping[str, Search],
    queries: Sequence[Keys],
    strides: Mapping[str, int],
    flush: Flush,
) -> dict[str, float]:
    """Mean seconds per query. The searches take turns, and each follows a flush."""
    samples: dict[str, list[float]] = {name: [] for name in searches}
    gc.disable()
    try:
        for row, query in enumerate(queries):
            for name, search in searches.items():
                if row % strides[name] == 0:
                    flush()
                    start = time.perf_counter()
                    search(query)
                    samples[name].append(time.perf_counter() - start)
    finally:
        gc.enable()
    return {name: float(np.mean(times)) for name, times in samples.items()}


def stride_for(search: Search, spare: Sequence[Keys], seconds: float) -> int:
    """A slow search takes only every n-th of the queries, so that they last about this long."""
    search(spare[0])
    each = elapsed(functools.partial(run_all, search, spare[1:])) / len(spare[1:])
    return int(np.clip(each * BATCH / seconds, 1, 16))


class Race:
    """One set of keys in every index. `times` has seconds by kind of race and by index."""

    def __init__(self, label: str, keys: Keys, later: Keys, *, graph: bool = True) -> None:
        self.label = f"{label}, {len(keys):,}×{keys.shape[1]}"
        self.keys = keys
        picked = np.linspace(0, len(later) - 1, BATCH).astype(int)
        self.queries = later[picked]
        # The first calls, which allocate, get queries of their own.
        self._spare = list(np.delete(later, picked, axis=0)[:: len(later) // 8, None])
        self.index = filled(keys)
        self.searches: dict[str, Search] = {
            "ecore": lambda rows: self.index.search(rows, K),
            FLAT: faiss_flat(keys, K),
        }
        self.recalls: dict[str, float] = {}
        self.times: dict[str, dict[str, float]] = {}
        task = Task(keys, self.queries, self.searches["ecore"])
        peers = {PANORAMA: tuned.panorama, FAST_SCAN: tuned.fast_scan}
        for name, build in (peers | {HNSW: tuned.hnsw} if graph else peers).items():
            self.searches[name], settings, self.recalls[name] = build(task)
            print(f"  ({self.label}: {name} has {settings})", flush=True)

    def run(self, quick: bool) -> None:
        seconds = 0.005 if quick else 0.25
        lone = list(self.queries[:, None])
        strides = {name: stride_for(s, self._spare, seconds) for name, s in self.searches.items()}
        self.times[COLD] = cold_times(self.searches, lone, strides, Flush(quick))
        verify(self.index, self.keys, self.queries, K)

        shares = {name: lone[::stride] for name, stride in strides.items()}
        passes = {
            name: functools.partial(run_all, search, shares[name])
            for name, search in self.searches.items()
        }
        times = timings(passes, seconds=seconds, rounds=3)
        self.times[WARM] = {name: times[name] / len(shares[name]) for name in times}

        batches = {name: functools.partial(s, self.queries) for name, s in self.searches.items()}
        times = {name: elapsed(call) for name, call in batches.items()}
        brief = {name: call for name, call in batches.items() if times[name] < 4 * seconds}
        self.times[MANY] = times | timings(brief, seconds=seconds, rounds=3)
        self._floors = {
            WARM: floor(self.index, shares["ecore"], K),
            MANY: floor(self.index, [self.queries], K),
        }
        self.searches.clear()  # The peers' indexes are large.

    def ratio(self, kind: str, peer: str) -> float:
        return self.times[kind][peer] / self.times[kind]["ecore"]

    def report(self, report: Report, kind: str, targets: Targets) -> None:
        peers = dict(self.times[kind])
        ours = peers.pop("ecore")
        for name, theirs in peers.items():
            report.speedup(
                self.label,
                ours,
                {name: theirs},
                target=targets.get((kind, name)),
                floor=self._floors.get(kind),
                recall=self.recalls.get(name),
            )


def report_all(report: Report, races: Sequence[tuple[Race, Targets]]) -> None:
    for kind in COLD, WARM, MANY:
        report.section(kind, by_peer=True)
        for race, targets in races:
            race.report(report, kind, targets)
    report.section("The index's memory over the raw keys")
    for race, _ in races:
        report.figure(race.label, race.index.nbytes / race.keys.nbytes, "×", at_most=1.5)
