"""What `among=`, `radius=`, the cosine metric and removal cost, beside the plain calls.

This compares ecore with itself, so lower is better. The keys are Ms. Pac-Man's, except where a row
says noise.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

import ecore
from bench.data import keys as sources
from bench.harness import Report, timings
from bench.report.results import Amount

BATCH, K = 256, 11


def filled(keys: sources.Keys, **options: str) -> ecore.EpisodicMemory:
    memory = ecore.EpisodicMemory(*keys.shape, k=K, backend="kdtree", **options)
    for start in range(0, len(keys), 1000):
        memory.write(keys[start : start + 1000], np.zeros(len(keys[start : start + 1000])))
    return memory


def beside(
    report: Report,
    work: str,
    call: Callable[[], object],
    plain: tuple[str, Callable[[], object]],
    at_most: float | None = None,
) -> None:
    ours, theirs = timings({"ours": call, "plain": plain[1]}).values()
    shown = {"ours": Amount(ours), "baselines": {plain[0]: Amount(theirs)}}
    report.figure(work, ours / theirs, "×", at_most=at_most, **shown)


def filters(report: Report, name: str, keys: sources.Keys, queries: sources.Keys) -> None:
    rng, memory = np.random.default_rng(0), filled(keys)

    def query(**options: object) -> Callable[[], object]:
        return lambda: memory.query(queries[:BATCH], touch=False, **options)

    handles, plain = memory.handles(), ("unfiltered", query())
    for words, share, at_most in ("half", 2, 2), ("a tenth", 10, None), ("a thousandth", 1000, 2):
        among = handles[np.sort(rng.choice(len(handles), len(handles) // share, replace=False))]
        beside(report, f"{name}: among {words}", query(among=among), plain, at_most)
    radius = np.sqrt(np.median(memory.query(queries[:BATCH]).distances[:, 0]))
    beside(report, f"{name}: within the median nearest distance", query(radius=radius), plain)


def cosine(report: Report, keys: sources.Keys, queries: sources.Keys) -> None:
    keys, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (keys, queries))
    memories = filled(keys, metric="cosine"), filled(keys)
    turns = {memory: itertools.cycle(list(queries[:64])) for memory in memories}
    works = {
        f"{BATCH} queries": (lambda memory: memory.query(queries[:BATCH], touch=False), 1.1),
        "One query": (lambda memory: memory.query(next(turns[memory]), touch=False), 1.1),
        f"Look up {BATCH} stored keys, with no search": (lambda m: m.lookup(keys[:BATCH]), None),
    }
    for work, (call, at_most) in works.items():
        ours, plain = (lambda call=call, memory=memory: call(memory) for memory in memories)
        beside(report, work, ours, ("Euclidean", plain), at_most)


def removal(report: Report, keys: sources.Keys) -> None:
    rng, memory = np.random.default_rng(0), filled(keys)

    def cycle() -> None:
        some = keys[rng.integers(len(keys), size=BATCH)]
        memory.remove(memory.find(some))
        memory.write(some, np.zeros(BATCH))

    seconds = timings({"cycle": cycle})["cycle"] / BATCH
    report.figure(f"Find, remove and write again, among {len(keys):,}", seconds * 1e6, "µs")


def run(report: Report, quick: bool) -> None:
    size = 3_000 if quick else 200_000
    keys, later = (
        sources.like_atari(size) if quick else sources.atari_keys("ms_pacman", sources.LONG_PLAY)
    )
    projected = keys[:size], np.random.default_rng(0).permutation(later)
    report.section(f"Time of {BATCH} filtered queries over unfiltered ones, {size:,} keys, k={K}")
    filters(report, "Ms. Pac-Man, width 64", *projected)
    filters(report, "Width 64, noise", *sources.gaussian(size))
    filters(report, "Width 8, noise", *sources.gaussian(size, 8))
    report.section(f"Time of cosine over Euclidean, on the same {size:,} unit keys of width 64")
    cosine(report, *projected)
    report.section("Removal, for each key of width 64")
    for count in size // 20, size:
        removal(report, projected[0][:count])
