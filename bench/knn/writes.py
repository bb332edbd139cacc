"""What writes cost the KD-tree: their mean time, their longest, and memory under churn.

The keys are Gaussian. The peer assigns to a NumPy view of `IndexFlatL2`'s rows, and the longest
write is measured in searches of that index. Memory over the raw keys is `nbytes`.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import faiss
import numpy as np

import ecore
from bench.data.keys import Keys, gaussian, like_atari
from bench.harness import Report, in_fresh_process, resident_bytes, timings
from bench.knn.peers import EPISODE, elapsed, filled, verify
from bench.report.results import Amount

SECONDS = 0.3


def set_each(index: Any, pairs: list[tuple[int, Keys]]) -> None:
    for slot, key in pairs:
        index.set(slot, key)


def assign_each(rows: Keys, pairs: list[tuple[int, Keys]]) -> None:
    for slot, key in pairs:
        rows[slot] = key


def writes(report: Report, index: Any, keys: Keys, quick: bool) -> None:
    count, dim = keys.shape
    rng = np.random.default_rng(1)
    flat = faiss.IndexFlatL2(dim)
    flat.add(keys)
    search = timings({"search": lambda: flat.search(keys[:1], 11)}, seconds=SECONDS)["search"]

    rows = faiss.rev_swig_ptr(flat.get_xb(), keys.size).reshape(keys.shape)

    # Enough writes to include their share of splits, refits and reviews.
    fresh = rng.standard_normal((count, dim), np.float32)
    slots = rng.integers(count, size=count)
    times = {"ecore": 0.0, "FAISS's row": 0.0}
    for part in np.array_split(np.arange(count), 20):
        pairs = list(zip(slots[part].tolist(), fresh[part], strict=True))
        times["ecore"] += elapsed(functools.partial(set_each, index, pairs)) / count
        times["FAISS's row"] += elapsed(functools.partial(assign_each, rows, pairs)) / count
    held = rows.copy()
    verify(index, held, keys[:3], 11)
    report.speedup(f"Overwrite one key among {count:,}×{dim}", times.pop("ecore"), times)
    report.figure(
        "Memory over the raw keys, after as many overwrites",
        index.nbytes / keys.nbytes,
        "×",
        at_most=1.5,
    )

    # Every key is replaced twice by ones whose mean moves and whose principal axes turn.
    longest = 0.0
    for step, start in enumerate(itertools.chain(*[range(0, count, count // 50)] * 2)):
        spreads = np.roll(0.9 ** np.arange(dim, dtype=np.float32), step // 2)
        drifted = fresh[start : start + count // 50] * spreads + np.float32(step / 20)
        for slot, key in enumerate(drifted, start):
            longest = max(longest, elapsed(functools.partial(index.set, slot, key)))
        held[start : start + len(drifted)] = drifted
    verify(index, held, held[:: count // 3], 11)
    report.figure(
        f"Longest write while {count:,}×{dim} keys drift",
        longest / search,
        "flat searches",
        at_most=None if quick else 10,
        ours=Amount(longest),
    )


def resident_under_churn(capacity: int) -> tuple[int, int]:
    """Resident bytes gained after 10 and after 100 times the capacity in drifting inserts."""
    keys, _ = like_atari(capacity)
    slots = np.arange(capacity)
    before = resident_bytes()
    index = ecore.backends.create("kdtree", capacity, 64)
    sizes = []
    for turn in range(100):
        for start in range(0, capacity, EPISODE):
            rows = np.roll(keys[start : start + EPISODE], turn // 3, axis=1) + turn / 10
            index.set(slots[start : start + EPISODE], rows)
        sizes.append(resident_bytes() - before)
    return sizes[9], sizes[99]


def run(report: Report, quick: bool) -> None:
    keys, _ = gaussian(1000 if quick else 1_000_000)
    report.section("Writes")
    writes(report, filled(keys), keys, quick)
    capacity = 1000 if quick else 50_000
    early, late = in_fresh_process(resident_under_churn, capacity)
    report.figure(
        f"Resident memory, {capacity:,} keys: after 100 turnovers over 10",
        late / max(early, 1),
        "×",
        at_most=1.1,
        ours=Amount(late / 1e6, "MB"),
    )
