"""Speed against recall on real keys: ecore at several recalls, and each peer at every setting.

The keys and ecore's history are those of `knn_agent`. Then 1,000 new keys are searched for, one at
a time, and nothing is written. That suits the peers, which are built for the very keys in the
table, and lets those race that cannot follow writes cheaply.

The inverted indexes try all the settings that `knn_agent` names, and FAISS's codes also re-rank 40
times k keys. hnswlib has `M=16` and `ef_construction=200`. Each then searches ever more widely,
until it finds nearly every neighbour, stops improving, or takes five times as long as ecore's exact
search. A point is one pass over the queries, in which ecore's five indexes take turns. A peer's
cell is its fastest point that reaches the recall which ecore was asked for, and is empty if none
does. ecore usually finds more than that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bench.data.keys import LONG_PLAY, Keys, atari_keys, like_atari
from bench.data.learned import conv_keys, text_keys
from bench.harness import Report
from bench.knn.agent import SEARCHED, last_of, race, turned_over
from bench.knn.mutable import KEYS_IN_CELL, PROBES, FaissCells, FaissCodes, Rabitq, Work
from bench.knn.peers import EPISODE
from bench.knn.tuned import EFS, K, Task, hnsw_graph

RECALLS = 0.9, 0.95, 0.99, 0.999, 1
RERANKED = 4, 10, 40
NEARLY_ALL, SLOWEST = 0.9995, 5

#: The seconds that a query takes, and the recall reached.
Point = tuple[float, float]


class Graph:
    """hnswlib, with its `ef` under the name that the inverted indexes give their breadth."""

    name = "hnswlib"

    def __init__(self, keys: Keys) -> None:
        self.index = hnsw_graph(Task(keys, keys[:0], None))

    probes = property(fset=lambda self, ef: self.index.set_ef(ef))

    def search(self, queries: Keys) -> np.ndarray:
        return self.index.knn_query(queries, K)[0].view(np.int64)


def peers(keys: Keys, quick: bool) -> Iterator[tuple[Any, Iterable[int]]]:
    """Each peer in each of its settings, with the breadths of search to try."""
    for size in KEYS_IN_CELL:
        cells = len(keys) // size
        breadths = [probes for probes in PROBES if probes < cells] + [cells]
        for kind in Rabitq, FaissCells:
            yield from ((kind(keys, cells, variant), breadths) for variant in kind.variants)
        if not quick:  # Its codes take seconds to train.
            codes = FaissCodes(keys, cells, RERANKED[0])
            for times_k in RERANKED:
                codes.prepare(times_k)
                yield codes, breadths
    yield Graph(keys), EFS


def widening(peer: Any, breadths: Iterable[int], work: Work, slowest: float) -> Iterator[Point]:
    recalls = []
    for peer.probes in breadths:
        work.run(peer, slice(50))  # This brings the peer's tables into the cache.
        seconds, recall = race(work, {"peer": peer})["peer"]
        yield seconds, recall
        recalls.append(recall)
        if recall >= NEARLY_ALL or seconds > slowest or recalls[-4:] == [recall] * 4:
            return


def curves(keys: Keys, size: int, quick: bool) -> dict[str, list[Point]]:
    """Each index's points. ecore's are in the order of RECALLS."""
    stream = last_of(keys, 2 * size + (20 if quick else 1000))
    work = Work(size, 0, stream[2 * size :], 1, writes=False)
    work.truth = np.concatenate(work.run(turned_over(stream, size, 1, 0)))
    searched = EPISODE if quick else SEARCHED
    ours = {str(recall): turned_over(stream, size, recall, searched) for recall in RECALLS}
    points: dict[str, list[Point]] = {"ecore": list(race(work, ours).values())}
    slowest = SLOWEST * points["ecore"][-1][0]
    for peer, breadths in peers(stream[size : 2 * size], quick):
        points.setdefault(peer.name, []).extend(widening(peer, breadths, work, slowest))
    return points


def run(report: Report, quick: bool) -> None:
    if quick:
        cases = {"Stand-in": (like_atari(3000, 128)[0], 2500)}
    else:
        cases = {
            "Ms. Pac-Man": (np.concatenate(atari_keys("ms_pacman", LONG_PLAY)), 200_000),
            "Conv": (conv_keys(), 50_000),
            "Text": (text_keys(), 50_000),
        }
    report.section("One query and no writes, by the recall asked for", by_peer=True)
    found = {}
    for name, (keys, size) in cases.items():
        label = f"{name}, {size:,}×{keys.shape[1]}"
        found[label] = points = curves(keys, size, quick)
        for asked, (ours, reached) in zip(RECALLS[:-1], points["ecore"], strict=False):
            work = f"{label}, at {asked} (reached {reached:.4f})"
            for peer in list(points)[1:]:
                if enough := [point for point in points[peer] if point[1] >= asked]:
                    seconds, recall = min(enough)
                    report.speedup(work, ours, {peer: seconds}, recall=recall)
    report.keep("asked", RECALLS)
    report.keep("curves", found)
