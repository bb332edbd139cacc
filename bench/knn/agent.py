"""An agent's work at a target recall, on real keys, against the indexes that can follow writes.

A full table has turned over once, and each step searches for a new key's 11 neighbours and then
writes it over the oldest. Where the keys are too few for that, the earlier ones repeat. ecore has
answered 10,000 such queries before, and its audits are part of its time. Targets are against the
fastest peer.

- rabitqlib's `IvfIndex` writes by `remove` and `add`, and re-ranks with 7-bit or raw keys.
- FAISS's `IVF,Flat` writes by `update_vectors`.
- FAISS's `IVF,PQ(d/2)x4fs,RFlat` cannot overwrite, so it races only without writes. It re-ranks 4
  or 10 times k keys.

Each peer gets centroids fitted to the table as the race starts, at no cost, for cells of 200 or 800
keys. It uses its fastest setting by CPU time, with the fewest probes that reach the recall on a
quarter of the timed queries. The changes of game start from a new table of 30,000 keys, and play
12,000 steps of each game.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import ecore
from bench.data.keys import LONG_PLAY, Keys, atari_keys, like_atari
from bench.data.learned import conv_keys, text_keys
from bench.harness import Report
from bench.knn.mutable import FaissCells, FaissCodes, Index, Ours, Rabitq, Work, tuned
from bench.knn.peers import EPISODE

RECALL, HIGH_RECALL = 0.99, 0.999
EXACT = "ecore, exact"
ROUNDS = 4
#: The queries that ecore has answered before a race.
SEARCHED = 10_000
#: Sampling noise in the recall of 1,000 queries, whose misses come a few at a time.
NOISE = 0.002


def last_of(keys: Keys, count: int) -> Keys:
    """Where the keys are too few to turn a table over, they repeat."""
    return keys[np.arange(-count, 0) % len(keys)]


def turned_over(stream: Keys, size: int, recall: float, searched: int) -> Ours:
    """A table that has taken twice its size of keys, and has searched for the last few first."""
    index = Ours(ecore.backends.create("kdtree", size, stream.shape[1], recall=recall))
    for start in range(0, 2 * size, EPISODE):
        rows = np.arange(start, min(start + EPISODE, 2 * size))
        if recall < 1 and start >= 2 * size - searched:
            Work(size, start, stream[rows], 1, writes=True).run(index)
        else:
            index.index.set(rows % size, stream[rows])
    return index


def race(work: Work, indexes: Mapping[str, Index]) -> dict[str, tuple[float, float]]:
    """Each index's seconds a key, and its recall. They take turns, on the same steps."""
    seconds, found = dict.fromkeys(indexes, 0.0), {name: [] for name in indexes}
    length = len(work.steps) // ROUNDS
    gc.disable()
    try:
        for first in range(0, len(work.steps), length):
            for name, index in indexes.items():
                start = time.perf_counter()
                found[name] += work.run(index, slice(first, first + length))
                seconds[name] += time.perf_counter() - start
    finally:
        gc.enable()
    recalls = {name: work.recalls(np.concatenate(found[name])).mean() for name in indexes}
    return {name: (seconds[name] / len(work.keys), float(recalls[name])) for name in indexes}


def races(
    keys: Keys, size: int, batches: Sequence[int], recall: float, kinds: Sequence[Any], quick: bool
) -> list[dict[str, tuple[float, float]]]:
    """One race for each size of step, in turn. A step of 0 is a lone query that writes nothing."""
    lengths = [max(batch, 20 if quick else 500) * ROUNDS for batch in batches]
    stream = last_of(keys, 2 * size + sum(lengths))
    works, written = [], 0
    for batch, length in zip(batches, lengths, strict=True):
        later = stream[2 * size + written :][:length]
        works.append(Work(size, written, later, max(batch, 1), writes=batch > 0))
        written += length
    judge = turned_over(stream, size, 1, 0)
    for work in works:
        work.truth = np.concatenate(work.run(judge))
    makers = {kind.name: tuned(kind, stream[size : 2 * size], works, recall) for kind in kinds}
    searched = EPISODE if quick else SEARCHED
    ours = {"ecore": recall, EXACT: 1}
    ours = {name: turned_over(stream, size, wanted, searched) for name, wanted in ours.items()}
    return [
        race(work, ours | {name: each[number]() for name, each in makers.items() if each[number]})
        for number, work in enumerate(works)
    ]


def report_race(
    report: Report, label: str, results: Mapping[str, tuple[float, float]], target: float | None
) -> None:
    """The target is against the fastest peer."""
    others = dict(results)
    ours, _ = others.pop("ecore")
    fastest = min(others.keys() - {EXACT}, key=others.__getitem__)
    for name, (seconds, recall) in others.items():
        wanted, shown = target if name == fastest else None, None if name == EXACT else recall
        report.speedup(label, ours, {name: seconds}, target=wanted, recall=shown)


def least_recall(first: Keys, second: Keys, size: int, steps: int) -> float:
    """Over any 1,000 steps in a row, from the very first query, and through a change of keys."""
    work = Work(size, 0, np.concatenate([first[size:][:steps], second[:steps]]), 1, writes=True)
    found = []
    for recall in 1, RECALL:
        index = ecore.backends.create("kdtree", size, first.shape[1], recall=recall)
        index.set(np.arange(size), first[:size])
        found.append(np.concatenate(work.run(Ours(index))))
    work.truth = found[0]
    window = min(1000, steps)
    return float(np.convolve(work.recalls(found[1]), np.ones(window) / window, "valid").min())


def run(report: Report, quick: bool) -> None:
    # Each case has keys, a table's size, and the targets for single steps and for long ones.
    if quick:
        pac_man = qbert = text = like_atari(3000, 128)[0]
        cases = {"Stand-in": (text, 2500, None, None)}
    else:
        pac_man = np.concatenate(atari_keys("ms_pacman", LONG_PLAY))
        qbert, text = np.concatenate(atari_keys("qbert", 100_000)), text_keys()
        cases = {
            "Ms. Pac-Man": (pac_man, 200_000, 2, 1.5),
            "Q*bert": (qbert, 40_000, None, None),
            "Conv": (conv_keys(), 50_000, 2, 1.1),
            "Text": (text, 50_000, 2.5, 2),
        }
    batches = 1, 10 if quick else 1000
    results = {}
    for name, (keys, size, *targets) in cases.items():
        times = races(keys, size, batches, RECALL, [Rabitq, FaissCells], quick)
        results[f"{name}, {size:,}×{keys.shape[1]}"] = list(zip(times, targets, strict=True))
    titles = (
        "One query and one overwrite a step",
        f"The same for each key, in steps of {batches[1]:,}",
    )
    for number, title in enumerate(titles):
        report.section(f"{title}, at a recall of {RECALL}", by_peer=True)
        for label, both in results.items():
            report_race(report, label, *both[number])

    size = 2500 if quick else 50_000
    kinds = [Rabitq] if quick else [Rabitq, FaissCodes]
    (still,) = races(text, size, [0], RECALL if quick else HIGH_RECALL, kinds, quick)
    report.section(f"One query and no writes, at a recall of {HIGH_RECALL}", by_peer=True)
    report_race(report, f"Text, {size:,}×{text.shape[1]}", still, 1.5)

    report.section("The recall that ecore reached")
    for label, both in results.items():
        least = min(times["ecore"][1] for times, _ in both)
        report.figure(
            f"{label}: the lower of its two races",
            1000 * (1 - least),
            "misses in 1,000",
            at_most=10,
        )
    report.figure("Text at 0.999", 1000 * (1 - still["ecore"][1]), "misses in 1,000", at_most=1)
    size, steps = (2500, 100) if quick else (30_000, 12_000)
    changes = {"Ms. Pac-Man to Q*bert": (pac_man, qbert), "Q*bert to Ms. Pac-Man": (qbert, pac_man)}
    for label, games in changes.items():
        missed = 1000 * (1 - least_recall(*games, size, steps))
        report.figure(
            f"{label}: the worst 1,000 queries",
            missed,
            "misses in 1,000",
            at_most=10 + 1000 * NOISE,
        )
