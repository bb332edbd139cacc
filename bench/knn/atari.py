"""Exact search on the keys of Atari frames, against FAISS at its best and hnswlib.

Keys are distinct frames of random play, projected to 64 numbers, and queries come from later play.
No query equals a stored key. Each race is for 11 neighbours. ecore's index is filled 500 keys at a
time, a quarter of them overwrite others, and a sample of its results must equal a float64 scan's.

The peers are tuned on the timed queries:

- IndexFlatL2 is FAISS's exact scan. Batches take its BLAS route.
- Panorama is FAISS's `IndexFlatL2Panorama` after `PCAMatrix`, which is also exact. It has the
  fastest of 2 to 32 levels, and then of three block sizes.
- fast-scan is FAISS's 4-bit `IndexSQFastScan` under `IndexRefineFlat`, with the least `k_factor`
  for a recall of 0.999.
- hnswlib is an approximate graph with `M=16` and `ef_construction=200`, and the least `ef` for a
  recall of 0.99.

A cold cache is what an agent meets, since its emulator or network runs between queries. Each of 256
queries is asked once, after 128 MB of other memory has been read, and the mean counts. On a warm
cache the same queries come again and again. A search that takes 2 ms or more gets an even sample of
the lone queries, and a batch that takes over a second is timed once.

The floor is the call, plus the bytes that the search read over the measured bandwidth. A search
that pruned more would have a lower floor, and a batch answered by a matrix product has none.
"""

from __future__ import annotations

import functools
import statistics

import ecore
from bench.data.keys import GAMES, atari_keys, like_atari
from bench.harness import Report, timings
from bench.knn.peers import verify
from bench.knn.race import BATCH, COLD, FLAT, MANY, WARM, Race, Targets, report_all
from bench.knn.tuned import K

TARGETS: dict[str, Targets] = {
    "qbert": {(COLD, FLAT): 22, (WARM, FLAT): 8},
    "ms_pacman": {(COLD, FLAT): 12, (WARM, FLAT): 8},
}


def two_threads_gain(race: Race, seconds: float) -> float:
    def search(threads: int) -> None:
        ecore.set_num_threads(threads)
        race.index.search(race.queries, K)

    times = timings({str(n): functools.partial(search, n) for n in (1, 2)}, seconds=seconds)
    ecore.set_num_threads(2)
    verify(race.index, race.keys, race.queries, K)
    ecore.set_num_threads(1)
    return times["1"] / times["2"]


def run(report: Report, quick: bool) -> None:
    races, gains = [], []
    for game in ["qbert"] if quick else GAMES:
        race = Race(GAMES[game], *(like_atari(3000) if quick else atari_keys(game)))
        race.run(quick)
        races.append((race, TARGETS.get(game, {})))
        gains.append(two_threads_gain(race, 0.01 if quick else 0.2))
    report_all(report, races)

    report.section("Geometric means over these keys")
    for kind, least in (COLD, None), (WARM, 20), (MANY, 5):
        mean = statistics.geometric_mean(race.ratio(kind, FLAT) for race, _ in races)
        report.figure(f"{kind}, against {FLAT}", mean, "×", at_least=least)
    mean = statistics.geometric_mean(gains)
    report.figure(f"A batch of {BATCH} on two threads, against one", mean, "×", at_least=1.7)
