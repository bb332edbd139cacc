"""Exact search over sizes, widths and batches, against the fastest exact peer: where does it lose?

Keys are Gaussian, which leave the least to prune, and the cache is warm. The peers are
`IndexFlatL2`, torch, SciPy and scikit-learn. FAISS runs in every case above width 8, and SciPy in
the others. Another peer drops out once it is far behind. Tables of a million keys have had 2% of
them overwritten, and the others a quarter.

At k=11 a cell has the results for batches of 1 / 32 / 1,024, and at k=1 for 1,024.
"""

from __future__ import annotations

import itertools

import numpy as np

from bench.data.keys import Keys
from bench.harness import Report
from bench.knn.peers import PEERS, filled, race, verify

K = 11
SIZES = 100, 1000, 10_000, 100_000, 1_000_000
WIDTHS = 2, 4, 8, 16, 32, 64, 128, 512
WIDTHS_OF_MILLIONS = 2, 8, 64
BATCHES = 1, 32, 1024
VERIFIED_BATCH = 64  # On large tables: enough to take the route of the largest batch.
MAX_FLOATS = 2**26
SECONDS = 0.03

#: Seconds per batch, by peer, batch and then size.
History = dict[tuple[str, int], dict[int, float]]


def forecast(times: dict[int, float], size: int) -> float:
    """A peer's time at this size, if it goes on growing as it did, and no faster than linearly."""
    (small, early), (large, late) = list(times.items())[-2:]
    exponent = np.clip(np.log(late / early) / np.log(large / small), 0, 1)
    return float(late * (size / large) ** exponent)


def contenders(history: History, size: int, dim: int, batch: int) -> list[str]:
    """The peers worth timing: all at first, then those that may yet be the fastest.

    Forecasts go wrong where the keys outgrow a cache, so the usual winner always runs.
    """
    if size <= 1000:
        return list(PEERS)
    expected = {name: forecast(history[name, batch], size) for name in PEERS}
    margin = 4 if size < 1_000_000 else 1.25
    usual = "scipy" if dim <= 8 else "faiss"
    most = margin * min(expected.values())
    return [name for name in PEERS if name == usual or expected[name] <= most]


def measure(report: Report, keys: Keys, queries: Keys, history: History) -> None:
    size, dim = keys.shape
    index = filled(keys, overwrite=0.25 if size < 1_000_000 else 0.02)
    verify(index, keys, queries[:VERIFIED_BATCH] if keys.size > 5e6 else queries, K)
    names = {batch: contenders(history, size, dim, batch) for batch in BATCHES}
    built = {name: PEERS[name](keys, K) for name in set().union(*names.values())}
    for batch in BATCHES:
        rows = max(batch, 8 if keys.size > 5e6 else 256)
        searches = {name: built[name] for name in names[batch]}
        searches["ecore"] = lambda rows: index.search(rows, K)
        times = race(searches, np.split(queries[:rows], rows // batch), SECONDS)
        ours = times.pop("ecore")
        for name, time in times.items():
            history.setdefault((name, batch), {})[size] = time
        work = f"{size:,}×{dim}, batch {batch:,}"
        report.speedup(work, ours, times, cell=(str(dim), f"{size:,} keys"))
        if skipped := [name for name in PEERS if name not in times]:
            print(f"    (skipped, as far behind at smaller sizes: {', '.join(skipped)})")


def one_neighbour(report: Report, keys: Keys, queries: Keys) -> None:
    """FAISS has a fused kernel for k=1 on narrow keys, so that is a race of its own."""
    index = filled(keys)
    verify(index, keys, queries, 1)
    searches = {name: build(keys, 1) for name, build in PEERS.items()}
    times = race({**searches, "ecore": lambda rows: index.search(rows, 1)}, [queries], SECONDS)
    work = f"{len(keys):,}×{keys.shape[1]}, batch {len(queries):,}"
    cell = str(keys.shape[1]), f"{len(keys):,} keys"
    report.speedup(work, times.pop("ecore"), times, cell=cell)


def run(report: Report, quick: bool) -> None:
    sizes, widths = (SIZES[:3], (4,)) if quick else (SIZES, WIDTHS)
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(min(MAX_FLOATS, sizes[-1] * widths[-1]), np.float32)
    report.section(f"Gaussian keys, k={K}", grid="Width")
    for dim in widths:
        queries = rng.standard_normal((BATCHES[-1], dim), np.float32)
        history: History = {}
        for size in sizes:
            if size * dim <= len(pool) and (size < 1_000_000 or dim in WIDTHS_OF_MILLIONS):
                measure(report, pool[: size * dim].reshape(size, dim), queries, history)
    report.section("Gaussian keys, k=1", grid="Width")
    for dim, size in itertools.product(widths[:5], SIZES[:3]):
        queries = rng.standard_normal((BATCHES[-1], dim), np.float32)
        one_neighbour(report, pool[: size * dim].reshape(size, dim), queries)
