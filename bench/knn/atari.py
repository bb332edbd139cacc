"""The KD-tree on the keys of Atari frames, against FAISS at its best and hnswlib."""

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
