"""`EpisodicMemory.estimate`, against the same agent on a dict and a FAISS index for each action.

This is the call that an agent makes at each step. The Atari keys are dealt at random to the game's
actions. For each action the peer asks a `dict`, then searches its index and averages the values. It
keeps no LRU order. No state is asked for twice, even on a warm cache. `knn` describes the indexes
and the cold cache.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence

import faiss
import numpy as np

import ecore
from bench.data.keys import GAMES, Keys, atari_keys, like_atari
from bench.harness import Report
from bench.knn.peers import EPISODE, Search, elapsed, run_all
from bench.knn.race import FAST_SCAN, FLAT, Flush, cold_times
from bench.knn.tuned import K, Task, fast_scan

ACTIONS = {"qbert": 6, "ms_pacman": 9}
QUERIES = 128


class Agent:
    """For each action: a dict from a key's bytes to its value, a search, and the values by row."""

    def __init__(self) -> None:
        self.tables: list[tuple[dict[bytes, float], Search, np.ndarray]] = []

    def estimate(self, key: Keys) -> np.ndarray:
        name, row, estimates = key.tobytes(), key[None], np.empty(len(self.tables))
        for action, (known, search, values) in enumerate(self.tables):
            value = known.get(name)
            estimates[action] = values[search(row)[1][0]].sum() / K if value is None else value
        return estimates


def warm_times(estimates: Mapping[str, Search], queries: Sequence[Keys]) -> dict[str, float]:
    """No state comes twice, since ecore remembers its recent searches."""
    samples: dict[str, list[float]] = {name: [] for name in estimates}
    for turn in range(5):
        part = queries[turn::5]
        for name, estimate in estimates.items():
            run_all(estimate, part[:8])
            samples[name].append(
                elapsed(functools.partial(run_all, estimate, part[8:])) / len(part[8:])
            )
    return {name: statistics.median(times) for name, times in samples.items()}


def race(report: Report, game: str, keys: Keys, later: Keys, quick: bool) -> None:
    rng, width = np.random.default_rng(0), ACTIONS[game]
    actions, values = rng.integers(width, size=len(keys)), rng.random(len(keys))
    memory = ecore.EpisodicMemory(len(keys), keys.shape[1], width, k=K, backend="kdtree")
    for start in range(0, len(keys), EPISODE):
        memory.write(*(part[start : start + EPISODE] for part in (keys, values, actions)))

    later = rng.permutation(later)
    checked, cold, warm = later[:8], later[8 : 8 + QUERIES], later[8 + QUERIES :][: 4 * QUERIES]
    agents, recalls = {FLAT: Agent(), FAST_SCAN: Agent()}, []
    for action in range(width):
        own_keys, own_values = keys[actions == action], values[actions == action]
        known = dict(zip(map(bytes, own_keys), own_values.tolist(), strict=True))
        flat = faiss.IndexFlatL2(keys.shape[1])
        flat.add(own_keys)
        exact = functools.partial(memory.query, actions=action, touch=False)
        tuned = fast_scan(Task(own_keys, np.concatenate([cold, warm]), exact))
        agents[FLAT].tables.append((known, functools.partial(flat.search, k=K), own_values))
        agents[FAST_SCAN].tables.append((known, tuned.search, own_values))
        recalls.append(tuned.recall)

    # The median, because FAISS's float32 distances now and then swap in a wrong neighbour.
    for key in *checked, keys[0]:
        for agent in agents.values():
            gaps = memory.estimate(key) - agent.estimate(key)
            assert np.median(np.abs(gaps)) < 1e-12, "the agents must give the same estimates"

    estimates = {"ecore": memory.estimate} | {name: agents[name].estimate for name in agents}
    strides = dict.fromkeys(estimates, 1)
    for cache, times in [
        ("cold", cold_times(estimates, list(cold), strides, Flush(quick))),
        ("warm", warm_times(estimates, list(warm))),
    ]:
        work = f"{GAMES[game]}, {len(keys):,} keys in {width} tables, {cache} cache"
        report.speedup(work, times["ecore"], {FLAT: times[FLAT]})
        recall = statistics.mean(recalls)
        report.speedup(work, times["ecore"], {FAST_SCAN: times[FAST_SCAN]}, recall=recall)


def run(report: Report, quick: bool) -> None:
    report.section("`estimate` of an unseen state, against a `dict` and FAISS", by_peer=True)
    for game in ["qbert"] if quick else ACTIONS:
        race(report, game, *(like_atari(3000) if quick else atari_keys(game)), quick)
