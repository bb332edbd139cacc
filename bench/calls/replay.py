"""The calls of ReplayBuffer and its writers, beside NumPy columns that check and link nothing."""

from __future__ import annotations

import itertools
import multiprocessing
import threading
from typing import Any, ClassVar

import gymnasium
import numpy as np

import ecore
from bench.calls.table import RESEEDING, SAVING, Rows, Scene, Size, both

OBS, ACTION, EPISODE = 17, 6, 100
FIELDS = {"obs": ecore.Field(OBS), "action": ecore.Field(ACTION)}
NAMES = "obs", "action", "reward", "next_obs", "terminated"


class Ring:
    """Preallocated columns, which start as a copy of some steps."""

    def __init__(self, *columns: Any) -> None:
        self.columns, self.length, self.at = [x.copy() for x in columns], len(columns[0]), 0
        self.rng, self.marks = np.random.default_rng(0), np.arange(self.length)
        self.priorities = np.ones(self.length)

    def __len__(self) -> int:
        return self.length

    def add(self, *step: Any) -> None:
        at = self.at
        for column, value in zip(self.columns, step, strict=False):
            column[at] = value
        self.at = (at + 1) % self.length

    def extend(self, *steps: Any) -> None:
        start = self.at if self.at + len(steps[0]) <= self.length else 0
        self.at = start + len(steps[0])
        for column, values in zip(self.columns, steps, strict=False):
            column[start : self.at] = values
        self.at %= self.length

    def get(self, rows: Any) -> list[Any]:
        return [column.take(rows, 0) for column in self.columns]

    def draw(self, count: int) -> Any:
        return self.rng.integers(self.length, size=count)

    def sample(self, count: int) -> list[Any]:
        return self.get(self.draw(count))

    def windows(self, starts: Any, length: int) -> Any:
        return (starts[:, None] + np.arange(length)) % self.length

    def ends(self) -> Any:
        return np.flatnonzero(self.columns[4]) + 1

    def runs(self) -> list[list[Any]]:
        spans = itertools.pairwise([0, *self.ends()])
        return [[column[a:b].copy() for column in self.columns] for a, b in spans]

    def draw_weighted(self, count: int) -> tuple[Any, Any]:
        sums = np.cumsum(self.priorities)
        rows = np.searchsorted(sums, self.rng.random(count) * sums[-1])
        return rows, (self.priorities[rows] / self.priorities.min()) ** -0.4

    def update_priorities(self, rows: Any, priorities: Any) -> None:
        self.priorities[rows] = priorities**0.6


class Steps(Scene):
    """A stream of steps that leads back to its start, and a full ring of them."""

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        count, self.batch = size.stored, size.batch
        obs, ended = self.floats(count, OBS), np.arange(count) % EPISODE == EPISODE - 1
        self.all = obs, self.floats(count, ACTION), self.floats(count), np.roll(obs, -1, 0), ended
        self.plain, self.some = Ring(*self.all), [x[: self.batch] for x in self.all]
        self.arrays = dict(zip(NAMES, self.plain.columns, strict=True))
        self.steps = [
            (obs[t], self.all[1][t], 0.5, obs[(t + 1) % EPISODE], float(ended[t]))
            for t in range(EPISODE)
        ]
        self.step = itertools.cycle(self.steps).__next__
        self.places, self.numbers = self.plain.draw(self.batch), self.floats(self.batch)

    def vector_steps(self, envs: int) -> list[tuple[Any, ...]]:
        obs, rest = self.floats(4, envs, OBS), (self.floats(envs, ACTION), self.floats(envs))
        return [(obs[t], *rest, obs[(t + 1) % 4], np.zeros(envs, bool)) for t in range(4)]

    def fill(self, buffer: Any, **options: Any) -> None:
        self.ours = buffer
        self.handles = buffer.extend(*self.all, **options)[self.places]


def sample_into(s: Any) -> None:
    rows = s.plain.draw(s.batch)
    for column, name in zip(s.plain.columns, NAMES, strict=True):
        column.take(rows, 0, s.out[name], "clip")


READING: Rows = {
    "__len__": both(lambda s, x: len(x)),
    "sample": both(lambda s, x: x.sample(s.batch)),
    "sample_sequences": (
        lambda s: s.ours.sample_sequences(s.batch // 8, 8),
        lambda s: s.plain.get(s.plain.windows(s.plain.draw(s.batch // 8), 8)),
    ),
    "get": (lambda s: s.ours.get(s.handles), lambda s: s.plain.get(s.places)),
    "handles": (lambda s: s.ours.handles(), lambda s: np.roll(np.arange(len(s.plain)), 5)),
    "is_live": (
        lambda s: s.ours.is_live(s.handles),
        lambda s: s.plain.marks[s.places] == s.handles,
    ),
    "episodes": (
        lambda s: s.ours.episodes(),
        lambda s: (np.diff(ends := s.plain.ends(), prepend=0), np.add.reduceat(s.all[2], ends - 1)),
    ),
    "iter_episodes": (lambda s: list(s.ours.iter_episodes()), lambda s: s.plain.runs()),
}


class Buffer(Steps):
    of = "ReplayBuffer"
    rows: ClassVar[Rows] = {
        **READING,
        "get (one field)": (
            lambda s: s.ours.get(s.handles, fields="reward"),
            lambda s: s.plain.columns[2][s.places],
        ),
        "sample (out=)": (lambda s: s.ours.sample(s.batch, fields=NAMES, out=s.out), sample_into),
        "set_rewards": (
            lambda s: s.ours.set_rewards(s.handles, s.numbers),
            lambda s: s.plain.columns[2].__setitem__(s.places, s.numbers),
        ),
        **SAVING,
        **RESEEDING,
        "add": both(lambda s, x: x.add(*s.step())),
        "extend": both(lambda s, x: x.extend(*s.some)),
        "end_episodes": (
            lambda s: s.ours.end_episodes(),
            lambda s: s.plain.columns[4].__setitem__(s.plain.at - 1, True),
        ),
        "clear extend": (lambda s: (s.ours.clear(), s.ours.extend(*s.all)), lambda s: Ring(*s.all)),
        "for_env": (
            lambda s: ecore.ReplayBuffer.for_env(s.env, s.size.stored),
            lambda s: Ring(*s.all),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.fill(ecore.ReplayBuffer(size.stored, **FIELDS, seed=0))
        self.out, self.env = (
            self.ours.sample(self.batch, fields=NAMES),
            gymnasium.make("Pendulum-v1"),
        )


class VectorBuffer(Steps):
    of = "ReplayBuffer"
    rows: ClassVar[Rows] = {"add (vector)": both(lambda s, x: x.add(*s.step()))}

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        steps, length = self.vector_steps(size.envs), size.stored // size.envs
        self.step = itertools.cycle(steps).__next__
        self.plain = Ring(*(np.stack([x] * length) for x in steps[0]))
        self.ours = ecore.ReplayBuffer(size.stored, **FIELDS, num_envs=size.envs)
        for _ in range(4 * (length // 4 + 1)):
            self.ours.add(*self.step())


def replace(s: Any) -> None:
    s.handles = s.ours.replace(s.handles, *s.some[1:])


def replace_plainly(s: Any) -> None:
    for column, values in zip(s.plain.columns[1:], s.some[1:], strict=True):
        column[s.places] = values
    s.plain.priorities[s.places] = 1


class BufferWithOptions(Steps):
    of = "ReplayBuffer"
    rows: ClassVar[Rows] = {
        "sample (prioritized)": (
            lambda s: s.ours.sample(s.batch),
            lambda s: s.plain.get(s.plain.draw_weighted(s.batch)[0]),
        ),
        "update_priorities": (
            lambda s: s.ours.update_priorities(s.handles, s.numbers),
            lambda s: s.plain.update_priorities(s.places, s.numbers),
        ),
        "get_priorities": (
            lambda s: s.ours.get_priorities(s.handles),
            lambda s: s.plain.priorities[s.places],
        ),
        "set_extras": (
            lambda s: s.ours.set_extras(s.handles, s.numbers),
            lambda s: s.plain.columns[2].__setitem__(s.places, s.numbers),
        ),
        "get_snapshots": (
            lambda s: s.ours.get_snapshots(s.handles),
            lambda s: [s.snapshots[place] for place in s.places.tolist()],
        ),
        "eviction_candidates": (
            lambda s: s.ours.eviction_candidates(),
            lambda s: s.plain.draw_weighted(16),
        ),
        "replace": (replace, replace_plainly),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.places = self.rng.permutation(size.stored)[: self.batch]
        self.snapshots = [obs.tobytes() for obs in self.all[0]]
        options = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}
        options |= {"extras": ecore.Field(), "snapshots": True}
        buffer = ecore.ReplayBuffer(size.stored, **FIELDS, **options, seed=0)
        self.fill(buffer, extras=self.all[2], snapshot=self.snapshots)


class IndexedBuffer(Steps):
    of = "ReplayBuffer"
    rows: ClassVar[Rows] = {
        "nearest": (
            lambda s: s.ours.nearest(s.some[0][:8], 5),
            lambda s: np.argpartition(s.norms - 2 * s.some[0][:8] @ s.all[0].T, 5)[:, :5],
        )
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size._replace(stored=max(size.stored // 10, size.batch)))
        index, self.norms = ecore.KnnIndex("obs"), (self.all[0] ** 2).sum(axis=1)
        self.fill(ecore.ReplayBuffer(self.size.stored, **FIELDS, index=index))


class Options(Steps):
    of = "ecore"
    rows: ClassVar[Rows] = {
        "LinearSchedule.__call__": (
            lambda s: s.schedule(s.batch),
            lambda s: 0.4 + min(s.batch / 10_000, 1.0) * 0.6,
        ),
        "TrajectoryEnergy.__call__": (
            lambda s: s.energy({"obs": {"x": s.some[0]}, "next_obs": {"x": s.some[3]}}),
            lambda s: (
                np.diff((np.diff(s.some[0][:, :3], axis=0) ** 2).sum(axis=1) + s.some[0][1:, 2])
                .clip(0, 0.5)
                .sum()
            ),
        ),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.schedule = ecore.LinearSchedule(0.4, 1.0, 10_000)
        self.energy = ecore.TrajectoryEnergy(key="x")


class PipeWriter:
    """Sends lists of calls down a pipe, to a thread that makes them on a ring."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._calls = ring, list[tuple[str, tuple[Any, ...]]]()
        self._near, self._far = multiprocessing.Pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def add(self, *step: Any) -> None:
        self._calls.append(("add", step))

    def extend(self, *steps: Any) -> None:
        self._calls.append(("extend", steps))

    def end_episodes(self) -> None:
        self._calls.append(("__len__", ()))

    def flush(self) -> None:
        self._near.send(self._calls)
        self._calls.clear()
        self._near.recv()

    def close(self) -> None:
        self._near.send(None)
        self._thread.join()

    def _serve(self) -> None:
        while (calls := self._far.recv()) is not None:
            for name, arguments in calls:
                getattr(self._ring, name)(*arguments)
            self._far.send(None)


WRITING: Rows = {
    "add flush": both(lambda s, x: ([x.add(*step) for step in s.steps], x.flush())),
    "extend flush": both(lambda s, x: (x.extend(*s.some), x.flush())),
    "end_episodes flush": both(lambda s, x: (x.end_episodes(), x.flush())),
}


def open_and_close(s: Any) -> None:
    with s.buffer.writer() as writer:
        writer.add(*s.step())


class Writer(Steps):
    of = "ProcessWriter"
    rows: ClassVar[Rows] = {
        **WRITING,
        "ReplayBuffer.writer": (open_and_close, lambda s: PipeWriter(s.ring).close()),
    }

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.buffer, self.ring = ecore.ReplayBuffer(size.stored, **FIELDS), self.plain
        self.ours, self.plain = self.buffer.writer().__enter__(), PipeWriter(self.ring)

    def close(self) -> None:
        self.ours.__exit__(None, None, None)
        self.plain.close()
        super().close()
