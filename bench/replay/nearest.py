"""`buffer.nearest` beside FAISS's flat search, and what an index adds to the cost of a step.

Each step has 17 floats, and in its extras a real key, as in `knn` and `knn_learned`. ecore adds a
step before each batch of queries. Those are new keys, as in retrieval, or a sampled batch's own, as
for an entropy bonus. Both searches are exact, and FAISS's index is never updated. The cost of an
add is the mean over one replacement of every step, so it includes all of the tree's upkeep.
"""

from __future__ import annotations

import itertools
import time
from functools import partial

import numpy as np

import ecore
from bench.data.keys import LONG_PLAY, Keys, atari_keys, like_atari
from bench.data.learned import conv_keys, text_keys
from bench.harness import Report
from bench.knn.peers import faiss_flat
from bench.replay.small_steps import ACTION, OBS
from bench.report.results import Amount

QUERIES, K = 512, 10
ROUNDS = 20


class Filled:
    """A full buffer of small steps with a key in their extras, and a stream of further steps.

    The stream holds more keys than the buffer, so no add brings a key that is stored already.
    """

    def __init__(self, capacity: int, keys: Keys, index: ecore.KnnIndex | None) -> None:
        self.buffer = ecore.ReplayBuffer(
            capacity,
            obs=ecore.Field(OBS),
            action=ecore.Field(ACTION),
            extras={"z": ecore.Field(keys.shape[1:])},
            index=index,
            seed=0,
        )
        self._obs, self._action = np.ones(OBS, np.float32), np.ones(ACTION, np.float32)
        obs, action = (np.tile(one, (capacity, 1)) for one in (self._obs, self._action))
        self.buffer.extend(
            obs, action, np.zeros(capacity), obs, False, extras={"z": keys[:capacity]}
        )
        self._extras = itertools.cycle([{"z": key} for key in np.roll(keys, -capacity, axis=0)])

    def add(self, count: int = 1) -> None:
        add, obs, action = self.buffer.add, self._obs, self._action
        for extras in itertools.islice(self._extras, count):
            add(obs, action, 0.0, obs, False, extras=extras)


def search(report: Report, name: str, filled: Filled, queries: Keys, seconds: float) -> None:
    buffer = filled.buffer
    stored = buffer.get(buffer.handles(), fields=["extras"])["extras"]["z"]
    flat = faiss_flat(stored, K)
    # FAISS's products lose precision in proportion to the keys' squared lengths.
    slack = 1e-5 * np.square(stored).sum(axis=1).max()
    np.testing.assert_allclose(buffer.nearest(queries, K)[0], flat(queries)[0], atol=slack)

    def ours(batch: Keys) -> None:
        filled.add()
        buffer.nearest(batch, K)

    # An entropy bonus searches for a sampled batch's own keys, and retrieval for new ones.
    sampled = buffer.sample(QUERIES, fields=["extras"])["extras"]["z"]
    for kind, batch in ("new", queries), ("sampled", sampled):
        work, peers = f"{name}: {QUERIES} {kind} keys", {"FAISS": partial(flat, batch)}
        report.compare(work, partial(ours, batch), peers, target=5, seconds=seconds)


def adding(report: Report, name: str, plain: Filled, indexed: Filled, query: Keys) -> None:
    """Times the replacement of every step, so that the tree's rarest upkeep is counted too."""
    count, spent = plain.buffer.capacity // ROUNDS, {plain: 0.0, indexed: 0.0}
    for _, filled in itertools.product(range(ROUNDS), spent):
        start = time.perf_counter()
        filled.add(count)
        if filled is indexed:  # A search first does whatever upkeep the adds have left.
            filled.buffer.nearest(query, 1)
        spent[filled] += (time.perf_counter() - start) / (count * ROUNDS)
    shown = {"ours": Amount(spent[indexed]), "baselines": {"no index": Amount(spent[plain])}}
    more = 1e6 * (spent[indexed] - spent[plain])
    # The target is 4 µs more or three times a plain add, whichever allows more.
    allowed = max(4.0, 2e6 * spent[plain])
    report.figure(f"{name}: add a step", more, "µs more", at_most=allowed, **shown)


def run(report: Report, quick: bool) -> None:
    if quick:
        sets, seconds = {"Stand-in": (np.concatenate(like_atari(3300)), 3000)}, 0.02
    else:
        pac_man, seconds = np.concatenate(atari_keys("ms_pacman", LONG_PLAY)), 1.0
        sets = {
            "Ms. Pac-Man": (pac_man, 200_000),
            "Conv": (conv_keys(), 100_000),
            "Text": (text_keys(), 50_000),
        }
    report.section(f"A full buffer, k = {K}")
    for title, (found, capacity) in sets.items():
        name, (keys, later) = f"{title}, {capacity:,}×{found.shape[1]}", np.split(found, [-1000])
        queries = np.random.default_rng(0).permutation(later)[:QUERIES]
        indexed = Filled(capacity, keys, ecore.KnnIndex("extras.z", backend="kdtree"))
        adding(report, name, Filled(capacity, keys, None), indexed, queries[:1])
        search(report, name, indexed, queries, seconds)
