"""The graph memory's sweeping and size, and the size of a nearly empty QDND.

Sweeping's peer is plain Python on `heapq`. Both start from one model, and take turns.
"""

from __future__ import annotations

import heapq
import time
from statistics import median

import numpy as np

import ecore
from bench.harness import Report, in_fresh_process, resident_bytes
from bench.report.results import Amount

ACTIONS = 4
GAMMA = 0.99
TOLERANCE = 1e-9


class HeapqSweeper:
    """Prioritized sweeping in plain Python, with all that can be computed beforehand done so."""

    def __init__(self, memory: ecore.GraphMemory) -> None:
        handles = memory.handles()
        states, edges = memory.get(handles), memory.edges()
        index = dict(zip(handles.tolist(), range(len(handles)), strict=True))
        self.q = np.nan_to_num(states["value"], nan=-np.inf).tolist()
        self.passed = [0.0] * len(handles)
        self.predecessors: list[list[tuple]] = [[] for _ in handles]
        tries = states["count"].tolist()
        columns = [edges[name].tolist() for name in ("source", "action", "target", "count")]
        for source, action, target, count in zip(*columns, strict=True):
            if target >= 0:
                state = index[source]
                weight = GAMMA * count / tries[state][action]
                self.predecessors[index[target]].append((state, self.q[state], action, weight))
        self.queued = [abs(max(q)) for q in self.q]
        self.heap = [(-gap, state) for state, gap in enumerate(self.queued) if gap > TOLERANCE]
        heapq.heapify(self.heap)

    def sweep(self, budget: int) -> int:
        """A gap that shrinks keeps its place in the heap, which saves many pushes."""
        heap, passed, queued = self.heap, self.passed, self.queued
        push, pop = heapq.heappush, heapq.heappop
        done = 0
        while heap and done < budget:
            priority, state = pop(heap)
            if -priority != queued[state]:
                continue
            queued[state] = TOLERANCE
            value = max(self.q[state])
            change = value - passed[state]
            passed[state] = value
            for source, q, action, weight in self.predecessors[state]:
                q[action] += weight * change
                gap = abs(max(q) - passed[source])
                if gap > queued[source]:
                    queued[source] = gap
                    push(heap, (-gap, source))
            done += 1
        return done


def unswept_memory(successors: np.ndarray) -> ecore.GraphMemory:
    """Holds one try of each outcome in `successors`, which is (states, actions, outcomes)."""
    sources, actions, _ = np.indices(successors.shape).reshape(3, -1)
    rewards = np.random.default_rng(0).random(len(sources))
    memory = ecore.GraphMemory(
        len(successors), 1, ACTIONS, backup="expected", gamma=GAMMA, tolerance=TOLERANCE, budget=0
    )
    memory.add(sources[:, None], actions, rewards, successors.reshape(-1, 1))
    return memory


def random_task(states: int) -> np.ndarray:
    return np.random.default_rng(0).integers(states, size=(states, ACTIONS, 3))


def slippery_grid(states: int) -> np.ndarray:
    """Each move goes ahead or slips to either side."""
    side = round(states**0.5)
    grid = np.arange(side * side).reshape(side, side)
    around = np.stack([np.roll(grid, step, axis).ravel() for step in (1, -1) for axis in (0, 1)], 1)
    return np.stack([np.roll(around, turn, 1) for turn in (-1, 0, 1)], 2)


def race_sweeps(report: Report, task: str, successors: np.ndarray, backups: int) -> None:
    """Both sides start from one model, and take turns at the same stretches of its solution."""
    memory = unswept_memory(successors)
    sweepers = {"ecore": memory, "heapq": HeapqSweeper(memory)}
    times: dict[str, list[float]] = {name: [] for name in sweepers}
    for _ in range(5):
        for name, sweeper in sweepers.items():
            start = time.perf_counter()
            done = sweeper.sweep(backups)
            times[name].append((time.perf_counter() - start) / done)
    work = f"One backup, {task}, {len(successors):,} states"
    report.speedup(work, median(times["ecore"]), {"heapq": median(times["heapq"])}, target=50)


def qdnd_bytes(entries: int) -> tuple[int, int]:
    """Resident bytes of the whole process, and of the dictionary alone."""
    from ecore.compat import QDND

    rng = np.random.default_rng(0)
    before = resident_bytes()
    dictionary = QDND(500_000, 512, 3)
    for _ in range(entries // 500):
        dictionary.add(rng.random((500, 512)), rng.integers(3, size=500), rng.random(500))
    for action in range(3):
        dictionary.query(rng.random((10, 512)), action, 10)
    dictionary.sample_embeddings(500)
    return resident_bytes(), resident_bytes() - before


def churn_bytes(capacity: int) -> tuple[int, int]:
    """A graph's resident bytes after 3 and after 100 times its capacity in new states."""
    rng = np.random.default_rng(0)
    before = resident_bytes()
    memory = ecore.GraphMemory(capacity, 8, ACTIONS, backup="expected")
    landmarks = rng.normal(size=(100, 8))
    sizes = []
    for _ in range(100):
        for _ in range(capacity // 1000):
            # Each episode has 1,000 new states, and now and then crosses one that all share.
            keys = rng.normal(size=(1100, 8))
            keys[::11] = rng.permutation(landmarks)
            memory.add(keys[:-1], rng.integers(ACTIONS, size=1099), rng.random(1099), keys[1:])
        sizes.append(resident_bytes() - before)
    return sizes[2], sizes[-1]


def run(report: Report, quick: bool) -> None:
    report.section("Prioritized sweeping (4 actions with 3 outcomes each)")
    for states in [400] if quick else [10_000, 90_000]:
        race_sweeps(report, "random task", random_task(states), 100 if quick else 50_000)
        race_sweeps(report, "slippery grid", slippery_grid(states), 100 if quick else 50_000)

    report.section("Resident memory of the episodic family")
    entries = 500 if quick else 10_000
    process, alone = in_fresh_process(qdnd_bytes, entries)
    work = f"A process with QDND(500_000, 512, 3) holding {entries:,}"
    report.figure(work, process / 1e6, "MB", at_most=100, ours=Amount(alone / 1e6, "MB"))
    capacity = 1000 if quick else 50_000
    early, late = in_fresh_process(churn_bytes, capacity)
    work = f"A graph of {capacity:,} states, 100× full against 3×"
    report.figure(work, late / early, "×", at_most=1.1, ours=Amount(late / 1e6, "MB"))
