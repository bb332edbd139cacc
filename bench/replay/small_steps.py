"""Replay of small steps, beside cpprb, Tianshou and Stable-Baselines3.

The buffers are full. A sample's floor is the cache lines that it must fetch from random places. An
`add`'s is an empty Python call, and hindsight's is the reward function.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ecore
from bench.harness import Report, in_fresh_process, resident_bytes, timings
from bench.replay import peers
from bench.replay.peers import ALPHA, BETA, GAMMA, Calls, Steps
from bench.report.results import Amount

BATCH, OBS, ACTION, EPISODE = 256, 17, 6, 1000
GOAL_EPISODE = 50
STEP_BYTES = 4 * (2 * OBS + ACTION + 1) + 1

PRIORITIZED = f"Prioritized: sample {BATCH}, then update"
UNIFORM = f"Uniform: sample {BATCH}"
N_STEP = f"3-step: sample {BATCH}"
ADD = "Add one step, prioritized (peers: uniform)"


def random_steps(count: int, width: int = OBS, length: int = EPISODE) -> Steps:
    rng = np.random.default_rng(0)
    states = rng.random((count + 1, width), np.float32)
    action, reward = rng.random((count, ACTION), np.float32), rng.random(count, np.float32)
    return Steps(states[:-1], action, reward, states[1:], np.arange(1, count + 1) % length == 0)


def td_errors() -> Callable[[], NDArray[np.float32]]:
    """Gives a different batch of priorities at each call."""
    batches = np.random.default_rng(1).exponential(size=(64, BATCH)).astype(np.float32)
    return itertools.cycle(list(batches)).__next__


def first_priorities(count: int) -> NDArray[np.float64]:
    return np.random.default_rng(2).exponential(size=count)


def one_step(steps: Steps) -> Steps:
    """A step as an environment gives it. It loops on one state, so repeats form an episode."""
    return Steps(steps.obs[0], steps.action[0], 0.5, steps.obs[0].copy(), False)


def filled(steps: Steps, repeats: int, *, prioritized: bool = False) -> ecore.ReplayBuffer:
    buffer = ecore.ReplayBuffer(
        repeats * len(steps.reward),
        obs=ecore.Field((OBS,)),
        action=ecore.Field((ACTION,)),
        sampler=ecore.Prioritized(alpha=ALPHA) if prioritized else ecore.Uniform(),
        gamma=GAMMA,
        seed=0,
    )
    for _ in range(repeats):
        handles = buffer.extend(*steps)
        if prioritized:
            buffer.update_priorities(handles, first_priorities(len(handles)))
    return buffer


def our_calls(steps: Steps, repeats: int = 1) -> Calls:
    plain, weighted = filled(steps, repeats), filled(steps, repeats, prioritized=True)
    errors = td_errors()
    obs, action, reward, next_obs, done = one_step(steps)
    return {
        UNIFORM: lambda: plain.sample(BATCH),
        N_STEP: lambda: plain.sample(BATCH, n_step=3),
        PRIORITIZED: lambda: weighted.update_priorities(
            weighted.sample(BATCH, beta=BETA)["handle"], errors()
        ),
        # Last, because it overwrites the priorities.
        ADD: lambda: weighted.add(obs, action, reward, next_obs, done),
    }


def line_fetch_seconds(table_bytes: int) -> float:
    """What one cache line of a large table costs, when many random ones are fetched at once."""
    table = np.ones(table_bytes // 8, np.int64)
    draws = np.random.default_rng(0).integers(len(table), size=(64, 1 << 16))
    indices, out = itertools.cycle(list(draws)), np.empty(draws.shape[1], np.int64)
    times = timings({"take": lambda: table.take(next(indices), out=out, mode="clip")}, seconds=0.2)
    return times["take"] / len(out)


def floors(steps: Steps) -> dict[str, float]:
    """The cache lines that each call must fetch, or for `add` an empty call with its arguments."""
    line = BATCH * line_fetch_seconds(len(steps.reward) * STEP_BYTES)
    lines = -(-STEP_BYTES // 64)
    obs, action, reward, next_obs, done = one_step(steps)

    def ignore(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        pass

    call = timings({"call": lambda: ignore(obs, action, reward, next_obs, done)}, seconds=0.1)
    return {
        UNIFORM: lines * line,
        N_STEP: (lines + 2) * line,  # the two later rewards
        PRIORITIZED: (lines + 2) * line,  # the sum tree's two lowest levels
        ADD: call["call"],
    }


def buffer_bytes(count: int, repeats: int) -> int:
    steps = random_steps(count)
    before = resident_bytes()
    buffer = filled(steps, repeats, prioritized=True)
    assert len(buffer) == count * repeats
    return resident_bytes() - before


def against_peers(report: Report, steps: Steps, seconds: float) -> None:
    ours, floor = our_calls(steps), floors(steps)

    def compare(work: str, calls: Calls, target: float) -> None:
        report.compare(work, ours[work], calls, target=target, floor=floor[work], seconds=seconds)

    initial = first_priorities(len(steps.reward))
    compare(PRIORITIZED, peers.prioritized(steps, initial, td_errors()), 10)
    sample, add = peers.uniform(steps, BATCH, one_step(steps))
    compare(UNIFORM, sample, 8.5)
    compare(N_STEP, peers.n_step(steps, BATCH, 3), 5)
    compare(ADD, add, 4)


def at_ten_times(report: Report, steps: Steps, seconds: float) -> None:
    small, large = our_calls(steps), our_calls(steps, repeats=10)
    for work in small:
        times = timings({"small": small[work], "large": large[work]}, seconds=seconds)
        name = work.removesuffix(" (peers: uniform)")
        ratio = times["large"] / times["small"]
        report.figure(f"{name}: time", ratio, "×", at_most=2, ours=Amount(times["large"]))
    del small, large
    small, large = (in_fresh_process(buffer_bytes, len(steps.reward), n) for n in (1, 10))
    size = Amount(large / 1e9, "GB")
    report.figure("Prioritized: resident memory", large / max(small, 1), "×", at_most=10, ours=size)


def goal_reward(achieved: NDArray[Any], desired: NDArray[Any], info: Any) -> NDArray[np.float32]:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goal_steps(count: int) -> Steps:
    steps = random_steps(count, OBS + 6, GOAL_EPISODE)
    columns = {"observation": np.s_[:, :OBS], "achieved_goal": np.s_[:, OBS:-3]}
    columns["desired_goal"] = np.s_[:, -3:]
    return steps._replace(
        obs={key: steps.obs[part] for key, part in columns.items()},
        next_obs={key: steps.next_obs[part] for key, part in columns.items()},
    )


def hindsight(report: Report, count: int, seconds: float) -> None:
    steps = goal_steps(count)
    sb3 = peers.hindsight(steps, GOAL_EPISODE, goal_reward)
    buffer = ecore.ReplayBuffer(
        count,
        obs={key: ecore.Field(array.shape[1:]) for key, array in steps.obs.items()},
        action=ecore.Field((ACTION,)),
        hindsight=ecore.Hindsight(goal_reward, strategy="future", k=4),
        seed=0,
    )
    buffer.extend(*steps)
    goals = steps.obs["desired_goal"][: BATCH * 4 // 5].copy()
    report.compare(
        f"Hindsight: sample {BATCH}, {count:,} steps",
        lambda: buffer.sample(BATCH),
        {"SB3": lambda: sb3.sample(BATCH)},
        target=5,
        floor=timings({"reward": lambda: goal_reward(goals, goals, {})}, seconds=0.1)["reward"],
        seconds=seconds,
    )


def all_end_at_once(report: Report, seconds: float) -> None:
    """A simulator's time limit ends every environment together, with a dense final observation."""
    import torch

    count = 4096
    fields = {"obs": ecore.Field(48), "action": ecore.Field(12)}
    buffer = ecore.ReplayBuffer(100 * count, **fields, num_envs=count, autoreset="same_step")
    step = torch.rand(count, 48), torch.rand(count, 12), torch.rand(count), torch.rand(count, 48)
    info = {"final_obs": torch.rand(count, 48)}
    calls = {
        "usual": lambda: buffer.add(*step, False, False, info={}),
        "ending": lambda: buffer.add(*step, False, True, info=info),
    }
    times = timings(calls, seconds=seconds)
    work = f"Add: {count:,} environments end at once, against a usual step"
    ratio = times["ending"] / times["usual"]
    report.figure(work, ratio, "×", at_most=1.5, ours=Amount(times["ending"]))


def run(report: Report, quick: bool) -> None:
    count, seconds = (10_000, 0.02) if quick else (1_000_000, 1.0)
    steps = random_steps(count)
    report.section(f"Replay: {count:,} steps of {OBS}-float observations, {ACTION}-float actions")
    against_peers(report, steps, seconds)
    # SB3 scans its whole buffer at each sample, so a small buffer is the harder comparison.
    for size in (count // 100, count):
        hindsight(report, size, seconds)
    all_end_at_once(report, seconds)
    report.section(f"Replay: {10 * count:,} steps, against {count:,}")
    at_ten_times(report, steps, seconds)
