"""The KD-tree against the fastest exact peer: queries, batches, threads, writes and memory."""

from __future__ import annotations

import functools
import itertools
import statistics
from typing import Any

import faiss
import numpy as np

import ecore
from bench.harness import Report, duration, in_fresh_process, resident_bytes, timings
from bench.keys import STORED_FRAMES, atari_keys
from bench.knn_peers import EPISODE, PEERS, Keys, Search, elapsed, filled, floor, race, verify
from ecore._core import runtime

BATCH = 256
SECONDS = 0.5
PROBE_KEYS = 20_000


def searches_for(index: Any, keys: Keys, queries: Keys, k: int) -> dict[str, Search]:
    """Ours and the peers'. A tree that is hopeless on a sample of many keys is not built."""
    verify(index, keys, queries, k)
    names = list(PEERS)
    if keys.size > 2e7:
        probes = {name: PEERS[name](keys[:PROBE_KEYS], k) for name in names}
        times = race(probes, np.split(queries[:8], 8), 0.01)
        for name in "scipy", "sklearn":
            if (ratio := times[name] / times["faiss"]) > 2:
                print(f"  ({name} skipped: {ratio:.1f}× FAISS's time on {PROBE_KEYS:,} keys)")
                names.remove(name)
    searches = {name: PEERS[name](keys, k) for name in names}
    found = index.search(queries[:8], k)[0]
    theirs = np.concatenate([searches["faiss"](query)[0] for query in np.split(queries[:8], 8)])
    np.testing.assert_allclose(found, theirs, rtol=1e-3)
    return {"ecore": lambda rows: index.search(rows, k), **searches}


def compare(
    report: Report,
    work: str,
    index: Any,
    searches: dict[str, Search],
    batches: list[Keys],
    k: int,
    target: float | None = None,
) -> float:
    times = race(searches, batches, SECONDS)
    lowest = floor(index, batches, k)
    return report.speedup(work, times.pop("ecore"), times, target=target, floor=lowest)


def two_threads_gain(index: Any, keys: Keys, queries: Keys) -> float:
    def search(threads: int) -> None:
        ecore.set_num_threads(threads)
        index.search(queries, 11)

    times = timings({str(n): functools.partial(search, n) for n in (1, 2)}, seconds=SECONDS)
    ecore.set_num_threads(2)
    verify(index, keys, queries, 11)
    ecore.set_num_threads(1)
    return times["1"] / times["2"]


def like_atari(count: int) -> Keys:
    rng = np.random.default_rng(0)
    return (rng.standard_normal((count, 64)) / np.arange(1, 65)).astype(np.float32)


def atari(report: Report, quick: bool) -> None:
    report.section("Exact search of Atari keys, k=11")
    best = runtime.simd_level()
    levels = [best, "avx2"] if best == "avx512" else [best]
    ratios: dict[tuple[str, str], list[float]] = {}
    gains = []
    for game in ["stand-in"] if quick else STORED_FRAMES:
        keys, later = np.split(like_atari(4000), [3000]) if quick else atari_keys(game)
        queries = later[np.linspace(0, len(later) - 1, BATCH).astype(int)]
        index = filled(keys)
        searches = searches_for(index, keys, queries, 11)
        flat = {name: searches[name] for name in ("ecore", "faiss", "torch")}
        for level in levels:
            runtime.set_simd_level(level)
            where = f"{game}, {len(keys):,} keys, {level}"
            target = 8 if game in ("qbert", "ms_pacman") else None
            singles = np.split(queries, BATCH)
            one = compare(report, f"One query, {where}", index, searches, singles, 11, target)
            many = compare(report, f"{BATCH} queries, {where}", index, flat, [queries], 11)
            ratios.setdefault((level, "One query"), []).append(one)
            ratios.setdefault((level, f"{BATCH} queries"), []).append(many)
        runtime.set_simd_level(best)
        gains.append(two_threads_gain(index, keys, queries))
        report.figure(
            f"Memory over the raw keys, {game}", index.nbytes / keys.nbytes, "×", at_most=1.6
        )
    for (level, work), values in ratios.items():
        mean = statistics.geometric_mean(values)
        at_best, at_avx2 = (20, 10) if work == "One query" else (5, 2)
        if level == best:
            report.figure(f"{work}, geometric mean", mean, "×", at_least=at_best)
        if level == "avx2":
            report.figure(f"{work}, geometric mean, AVX2 only", mean, "×", at_least=at_avx2)
    mean = statistics.geometric_mean(gains)
    report.figure(f"Two threads against one, {BATCH} queries", mean, "×", at_least=1.7)


def unstructured(report: Report, quick: bool) -> None:
    report.section("Exact search of keys with no structure")
    rng = np.random.default_rng(0)
    for kind, count, dim, k, target in [
        ("Gaussian", 1_000_000, 64, 11, 3.5),
        ("uniform", 100_000, 512, 10, 3),
        ("Gaussian", 1_000_000, 4, 4, 3),
        ("uniform", 10_000, 32, 4, 2),
    ]:
        size = 1000 if quick else count
        draw = rng.standard_normal if kind == "Gaussian" else rng.random
        keys = draw((size, dim), np.float32)
        queries = draw((16 if keys.size > 2e7 or quick else 1024, dim), np.float32)
        index = filled(keys)
        searches = searches_for(index, keys, queries, k)
        work = f"One query, {size:,}×{dim} {kind}, k={k}"
        compare(report, work, index, searches, np.split(queries, len(queries)), k, target)
        if dim == 64:
            del searches
            writes(report, index, keys, quick)


def writes(report: Report, index: Any, keys: Keys, quick: bool) -> None:
    count, dim = keys.shape
    rng = np.random.default_rng(1)
    flat = faiss.IndexFlatL2(dim)
    flat.add(keys)
    search = timings({"search": lambda: flat.search(keys[:1], 11)}, seconds=SECONDS)["search"]

    def faiss_overwrite() -> None:
        flat.remove_ids(faiss.IDSelectorRange(count // 2, count // 2 + 1))
        flat.add(keys[:1])

    # Enough writes to include their share of splits, refits and reviews.
    fresh = rng.standard_normal((count, dim), np.float32)
    slots = rng.integers(count, size=count)
    pairs = zip(slots.tolist(), fresh, strict=True)
    ours = elapsed(lambda: all(index.set(slot, key) is None for slot, key in pairs)) / count
    held = keys.copy()
    held[slots] = fresh
    verify(index, held, keys[:3], 11)
    theirs = timings({"faiss": faiss_overwrite}, seconds=SECONDS)
    report.speedup(f"Overwrite one key among {count:,}×{dim}", ours, theirs, target=500)
    report.figure(
        f"Memory over the raw keys, {count:,}×{dim}", index.nbytes / keys.nbytes, "×", at_most=1.6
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
        " FAISS searches",
        at_most=None if quick else 10,
        ours=duration(longest),
        peer=f"faiss {duration(search)}",
    )


def resident_under_churn(capacity: int) -> tuple[int, int]:
    """Resident bytes gained after 10 and after 100 times the capacity in drifting inserts."""
    keys = like_atari(capacity)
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
    atari(report, quick)
    unstructured(report, quick)
    capacity = 1000 if quick else 50_000
    early, late = in_fresh_process(resident_under_churn, capacity)
    report.figure(
        f"Resident memory, {capacity:,} keys: after 100 turnovers over 10",
        late / max(early, 1),
        "×",
        at_most=1.1,
        ours=f"{late / 1e6:.1f} MB",
    )
