"""Building an index in bulk, against SciPy, and the longest pause of one that grows key by key.

The keys are Gaussian, with a spread that falls along the axes, since no real set here has a
million. A memory also copies and hashes its keys, which SciPy does not. The longest write or add
is that of the better of two runs. A write that takes a new huge page waits for it, which on a
virtual machine can take several milliseconds.
"""

from __future__ import annotations

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

import ecore
from bench.data.keys import Keys, like_atari
from bench.harness import Report
from bench.knn.peers import elapsed


def bulk(report: Report, keys: Keys) -> None:
    count, dim = keys.shape
    values = np.zeros(count, np.float32)

    def fill() -> Any:
        memory = ecore.EpisodicMemory(count, dim, backend="kdtree")
        memory.write(keys, values)
        return memory

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "memory.npz"
        fill().save(path)
        calls = {
            "Fill": fill,
            "Load": lambda: ecore.load(path),
            "SciPy": lambda: cKDTree(keys, leafsize=32, balanced_tree=False),
        }
        rounds = [[elapsed(call) for call in calls.values()] for _ in range(3)]
    times = dict(zip(calls, np.median(rounds, axis=0).tolist(), strict=True))
    for name, target in ("Fill", 1), ("Load", 0.8):
        work = f"{name} a memory of {count:,}×{dim} keys"
        report.speedup(
            work, times[name], {"SciPy's unbalanced build": times["SciPy"]}, target=target
        )


def longest(make: Callable[[], Any], call: Callable[[Any, int], object], count: int) -> float:
    """In ms, and in the better of two runs, since the machine has its own pauses."""
    runs = np.empty((2, count))
    gc.disable()
    try:
        for times in runs:
            target = make()
            for i in range(count):
                start = time.perf_counter()
                call(target, i)
                times[i] = time.perf_counter() - start
    finally:
        gc.enable()
    return float(1e3 * runs.max(axis=1).min())


def pauses(report: Report, keys: Keys) -> None:
    count, dim = keys.shape
    index = ecore.KnnIndex("obs", backend="kdtree")
    write = longest(
        lambda: ecore.EpisodicMemory(count, dim, backend="kdtree"),
        lambda memory, i: memory.write(keys[i], 0),
        count,
    )
    add = longest(
        lambda: ecore.ReplayBuffer(
            count, obs=ecore.Field((dim,)), action=ecore.Field(), index=index
        ),
        lambda buffer, i: buffer.add(keys[i - 1], 0, 0, keys[i], False),
        count,
    )
    report.figure(f"The longest write to a memory, up to {count:,}×{dim}", write, "ms", at_most=5)
    report.figure(f"The longest indexed add, up to {count:,}×{dim}", add, "ms", at_most=5)


def run(report: Report, quick: bool) -> None:
    # The widest axes come last, so that the tree must rotate, as it does for real keys.
    shapes = [(5000, 64)] if quick else [(1_000_000, 64), (20_000, 768)]
    sets = [like_atari(*shape)[0][:, ::-1].copy() for shape in shapes]
    report.section("Bulk builds and pauses")
    bulk(report, sets[0])
    for keys in sets:
        pauses(report, keys)
