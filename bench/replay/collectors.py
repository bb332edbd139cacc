"""One collector process adds single steps while the learner samples by priority.

A forked collector adds steps of 17 + 6 floats as fast as it can, through a writer with the default
sizes, or to cpprb's `MPPrioritizedReplayBuffer`. A step counts once it is visible. Meanwhile the
learner draws 256 steps and updates them, without a pause or with one that stands for a network on a
GPU. The first two rows compare each with the same calls made alone. The last four compare with
cpprb, whose collector and learner wait for each other's locks.

The collector and the learner are each pinned to a core, and ecore's storing thread shares those
two. Left to itself, a virtual machine's scheduler may keep two busy processes on one core, and the
first two results are then about 0.4×.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import cpprb
import numpy as np

import ecore
from bench.harness import Report
from bench.report.results import Amount

OBS, ACTION, BATCH = 17, 6, 256
CAMERA = (480, 480, 3)
CONTEXT = multiprocessing.get_context("fork")


def rollout(length: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    obs = random.standard_normal((length + 1, OBS), np.float32)
    action = random.standard_normal((length, ACTION), np.float32)
    reward = random.standard_normal(length, np.float32)
    return obs[:-1], action, reward, obs[1:], random.random(length) < 0.01


class Ecore:
    def __init__(self, capacity: int) -> None:
        fields = {"obs": ecore.Field((OBS,)), "action": ecore.Field((ACTION,))}
        self.buffer = ecore.ReplayBuffer(capacity, **fields, sampler=ecore.Prioritized())
        self.buffer.extend(*rollout(capacity))
        self.writer = self.buffer.writer()

    def add(self, steps: list, *, directly: bool = False) -> None:
        target = self.buffer if directly else self.writer
        for obs, action, reward, next_obs, done in steps:
            target.add(obs, action, reward, next_obs, done)

    def flush(self) -> None:
        self.writer.flush()

    def learn(self, priorities: np.ndarray) -> None:
        self.buffer.update_priorities(self.buffer.sample(BATCH)["handle"], priorities)


class Cpprb:
    def __init__(self, capacity: int) -> None:
        obs = {"shape": OBS}
        fields = {"obs": obs, "act": {"shape": ACTION}, "rew": {}, "next_obs": obs, "done": {}}
        self.buffer = cpprb.MPPrioritizedReplayBuffer(capacity, fields, ctx=CONTEXT)
        self.buffer.add(**dict(zip(fields, rollout(capacity), strict=True)))

    def add(self, steps: list) -> None:
        for obs, action, reward, next_obs, done in steps:
            self.buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)

    def flush(self) -> None:
        """Its steps are visible at once."""

    def learn(self, priorities: np.ndarray) -> None:
        self.buffer.update_priorities(self.buffer.sample(BATCH)["indexes"], priorities)


@contextlib.contextmanager
def on_a_core_of_its_own(number: int) -> Iterator[None]:
    """Pins this thread. Some virtual machines keep two busy processes on one core for seconds."""
    if sys.platform != "linux":
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[number % len(cores)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@on_a_core_of_its_own(-1)
def collect(library: Ecore | Cpprb, seconds: float, pipe) -> None:
    """Sends the steps a second, counted until the last of them is visible to the learner."""
    steps, added = list(zip(*rollout(100), strict=True)), 0
    pipe.send(None)
    start = time.perf_counter()
    while time.perf_counter() < start + seconds or not added:
        library.add(steps)
        added += len(steps)
    library.flush()
    pipe.send(added / (time.perf_counter() - start))


def race(library: Ecore | Cpprb, seconds: float, pause: float) -> tuple[float, float]:
    """The collector's steps a second, and the learner's batches a second in the meantime."""
    priorities, batches = np.random.default_rng(1).random(BATCH), 0
    library.learn(priorities)
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=collect, args=(library, seconds, theirs))
    process.start()
    theirs.close()
    ours.recv()
    start = time.perf_counter()
    # It does not ask the pipe, as that would release the GIL.
    with on_a_core_of_its_own(0):
        while (elapsed := time.perf_counter() - start) < seconds or not batches:
            library.learn(priorities)
            batches += 1
            if pause:
                time.sleep(pause)
    rate = ours.recv()
    process.join()
    return rate, batches / elapsed


def calls_a_second(call: Callable[[], None], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        call()
        calls += 1
    return calls / elapsed


def against_working_alone(report: Report, ours: Ecore, seconds: float, rounds: int) -> None:
    steps, priorities = (
        list(zip(*rollout(100), strict=True)),
        np.random.default_rng(1).random(BATCH),
    )
    rates = [
        (
            *race(ours, seconds, 0),
            len(steps) * calls_a_second(lambda: ours.add(steps, directly=True), seconds / 2),
            calls_a_second(lambda: ours.learn(priorities), seconds / 2),
        )
        for _ in range(rounds)
    ]
    added, learned, added_alone, learned_alone = map(statistics.median, zip(*rates, strict=True))
    for work, rate, name, alone, target in [
        ("Steps added beside a learner that never pauses", added, "directly", added_alone, 0.5),
        ("That learner's batches", learned, "alone", learned_alone, 0.6),
    ]:
        amounts = {"ours": Amount(rate, "/s"), "baselines": {name: Amount(alone, "/s")}}
        report.figure(work, rate / alone, "×", at_least=target, **amounts)


def film(writer, steps: int, pipe) -> None:
    """Sends this process's peak memory in MB, after it has added that many camera frames."""
    frame = np.random.default_rng(0).integers(256, size=CAMERA, dtype=np.uint8)
    with writer:
        for t in range(steps):
            after = frame.copy()
            after[t % CAMERA[0]] += 1
            writer.add(frame, 0, 0, after, False)
            frame = after
    unit = 1 if sys.platform == "darwin" else 1024
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)


def peak_of_a_camera_collector(steps: int) -> float:
    """It starts from a fork server, as a forked or spawned child inherits its parent's peak."""
    context = multiprocessing.get_context("forkserver")
    buffer = ecore.ReplayBuffer(
        steps, obs=ecore.Frames(CAMERA, compress=True), action=ecore.Field()
    )
    ours, theirs = context.Pipe()
    process = context.Process(target=film, args=(buffer.writer(), steps, theirs))
    process.start()
    theirs.close()
    peak = ours.recv()
    process.join()
    return peak


def run(report: Report, quick: bool) -> None:
    capacity, seconds, rounds = (4096, 0.05, 1) if quick else (1_000_000, 1.0, 5)
    libraries = {"ecore": Ecore(capacity), "cpprb": Cpprb(capacity)}
    report.section(f"One collector process and a learner, on {capacity:,} prioritized steps")
    against_working_alone(report, libraries["ecore"], seconds, rounds)
    peak = peak_of_a_camera_collector(20 if quick else 800)
    report.figure("A collector's peak memory with 480×480×3 frames", peak, "MB", at_most=250)
    for title, pause in {"never pauses": 0, "waits 1 ms a batch": 1e-3}.items():
        results = {name: [] for name in libraries}
        for _ in range(rounds):
            for name, library in libraries.items():
                results[name].append(race(library, seconds, pause))
        ours, theirs = (map(statistics.median, zip(*results[n], strict=True)) for n in libraries)
        works = {"steps added": 5, "batches learned": None}
        for (work, target), one, other in zip(works.items(), ours, theirs, strict=True):
            report.figure(
                f"The learner {title}: {work}",
                one / other,
                "×",
                at_least=target,
                ours=Amount(one, "/s"),
                peers={"cpprb": Amount(other, "/s")},
            )
