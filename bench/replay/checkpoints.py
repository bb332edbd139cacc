"""Checkpoints of a full prioritized buffer, beside its own `save` and beside `numpy.load`.

Eight priorities are updated for each new step. Bytes and waits are means of 20 checkpoints, and a
wait is the longest `sample` of another thread. The last three rows of each table use 50,000 steps.
`ECORE_BENCH_GB=10` makes the rows 10 GB, which has not been run.
"""

from __future__ import annotations

import copy
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ecore
from bench.data.atari import CACHE
from bench.harness import Report, timings
from bench.replay.frames import atari_buffer, play
from bench.report.results import Amount

WIDTH = 400
#: Priorities updated for each new step, as in a DQN that draws 32 steps for every 4.
REPLAY_RATIO = 8


class Run:
    """A buffer, and the steps that it is trained on."""

    def __init__(self, buffer: ecore.ReplayBuffer, steps: Iterator[Any]) -> None:
        self.buffer, self.steps, self._rng = buffer, steps, np.random.default_rng(0)
        self._add(buffer.capacity)

    def _add(self, count: int) -> None:
        for step in itertools.islice(self.steps, count):
            self.buffer.add(*step)

    def train(self, count: int) -> None:
        self._add(count)
        handles = self.buffer.sample(REPLAY_RATIO * count, fields=["handle"])["handle"]
        self.buffer.update_priorities(handles, 0.5 + self._rng.random(len(handles)))


def rows(capacity: int) -> Run:
    obs = np.random.default_rng(0).random((1001, WIDTH), np.float32)
    episode = [(obs[t], obs[t, :6], obs[t, 0], obs[t + 1], t == 999) for t in range(1000)]
    fields: Any = {"obs": ecore.Field((WIDTH,)), "action": ecore.Field((6,))}
    buffer = ecore.ReplayBuffer(capacity, **fields, sampler=ecore.Prioritized(), seed=0)
    return Run(buffer, itertools.cycle(episode))


def frames(capacity: int) -> Run:
    steps = play("ms_pacman", min(capacity, 30_000))
    return Run(atari_buffer(capacity, sampler=ecore.Prioritized()), steps)


def _longest_wait(buffer: ecore.ReplayBuffer, write: Callable[[], object]) -> float:
    """The longest that another thread's `sample` takes meanwhile, for the lock or for the GIL."""
    writer, longest = threading.Thread(target=write), 0.0
    before = time.perf_counter()
    writer.start()
    while True:
        buffer.sample(1, fields=["handle"])
        longest = max(longest, time.perf_counter() - before)
        if not writer.is_alive():
            return longest
        before = time.perf_counter()
        time.sleep(0.0005)


def sizes(folder: Path) -> dict[str, int]:
    return {entry.name: entry.stat().st_size for entry in os.scandir(folder)}


def _costs(report: Report, run: Run, file: Path, folder: Path, rounds: int) -> None:
    """The means include the checkpoints that also move old segments' items."""
    buffer, waits, written = run.buffer, [], []
    saving = _longest_wait(buffer, lambda: buffer.save(file))
    buffer.checkpoint(folder)
    for _ in range(rounds):
        run.train(buffer.capacity // 100)
        old = sizes(folder).keys() - {"manifest.json"}
        waits.append(_longest_wait(buffer, lambda: buffer.checkpoint(folder)))
        written.append(sum(size for name, size in sizes(folder).items() if name not in old))
    for work, ours, theirs, unit in (
        ("Bytes written", statistics.mean(written) / 1e6, file.stat().st_size / 1e6, "MB"),
        ("Other calls' wait", statistics.mean(waits), saving, "s"),
    ):
        report.figure(
            f"{work} after 1% of new steps, over a save's",
            100 * ours / theirs,
            "%",
            at_most=5,
            ours=Amount(ours, unit),
            baselines={"save": Amount(theirs, unit)},
        )


def _loading(report: Report, file: Path, folder: Path, rounds: int) -> None:
    calls: dict[str, Callable[[], object]] = {
        "numpy": lambda: dict(np.load(file)),
        "file": lambda: ecore.load(file),
        "folder": lambda: ecore.load(folder),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        start = time.perf_counter()
        loaded = call()
        samples[name].append(time.perf_counter() - start)
        del loaded
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    for name in ("file", "folder"):
        report.figure(
            f"Time to load the {name}, over NumPy's for the file",
            seconds[name] / seconds["numpy"],
            "×",
            at_most=1.2,
            ours=Amount(seconds[name]),
            peers={"numpy.load": Amount(seconds["numpy"])},
        )


def _overhead(report: Report, run: Run, scratch: Path, seconds: float) -> None:
    def calls(buffer: ecore.ReplayBuffer) -> dict[str, Callable[[], object]]:
        steps = itertools.cycle(recorded)
        handles, priorities = buffer.handles()[:: buffer.capacity // 256], np.ones(1)
        return {
            "update_priorities": lambda: buffer.update_priorities(handles, priorities[0]),
            "sample": lambda: buffer.sample(32),
            "add": lambda: buffer.add(*next(steps)),
        }

    recorded = list(itertools.islice(run.steps, 2000))
    plain, tracked = copy.deepcopy(run.buffer), copy.deepcopy(run.buffer)
    tracked.checkpoint(scratch / "tracked")
    without = calls(plain)
    for name, call in calls(tracked).items():
        times = timings({"with": call, "without": without[name]}, seconds=seconds, rounds=21)
        report.figure(
            f"`{name}` after a checkpoint, over before any",
            times["with"] / times["without"],
            "×",
            at_most=1.05,
            ours=Amount(times["with"]),
            baselines={"before": Amount(times["without"])},
        )


def run(report: Report, quick: bool) -> None:
    steps = int(float(os.environ.get("ECORE_BENCH_GB", "1")) * 600_000)
    CACHE.mkdir(parents=True, exist_ok=True)
    for what, build, large, small in (
        (f"rows of {WIDTH} floats", rows, steps, 50_000),
        ("compressed Ms. Pac-Man frames", frames, 1_000_000, 50_000),
    ):
        with tempfile.TemporaryDirectory(dir=CACHE) as name:
            scratch, main = Path(name), build(1000 if quick else large)
            file, folder = scratch / "file", scratch / "folder"
            report.section(f"Checkpoints: {main.buffer.nbytes / 1e9:.2f} GB of {what}")
            _costs(report, main, file, folder, rounds=2 if quick else 20)
            del main
            _loading(report, file, folder, rounds=1 if quick else 3)
            _overhead(
                report, build(1000 if quick else small), scratch, seconds=0.01 if quick else 0.4
            )
