"""One collector process adds single steps while the learner samples by priority, beside cpprb."""

from __future__ import annotations

import multiprocessing
import statistics
import time

import cpprb
import numpy as np

import ecore
from bench.harness import Report
from bench.report.results import Amount

OBS, ACTION, BATCH = 17, 6, 256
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

    def add(self, steps: list) -> None:
        for obs, action, reward, next_obs, done in steps:
            self.writer.add(obs, action, reward, next_obs, done)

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


def collect(library: Ecore | Cpprb, seconds: float, pipe) -> None:
    """Sends the steps a second, counted until the last of them is visible to the learner."""
    steps, added = list(zip(*rollout(100), strict=True)), 0
    pipe.send(None)
    start = time.perf_counter()
    while time.perf_counter() < start + seconds:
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
    # Asking the pipe would release the GIL, which would flatter the threads that store the steps.
    while (elapsed := time.perf_counter() - start) < seconds:
        library.learn(priorities)
        batches += 1
        if pause:
            time.sleep(pause)
    rate = ours.recv()
    process.join()
    return rate, batches / elapsed


def run(report: Report, quick: bool) -> None:
    capacity, seconds, rounds = (4096, 0.05, 1) if quick else (1_000_000, 1.0, 5)
    libraries = {"ecore": Ecore(capacity), "cpprb": Cpprb(capacity)}
    report.section(f"One collector process and a learner, on {capacity:,} prioritized steps")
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
