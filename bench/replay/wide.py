"""Replay for simulators that step thousands of environments at once.

Flashbax and TorchRL hold each step as one row of floats, which is packed ahead of the timing and
left packed in the batch. Flashbax is jitted, and its state is donated. Every library has the same
cores. cpprb knows nothing of autoreset, so it spends no time on leaving the reset rows out.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import ecore
from bench.calls.replay import Ring
from bench.harness import Report, in_fresh_process, timings
from bench.replay.peers import Calls, Steps

OBS, ACTION = 48, 12
EPISODE = 256  # steps, under autoreset


def cycle_of_steps(envs: int, obs_size: int = OBS, action_size: int = ACTION) -> list[Steps]:
    """A few steps of every environment. The last leads back to the first."""
    rng = np.random.default_rng(0)
    states = list(rng.random((4, envs, obs_size), np.float32))
    action, reward = rng.random((envs, action_size), np.float32), rng.random(envs, np.float32)
    pairs = itertools.pairwise([*states, states[0]])
    return [Steps(obs, action, reward, next_obs, np.zeros(envs, bool)) for obs, next_obs in pairs]


def with_episodes(steps: list[Steps]) -> list[Steps]:
    """A longer cycle, in which each environment's episode ends once, at a time of its own."""
    ends_at = np.random.default_rng(0).integers(EPISODE, size=len(steps[0].reward))
    return [
        Steps(obs, action, reward * (ends_at != (t - 1) % EPISODE), next_obs, ends_at == t)
        for t, (obs, action, reward, next_obs, _) in zip(range(EPISODE), itertools.cycle(steps))
    ]


def packed(step: Steps) -> np.ndarray:
    return np.column_stack(step).astype(np.float32)


def ecore_calls(steps: list[Any], length: int, batch: int, **options: Any) -> Calls:
    obs, action = steps[0][:2]
    fields = {"obs": ecore.Field(obs.shape[1]), "action": ecore.Field(action.shape[1])}
    buffer = ecore.ReplayBuffer(length * len(obs), **fields, num_envs=len(obs), seed=0, **options)
    following = itertools.cycle(steps).__next__
    return {"add": lambda: buffer.add(*following()), "sample": lambda: buffer.sample(batch)}


def cpprb_calls(steps: list[Steps], length: int, batch: int, prioritized: bool = False) -> Calls:
    """Its `next_of` assumes one environment, so it stores both observations."""
    import cpprb

    shapes = {"obs": OBS, "act": ACTION, "rew": 1, "next_obs": OBS, "done": 1}
    fields = {name: {"shape": shape} for name, shape in shapes.items()}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(length * len(steps[0].reward), fields)
    following = itertools.cycle([dict(zip(shapes, step, strict=True)) for step in steps]).__next__
    return {"add": lambda: buffer.add(**following()), "sample": lambda: buffer.sample(batch)}


def flashbax_calls(steps: list[Steps], length: int, batch: int) -> Calls:
    """Each step is one row of floats, packed ahead of the timing and left packed in the batch."""
    import flashbax
    import jax

    rows = [jax.device_put(packed(step)) for step in steps]
    buffer = flashbax.make_item_buffer(length * len(rows[0]), 1, batch, add_batches=True)
    state, following = buffer.init(rows[0][0]), itertools.cycle(rows).__next__
    add_to, draw_from = jax.jit(buffer.add, donate_argnums=0), jax.jit(buffer.sample)
    key = itertools.cycle(list(jax.random.split(jax.random.key(0), 64))).__next__

    def add() -> None:
        nonlocal state
        state = jax.block_until_ready(add_to(state, following()))

    return {"add": add, "sample": lambda: jax.block_until_ready(draw_from(state, key()))}


def torchrl_calls(steps: list[Steps], length: int, batch: int) -> Calls:
    import torch
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    following = itertools.cycle([torch.from_numpy(packed(step)) for step in steps]).__next__
    buffer = ReplayBuffer(storage=LazyTensorStorage(length * len(steps[0].reward)))
    return {"add": lambda: buffer.extend(following()), "sample": lambda: buffer.sample(batch)}


LIBRARIES: dict[str, Callable[[list[Steps], int, int], Calls]] = {
    "ecore": ecore_calls,
    "cpprb": cpprb_calls,
    "Flashbax": flashbax_calls,
    "TorchRL": torchrl_calls,
}


def race(threads: int, envs: int, length: int, seconds: float) -> dict[str, dict[str, float]]:
    """Needs a fresh process: XLA sizes its pool by the CPUs that it may use as it starts."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import torch

    torch.set_num_threads(threads)
    ecore.set_num_threads(threads)
    steps = cycle_of_steps(envs)
    calls = {name: build(steps, length, 8 * envs) for name, build in LIBRARIES.items()}
    for library in calls.values():
        for _ in range(length):
            library["add"]()
    return {
        work: timings({name: library[work] for name, library in calls.items()}, seconds=seconds)
        for work in ("add", "sample")
    }


def with_truncated(steps: list[Steps]) -> list[tuple[Any, ...]]:
    never = np.zeros(len(steps[0].reward), bool)
    return [(*step, never) for step in steps]


def compare_adds(
    report: Report, work: str, ours: Calls, peer: str, theirs: Calls, length: int, **options: float
) -> None:
    """Times `add` once both buffers are full. Dropped rows make that take over `length` calls."""
    for _ in range(2 * length):
        ours["add"](), theirs["add"]()
    report.compare(f"{work}, against {peer}", ours["add"], {peer: theirs["add"]}, **options)


def other_adds(report: Report, envs: int, length: int, seconds: float) -> None:
    work, steps = f"Add a step of {envs:,} environments", cycle_of_steps(envs)
    compare = functools.partial(compare_adds, report, length=length, seconds=seconds)
    episodes = with_episodes(steps)
    ours = ecore_calls(with_truncated(episodes), length, 1, autoreset="next_step")
    compare(f"{work} under autoreset", ours, "cpprb", cpprb_calls(episodes, length, 1), target=1.8)

    ours = ecore_calls(steps, length, 1, sampler=ecore.Prioritized())
    theirs = cpprb_calls(steps, length, 1, prioritized=True)
    compare(f"{work} with priorities", ours, "cpprb", theirs, target=1.8)

    narrow, length = with_truncated(cycle_of_steps(envs // 4, 4, 1)), length // 2
    ring = Ring(*(np.stack([column] * length) for column in narrow[0]))
    following = itertools.cycle(narrow).__next__
    ours, theirs = ecore_calls(narrow, length, 1), {"add": lambda: ring.add(*following())}
    work = f"Add a step of {envs // 4:,} environments of 4 floats"
    compare(work, ours, "NumPy columns", theirs, target=0.3)


def run(report: Report, quick: bool) -> None:
    envs, length, seconds = (64, 8, 0.02) if quick else (4096, 256, 1.0)
    report.section(f"Replay: {envs * length:,} steps of {OBS} floats and {ACTION}-float actions")
    for threads in (1,) if quick else (1, 2):
        add, sample = in_fresh_process(race, threads, envs, length, seconds).values()
        ours = add.pop("ecore"), sample.pop("ecore")
        for name in add if threads == 1 else ():
            target = 1.8 if name == "cpprb" else None
            work = f"Add a step of {envs:,} environments, against {name}"
            report.speedup(work, ours[0], {name: add[name]}, target=target)
        for name in sample:
            target = {1: 1.7, 2: 2.2}[threads] if name == "Flashbax" else None
            work = f"Sample {8 * envs:,}{' on two threads' * (threads == 2)}, against {name}"
            report.speedup(work, ours[1], {name: sample[name]}, target=target)
    other_adds(report, envs, length, seconds)
