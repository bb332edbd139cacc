"""The sharded replay buffer's inserts and samples, in thousands of steps a second.

The driver and the shards share one machine's cores, so this shows what sharding costs beside a
local buffer, and not how it scales.
"""

from __future__ import annotations

import time

import numpy as np

import ecore
from bench.harness import Report, start_ray, timings
from bench.report.results import Amount
from ecore.integrations.ray import ShardedReplayBuffer

NUM_ENVS = 16
ADDS_PER_CALL = 256
OPTIONS = {
    "obs": ecore.Field((17,)),
    "action": ecore.Field((6,)),
    "sampler": ecore.Prioritized(),
    "num_envs": NUM_ENVS,
    "seed": 0,
}


def rollout(length: int) -> tuple[np.ndarray, ...]:
    """The arguments of `extend`."""
    random = np.random.default_rng(0)
    obs = random.standard_normal((length + 1, NUM_ENVS, 17), np.float32)
    action = random.standard_normal((length, NUM_ENVS, 6), np.float32)
    reward = random.standard_normal((length, NUM_ENVS), np.float32)
    return obs[:-1], action, reward, obs[1:], random.random(reward.shape) < 0.01


def workloads(buffer) -> dict:
    """By name: the number of steps that one call moves, and the call."""
    chunk = rollout(ADDS_PER_CALL)
    steps = list(zip(*chunk, strict=True))
    priorities = np.random.default_rng(1).random(4096)
    writer = buffer.writer() if isinstance(buffer, ShardedReplayBuffer) else buffer

    def add_many():
        for step in steps:
            writer.add(*step)
        if writer is not buffer:
            writer.flush()

    def sample_and_update(size):
        buffer.update_priorities(buffer.sample(size)["handle"], priorities[:size])

    size = ADDS_PER_CALL * NUM_ENVS
    return {
        f"inserts: add, {NUM_ENVS} environments, with handles": (
            NUM_ENVS,
            lambda: buffer.add(*steps[0]),
        ),
        "inserts: the same through a writer": (size, add_many),
        f"inserts: extend by {size:,} steps": (size, lambda: buffer.extend(*chunk)),
        "samples: draw 256, update priorities": (256, lambda: sample_and_update(256)),
        "samples: draw 4,096, update priorities": (4096, lambda: sample_and_update(4096)),
    }


def run(report: Report, quick: bool) -> None:
    start_ray("ray_replay", quick)
    capacity = 8192 if quick else 1_000_000
    buffers = {
        "local": ecore.ReplayBuffer(capacity, **OPTIONS),
        "1 shard": ShardedReplayBuffer(capacity, shards=1, **OPTIONS),
        "2 shards": ShardedReplayBuffer(capacity, shards=2, **OPTIONS),
    }
    filling = rollout(512)
    for buffer in buffers.values():
        while len(buffer) < capacity:
            buffer.extend(*filling)
    time.sleep(0 if quick else 3)  # Ray's agents are still starting, and would take a core.

    report.section(f"Sharded prioritized replay, full at {capacity:,} steps, from one process")
    work = {name: workloads(buffer) for name, buffer in buffers.items()}
    for title, (steps, _) in work["local"].items():
        calls = {name: each[title][1] for name, each in work.items()}
        times = timings(calls, seconds=0.02 if quick else 1.0)
        local = {"a local buffer": Amount(steps / times.pop("local") / 1e3, "k/s")}
        for name, seconds in times.items():
            report.figure(f"{title} ({name})", steps / seconds / 1e3, "k/s", peers=local)
