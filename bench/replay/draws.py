"""Restricted draws beside plain ones, image sequences beside Flashbax, and SB3's hindsight.

The first table compares ecore with itself, so lower is better. Its draws of 256 are from a buffer
whose first tenth is pinned. Flashbax is jitted, its state is donated as it fills, and it has one
core, as ecore has. Both hindsight buffers call the same environment.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import ecore
from bench.harness import Report, in_fresh_process, timings
from bench.replay import peers, small_steps
from bench.replay.peers import ALPHA, Steps
from bench.replay.small_steps import ACTION, BATCH, OBS
from bench.report.results import Amount

SAMPLERS = {"Uniform": ecore.Uniform(), "Prioritized": ecore.Prioritized(alpha=ALPHA)}
SHORT = 4  # The length of the sequences of small steps.
ROWS, LENGTH, IMAGE = 16, 64, (64, 64, 3)


def filled(steps: Steps, sampler: Any, pinned: int = 0) -> ecore.ReplayBuffer:
    """A full buffer, whose first so many steps are pinned."""
    buffer = ecore.ReplayBuffer(
        len(steps.reward),
        obs=ecore.Field(OBS),
        action=ecore.Field(ACTION),
        sampler=sampler,
        demonstrations=ecore.Demonstrations() if pinned else None,
        seed=0,
    )
    if pinned:
        buffer.extend(*(part[:pinned] for part in steps), pinned=True)
    buffer.extend(*(part[pinned:] for part in steps))
    buffer.update_priorities(buffer.handles(), small_steps.first_priorities(len(buffer)))
    return buffer


def with_episodes(steps: Steps, lengths: list[int]) -> Steps:
    """The same steps, in episodes that have these lengths in turn."""
    ends = np.isin(np.arange(len(steps.reward)) % sum(lengths) + 1, np.cumsum(lengths))
    return steps._replace(terminated=ends)


def restricted_draws(report: Report, steps: Steps, name: str, seconds: float) -> None:
    def race(
        work: str, ours: Callable[[], Any], plain: Callable[[], Any], most: float | None
    ) -> None:
        times = timings({"ours": ours, "plain": plain}, seconds=seconds)
        shown = {"ours": Amount(times["ours"]), "baselines": {"plain": Amount(times["plain"])}}
        report.figure(f"{name}: {work}", times["ours"] / times["plain"], "×", at_most=most, **shown)

    # An episode of n steps has n - 3 full starts: 27 in 30 steps, or 1 in 1,000.
    cases = ("nine starts in ten", [30], 1.3), ("one start in 1,000", [3] * 332 + [4], 20)
    for share, lengths, most in cases:
        buffer = filled(with_episodes(steps, lengths), SAMPLERS[name])
        plain = functools.partial(buffer.sample_sequences, BATCH, SHORT)
        race(
            f"{BATCH}×{SHORT}, `full=True`, {share}",
            functools.partial(plain, full=True),
            plain,
            most,
        )

    buffer = filled(steps, SAMPLERS[name], pinned=len(steps.reward) // 10)
    plain = functools.partial(buffer.sample, BATCH)
    for option, value in ("newest", 5000), ("pinned_fraction", 0.5):
        race(
            f"{BATCH}, `{option}={value}`", functools.partial(plain, **{option: value}), plain, 1.5
        )

    indexed, buffer = (filled(steps, SAMPLERS[name]) for _ in range(2))
    indexed.sample_sequences(1, LENGTH, full=True)
    step = small_steps.one_step(steps)
    work = f"add a step, after a `full=True` draw of length {LENGTH}"
    race(work, lambda: indexed.add(*step), lambda: buffer.add(*step), None)


def flashbax_sample(
    images: np.ndarray, action: np.ndarray, reward: np.ndarray
) -> Callable[[], Any]:
    """Its state is donated as it fills. A draw only reads that, and its keys are split before."""
    import flashbax
    import jax

    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=1,
        sample_batch_size=ROWS,
        sample_sequence_length=LENGTH + 1,
        period=1,
        min_length_time_axis=LENGTH + 1,
        max_length_time_axis=len(reward),
    )
    steps = {"obs": images[:-1], "action": action, "reward": reward, "terminated": reward < 0}
    state = buffer.init(jax.tree.map(lambda array: array[0], steps))
    state = jax.jit(buffer.add, donate_argnums=0)(state, jax.tree.map(lambda a: a[None], steps))
    sample = jax.jit(buffer.sample)
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 256)))
    return lambda: jax.block_until_ready(sample(state, next(keys)))


def image_sequences(count: int, seconds: float) -> dict[str, float]:
    if hasattr(os, "sched_setaffinity"):  # JAX starts one thread for each core that it may use.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count + 1, *IMAGE), dtype=np.uint8)
    action, reward = rng.random((count, ACTION), np.float32), rng.random(count, np.float32)
    calls = {"Flashbax": flashbax_sample(images, action, reward)}
    fields = ["all_obs", "action", "reward", "terminated"]
    for spec in ecore.Field(IMAGE, "uint8"), ecore.Frames(IMAGE):
        buffer = ecore.ReplayBuffer(count, obs=spec, action=ecore.Field(ACTION), seed=0)
        buffer.extend(images[:-1], action, reward, images[1:], False)
        calls[type(spec).__name__] = functools.partial(
            buffer.sample_sequences, ROWS, LENGTH, full=True, fields=fields
        )
    return timings(calls, seconds=seconds)


def hindsight(report: Report, count: int, seconds: float) -> None:
    from ecore.integrations.sb3 import HerReplayBuffer

    steps = small_steps.goal_steps(count)
    theirs = peers.hindsight(steps, small_steps.GOAL_EPISODE, small_steps.goal_reward)
    spaces = theirs.observation_space, theirs.action_space
    ours = HerReplayBuffer(count, *spaces, theirs.env, "cpu", seed=0)
    ours.memory.extend(*steps, env_ids=0)
    report.compare(
        f"Hindsight: sample {BATCH} as tensors, {count:,} steps",
        lambda: ours.sample(BATCH),
        {"SB3": lambda: theirs.sample(BATCH)},
        target=4,
        seconds=seconds,
    )


def run(report: Report, quick: bool) -> None:
    count, images, seconds = (10_000, 200, 0.02) if quick else (1_000_000, 50_000, 0.5)
    steps = small_steps.random_steps(count)
    report.section(f"Time with an option over time without, on {count:,} steps of {OBS} floats")
    for name in SAMPLERS:
        restricted_draws(report, steps, name, seconds)

    report.section(f"Sequences from {images:,} uncompressed images of 64×64×3")
    times = in_fresh_process(image_sequences, images, seconds)
    peer = {"Flashbax": times.pop("Flashbax")}
    for name, ours in times.items():
        report.speedup(f"{ROWS}×{LENGTH + 1} as `all_obs`, in `{name}`", ours, peer, target=1.3)

    report.section("SB3's `HerReplayBuffer`, and the adapter in its place")
    for size in (count // 100, count):
        hindsight(report, size, seconds)
