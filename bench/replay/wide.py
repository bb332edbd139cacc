"""Replay for simulators that step thousands of environments at once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

import numpy as np

import ecore
from bench.harness import Report, in_fresh_process, timings
from bench.replay.peers import Calls, Steps

OBS, ACTION = 48, 12


def cycle_of_steps(envs: int) -> list[Steps]:
    """A few steps of every environment. The last leads back to the first."""
    rng = np.random.default_rng(0)
    states = list(rng.random((4, envs, OBS), np.float32))
    action, reward = rng.random((envs, ACTION), np.float32), rng.random(envs, np.float32)
    pairs = itertools.pairwise([*states, states[0]])
    return [Steps(obs, action, reward, next_obs, np.zeros(envs, bool)) for obs, next_obs in pairs]


def packed(step: Steps) -> np.ndarray:
    return np.column_stack(step).astype(np.float32)


def ecore_calls(steps: list[Steps], length: int, batch: int) -> Calls:
    envs, following = len(steps[0].reward), itertools.cycle(steps).__next__
    fields = {"obs": ecore.Field(OBS), "action": ecore.Field(ACTION)}
    buffer = ecore.ReplayBuffer(length * envs, **fields, num_envs=envs, seed=0)
    return {"add": lambda: buffer.add(*following()), "sample": lambda: buffer.sample(batch)}


def cpprb_calls(steps: list[Steps], length: int, batch: int) -> Calls:
    """Its `next_of` assumes one environment, so it stores both observations."""
    import cpprb

    shapes = {"obs": OBS, "act": ACTION, "rew": 1, "next_obs": OBS, "done": 1}
    fields = {name: {"shape": shape} for name, shape in shapes.items()}
    buffer = cpprb.ReplayBuffer(length * len(steps[0].reward), fields)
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
