"""The bytes that a full buffer takes for each step, beside the peers' in their leanest forms.

Each peer stores an observation once where it can: cpprb with `next_of`, which serves only one
environment, Stable-Baselines3 with `optimize_memory_usage`, and Flashbax in its flat buffer. The
last two lose each episode's final observation, and are charged only for their arrays. ecore and
cpprb are charged their resident memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ecore
from bench.harness import Report, in_fresh_process, resident_bytes
from bench.report.results import Amount


class Case(NamedTuple):
    obs: int
    action: int
    envs: int
    prioritized: bool
    at_most: float | None = None


CASES = {
    "Uniform, 17 + 6 floats": Case(17, 6, 1, False, at_most=135),
    "Prioritized, 17 + 6 floats": Case(17, 6, 1, True),
    "4,096 environments, 48 + 12 floats": Case(48, 12, 4096, False),
}
EPISODE = 1000


def ecore_buffer(case: Case, count: int) -> Callable[..., object]:
    buffer = ecore.ReplayBuffer(
        count,
        obs=ecore.Field(case.obs),
        action=ecore.Field(case.action),
        sampler=ecore.Prioritized() if case.prioritized else ecore.Uniform(),
        **({"num_envs": case.envs} if case.envs > 1 else {}),
    )
    return buffer.add if case.envs > 1 else buffer.extend


def cpprb_buffer(case: Case, count: int) -> Callable[..., object]:
    """Its `next_of` stores each observation once, but assumes one environment."""
    import cpprb

    shapes = {"obs": case.obs, "act": case.action, "rew": 1, "next_obs": case.obs, "done": 1}
    fields = {name: {"shape": shape} for name, shape in shapes.items()}
    fields["done"]["dtype"] = np.bool_
    options = {} if case.envs > 1 else {"next_of": "obs"}
    if options:
        del fields["next_obs"]
    kind = cpprb.PrioritizedReplayBuffer if case.prioritized else cpprb.ReplayBuffer
    buffer = kind(count, fields, **options)

    def add(*step: Any) -> None:
        buffer.add(**dict(zip(shapes, step, strict=True)))
        if options:
            buffer.on_episode_end()

    return add


def resident(build: Callable[[Case, int], Callable[..., object]], case: Case, count: int) -> float:
    """Fills a buffer with whole episodes of one environment, or with unending steps of many."""
    rng, rows = np.random.default_rng(0), case.envs if case.envs > 1 else EPISODE
    states = rng.random((rows + 1, case.obs), np.float32)
    action, reward = rng.random((rows, case.action), np.float32), rng.random(rows, np.float32)
    if case.envs > 1:
        step = states[1:], action, reward, states[1:].copy(), np.zeros(rows, bool)
    else:
        step = states[:-1], action, reward, states[1:], np.arange(rows) == rows - 1
    build(case, rows)(*step)  # This loads the library.
    before = resident_bytes()
    add = build(case, count)
    for _ in range(-(-count // rows)):
        add(*step)
    return (resident_bytes() - before) / count


def sb3_bytes(case: Case, count: int) -> float:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    spaces = Box(-1, 1, (case.obs,)), Box(-1, 1, (case.action,))
    lean = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = ReplayBuffer(count, *spaces, "cpu", case.envs, **lean)
    written = buffer.observations, buffer.actions, buffer.rewards, buffer.dones
    return sum(array.nbytes for array in written) / count


def flashbax_bytes(case: Case, count: int) -> float:
    import flashbax
    import jax

    make = flashbax.make_prioritised_flat_buffer if case.prioritized else flashbax.make_flat_buffer
    buffer = make(count, 2 * case.envs, 256, add_batch_size=case.envs)
    floats = np.zeros(case.obs, np.float32), np.zeros(case.action, np.float32), np.float32(0)
    arrays = jax.tree.leaves(jax.eval_shape(buffer.init, (*floats, np.False_)))
    return sum(array.size * array.dtype.itemsize for array in arrays) / count


def run(report: Report, quick: bool) -> None:
    count = 2**14 if quick else 2**20
    report.section(f"Bytes a step, in a full buffer of {count:,}")
    for work, case in list(CASES.items())[: 1 if quick else None]:
        ours = in_fresh_process(resident, ecore_buffer, case, count)
        peers = {"cpprb": in_fresh_process(resident, cpprb_buffer, case, count)}
        if not case.prioritized:
            peers["SB3"] = sb3_bytes(case, count)
        peers["Flashbax"] = flashbax_bytes(case, count)
        sizes = {name: Amount(peers[name], "B") for name in sorted(peers, key=peers.get)[::-1]}
        report.figure(work, ours, "B", at_most=case.at_most, peers=sizes)
