"""The calls of ecore.compat, beside the same plain stand-ins as the native classes have."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from typing import Any, ClassVar

import numpy as np

from bench.calls.episodic import DIM, K, Keys, Table, search
from bench.calls.replay import EPISODE, Ring, Steps
from bench.calls.table import RESEEDING, SAVING, Rows, Scene, Size, both
from ecore import compat
from ecore.compat import knn_cuda_fixmem

ADAPTER: Rows = {"__len__": both(lambda s, x: len(x)), **SAVING, **RESEEDING}
PRIORITIES: Rows = {
    "update_priorities": both(lambda s, x: x.update_priorities(s.places, s.numbers)),
}


class Baselines(Steps):
    of = "compat.ReplayBuffer"
    rows: ClassVar[Rows] = {
        "add": both(lambda s, x: x.add(*s.step())),
        "sample": both(lambda s, x: x.sample(s.batch)),
        **ADAPTER,
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.ours = self.make()
        for _ in range(size.stored):
            self.ours.add(*self.step())

    def make(self) -> Any:
        return compat.ReplayBuffer(self.size.stored)


class PrioritizedBaselines(Baselines):
    of = "compat.PrioritizedReplayBuffer"
    rows: ClassVar[Rows] = {
        "sample": (
            lambda s: s.ours.sample(s.batch),
            lambda s: s.plain.get(s.plain.draw_weighted(s.batch)[0]),
        ),
        **PRIORITIES,
    }

    def make(self) -> Any:
        return compat.PrioritizedReplayBuffer(self.size.stored, 0.6)


def masked(s: Any, starts: Any, columns: list[int]) -> list[Any]:
    """Windows of 4 steps of these columns, with zeros after an episode's end."""
    rows = s.plain.windows(starts, 4)
    ended = s.plain.columns[4][rows]
    mask = (np.cumsum(ended, axis=1) - ended == 0).astype(np.float32)
    return [(s.plain.columns[c][rows].T * mask.T).T for c in columns]


class FastReplay(Steps):
    of = "compat.FastReplayBuffer"
    rows: ClassVar[Rows] = {
        "get_random_batch": (
            lambda s: s.ours.get_random_batch(s.batch),
            lambda s: s.plain.sample(s.batch),
        ),
        "gather_indices": (
            lambda s: s.ours.gather_indices(s.places),
            lambda s: s.plain.get(s.places),
        ),
        "gather_n_steps_indices": (
            lambda s: s.ours.gather_n_steps_indices(s.places, 4),
            lambda s: (s.all[0][s.places], masked(s, s.places, [1, 2, 3, 4])),
        ),
        "gather_n_steps_indices_for_representations": (
            lambda s: s.ours.gather_n_steps_indices_for_representations(s.places, 4),
            lambda s: (s.plain.get(s.places), masked(s, s.places, [1])),
        ),
        "get_n_steps_random_batch": (
            lambda s: s.ours.get_n_steps_random_batch(s.batch, 4),
            lambda s: (s.all[0][rows := s.plain.draw(s.batch)], masked(s, rows, [1, 2, 3, 4])),
        ),
        "gather_n_steps_actions": (
            lambda s: s.ours.gather_n_steps_actions(s.places, 4),
            lambda s: masked(s, s.places, [1]),
        ),
        "get_n_steps_random_actions_batch": (
            lambda s: s.ours.get_n_steps_random_actions_batch(s.batch, 4),
            lambda s: masked(s, s.plain.draw(s.batch), [1]),
        ),
        **ADAPTER,
        "add": (lambda s: s.ours.add(s.chunk), lambda s: s.plain.extend(*s.some)),
        "add_frame": (
            lambda s: s.ours.add_frame(s.frame()),
            lambda s: s.plain.add(*s.frame().values()),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        names, first = ("obs", "act", "rew", "nobs", "don", "first"), np.roll(self.all[4], 1)
        self.all, self.some = (*self.all, first), [*self.some, first[: self.batch]]
        self.plain = Ring(*self.all)
        self.ours = compat.FastReplayBuffer(size.stored, visual_data=False)
        self.ours.add(dict(zip(names, self.all, strict=True), n=size.stored))
        self.chunk = dict(zip(names, self.some, strict=True), n=self.batch)
        frames = [dict(zip(names, (*x, t == 0), strict=True)) for t, x in enumerate(self.steps)]
        self.frame = itertools.cycle(frames).__next__


def store(s: Any) -> None:
    obs, action, reward, _, done = s.step()
    s.ours.store_effect(s.ours.store_frame(obs), action, reward, done == 1)


class FrameHistory(Steps):
    of = "compat.FrameHistoryBuffer"
    rows: ClassVar[Rows] = {
        "sample": PrioritizedBaselines.rows["sample"],
        "can_sample": (lambda s: s.ours.can_sample(s.batch), lambda s: len(s.plain) > s.batch),
        "encode_recent_observation": (
            lambda s: s.ours.encode_recent_observation(),
            lambda s: s.plain.columns[0][s.plain.at - 1].copy(),
        ),
        **PRIORITIES,
        **ADAPTER,
        "store_frame store_effect": (store, lambda s: s.plain.add(*s.step())),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size._replace(stored=max(size.stored // 4, size.batch)))
        self.ours = compat.FrameHistoryBuffer(self.size.stored, 1, alpha=0.6, lander=True)
        for _ in range(self.size.stored + EPISODE):
            store(self)


def store_image(s: Any) -> None:
    s.ours.store_effect(s.ours.store_frame(s.frame()), 1, 0.5, False)


def stack_plainly(s: Any) -> Any:
    frames = s.plain.columns[0]
    return np.concatenate([frames[s.plain.at - back] for back in (4, 3, 2, 1)], axis=2)


def sample_stacks(s: Any) -> Any:
    starts = s.plain.draw(s.batch)
    frames = s.plain.columns[0][s.plain.windows(starts, 5)].transpose(1, 0, 2, 3, 4)
    stacks = np.concatenate(frames[:4], axis=3), np.concatenate(frames[1:], axis=3)
    return stacks, [column[starts] for column in s.plain.columns[1:]]


class ImageHistory(Scene):
    """A square moves over a still 84x84 picture. The baseline keeps its frames uncompressed."""

    of = "compat.FrameHistoryBuffer"
    rows: ClassVar[Rows] = {
        "sample (images)": (lambda s: s.ours.sample(s.batch), sample_stacks),
        "store_frame encode_recent_observation store_effect (images)": (
            lambda s: (store_image(s), s.ours.encode_recent_observation()),
            lambda s: (s.plain.add(s.frame(), 1, 0.5, False), stack_plainly(s)),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        count, self.batch = size.stored // 10, max(size.batch // 16, 32)
        frames = np.stack([self.rng.integers(256, size=(84, 84, 1), dtype=np.uint8)] * count)
        for t, frame in enumerate(frames):
            frame[t % 76 :, t % 71 :][:8, :8] = 255
        self.frame = itertools.cycle(frames).__next__
        self.plain = Ring(frames, np.ones(count, int), self.floats(count), np.zeros(count, bool))
        self.ours = compat.FrameHistoryBuffer(count, 4)
        for _ in range(count + 1):
            store_image(self)


def add_plainly(s: Any) -> None:
    key, place = s.key(), s.places[0]
    s.plain.keys[place], s.plain.norms[place], s.plain.values[place] = key, key @ key, 1


class OneKeyAtATime(Keys):
    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.key, self.one = itertools.cycle(self.all).__next__, self.queries[:1]


class LruKnn(OneKeyAtATime):
    of = "compat.LRU_KNN"
    rows: ClassVar[Rows] = {
        "peek": (lambda s: s.ours.peek(s.one[0], 1.0, True), lambda s: s.plain.search(s.one)),
        "knn_value": (lambda s: s.ours.knn_value(s.one[0], K), lambda s: s.plain.estimate(s.one)),
        "save load": (
            lambda s: (s.ours.save(0), s.ours.load(0)),
            lambda s: (s.save_arrays(), s.load_arrays()),
        ),
        "add update_kdtree": (
            lambda s: (s.ours.add(s.key(), 1.0), s.ours.update_kdtree()),
            add_plainly,
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self._back = contextlib.ExitStack()
        self._back.callback(os.chdir, os.getcwd())
        os.chdir(self.folder)  # It saves below the working folder.
        self.ours = compat.LRU_KNN(self.count, DIM, "calls")
        for key in self.all:
            self.ours.add(key, 1.0)

    def close(self) -> None:
        self._back.close()
        super().close()


class Qdnd(Keys):
    of = "compat.QDND"
    rows: ClassVar[Rows] = {
        "query": (
            lambda s: s.ours.query(s.queries, 0, K),
            lambda s: s.plain.get(s.plain.search(s.queries)[1]),
        ),
        "has_enough_entries": (
            lambda s: s.ours.has_enough_entries(K),
            lambda s: all(len(table) > K for table in [s.plain]),
        ),
        "sample_embeddings": (
            lambda s: s.ours.sample_embeddings(s.batch),
            lambda s: s.plain.keys[s.rng.integers(s.count, size=s.batch)],
        ),
        "add": (
            lambda s: s.ours.add(s.keys, s.actions[: s.batch], s.numbers),
            lambda s: s.plain.search(s.keys),
        ),
        "update_keys_and_values": (
            lambda s: s.ours.update_keys_and_values(
                s.actions[: s.batch], s.gradients, s.gradients[..., 0], s.neighbours
            ),
            lambda s: s.plain.descend(s.neighbours, s.gradients),
        ),
        **RESEEDING,
        "compat.load_dnd": (
            lambda s: compat.load_dnd(s.folder),
            lambda s: pickle.loads((s.folder / "plain").read_bytes()),
        ),
        "clean add": (
            lambda s: (s.ours.clean(), s.ours.add(s.all, s.actions, s.zeros)),
            lambda s: Table(s.all),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.actions = np.zeros(self.count, int)
        self.ours = compat.QDND(self.count, DIM, 1, key_error_threshold=0, learning_rate=1e-6)
        self.ours.add(self.all, self.actions, self.zeros)
        (self.folder / "0.dnd").write_bytes(pickle.dumps(self.ours))
        (self.folder / "plain").write_bytes(pickle.dumps(self.plain))


class FixedMemory(OneKeyAtATime):
    of = "compat.knn_cuda_fixmem"
    rows: ClassVar[Rows] = {
        "knn": (lambda s: knn_cuda_fixmem.knn(s.address, s.queries, K, s.count), search),
        "knn_conditional": (
            lambda s: knn_cuda_fixmem.knn_conditional(s.address, s.queries, s.mask, K, s.count),
            search,
        ),
        "add": (lambda s: knn_cuda_fixmem.add(s.address, 0, s.key()), add_plainly),
        "allocate free": (lambda s: knn_cuda_fixmem.free(s.allocate()), lambda s: s.all.copy()),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.address, self.mask = self.allocate(), np.arange(self.count) % 2 == 0
        for slot, key in enumerate(self.all):
            knn_cuda_fixmem.add(self.address, slot, key)

    def allocate(self) -> int:
        return knn_cuda_fixmem.allocate(self.count, DIM, self.batch, K)

    def close(self) -> None:
        knn_cuda_fixmem.free(self.address)
        super().close()
