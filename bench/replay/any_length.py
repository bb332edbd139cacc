"""Point clouds and instructions: the bytes that they take, and sampling beside lists of arrays.

A cloud has 0 to 400 points of three float32s, and the buffer holds 20,000 of them. The list is a
Python list of arrays, joined with `np.concatenate`. TorchRL's `ListStorage` joins them with
`torch.cat`. Bytes held include the rest of each step. The instruction is new in each episode of 100
steps, and its cost is what it adds to a buffer without it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ecore
from bench.harness import Report
from bench.report.results import Amount

BATCH, MOST_POINTS, TURNOVERS = 256, 400, 10
CHARACTERS, EPISODE = 400, 100

Clouds = list[NDArray[np.float32]]


def new_clouds(rng: np.random.Generator, count: int) -> Clouds:
    lengths = rng.integers(MOST_POINTS + 1, size=count)
    return np.split(rng.random((lengths.sum(), 3), np.float32), lengths.cumsum()[:-1])


def turned_over(capacity: int, **options: Any) -> ecore.ReplayBuffer:
    """A buffer whose every step has been replaced about ten times."""
    rng, part = np.random.default_rng(0), capacity // 10
    buffer = ecore.ReplayBuffer(
        capacity, obs=ecore.Ragged((3,)), action=ecore.Field(), seed=0, **options
    )
    clouds = new_clouds(rng, 1)
    for _ in range((1 + TURNOVERS) * capacity // part):
        clouds = clouds[-1:] + new_clouds(rng, part)
        priority = rng.random(part) if options else None
        buffer.extend(clouds[:-1], 0, np.zeros(part), clouds[1:], False, priority=priority)
    return buffer


def report_bytes(report: Report, name: str, buffer: ecore.ReplayBuffer) -> None:
    """A step's next_obs counts as payload only where no stored step has it as its obs."""
    steps = buffer.get(buffer.handles(), fields=["obs", "next_obs"])
    runs = buffer.episodes()["length"]
    ends = buffer._engine.runs()[0][runs.cumsum() - 1]
    payload = steps["obs"].values.nbytes + buffer.get(ends)["next_obs"].values.nbytes
    work = f"Bytes held over the clouds' own after ten turnovers, {name}"
    report.figure(work, buffer.nbytes / payload, "×", at_most=1.25)


def instruction_bytes(steps: int) -> float:
    """What an instruction adds to each step of a buffer."""
    sizes = []
    for declared in ecore.Text(), None:
        obs = {"state": ecore.Field((8,)), "task": declared}
        buffer = ecore.ReplayBuffer(steps, obs=obs, action=ecore.Field())
        states, ends = np.zeros((EPISODE, 8)), np.arange(EPISODE) == EPISODE - 1
        for episode in range(2 * steps // EPISODE):
            given = {"state": states, "task": [f"{episode:>{CHARACTERS}}"] * EPISODE}
            buffer.extend(given, 0, np.zeros(EPISODE), given, ends)
        sizes.append(buffer.nbytes)
    return (sizes[0] - sizes[1]) / steps


def from_a_list(clouds: Clouds) -> Callable[[], Any]:
    rng = np.random.default_rng(0)

    def sample() -> Any:
        chosen = [clouds[i] for i in rng.integers(len(clouds), size=BATCH).tolist()]
        return np.concatenate(chosen), np.fromiter(map(len, chosen), np.int64, BATCH)

    return sample


def from_torchrl(clouds: Clouds) -> Callable[[], Any]:
    import torch
    from torchrl.data import ListStorage, ReplayBuffer

    def joined(chosen: list[Any]) -> Any:
        return torch.cat(chosen), torch.tensor([cloud.shape[0] for cloud in chosen])

    buffer = ReplayBuffer(storage=ListStorage(len(clouds)), collate_fn=joined, batch_size=BATCH)
    buffer.extend([torch.from_numpy(cloud) for cloud in clouds])
    return buffer.sample  # type: ignore[no-any-return]


def run(report: Report, quick: bool) -> None:
    capacity = 300 if quick else 20_000
    report.section("Fields of any length")
    buffer = turned_over(capacity)
    report_bytes(report, "oldest first", buffer)
    by_priority = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction()}
    report_bytes(report, "by priority", turned_over(capacity, **by_priority))
    each = instruction_bytes(5 * capacity)
    work = f"An instruction of {CHARACTERS} characters, a step"
    report.figure(work, each, "B", at_most=16, baselines={"padded": Amount(CHARACTERS, "B")})

    values, lengths = buffer.get(buffer.handles(), fields=["obs"])["obs"]
    clouds = [cloud.copy() for cloud in np.split(values, lengths.cumsum()[:-1])]
    report.compare(
        f"Sample {BATCH} clouds",
        functools.partial(buffer.sample, BATCH, fields=["obs"]),
        {"a list": from_a_list(clouds), "TorchRL": from_torchrl(clouds)},
        target=1.5,
        seconds=0.02 if quick else 0.5,
    )
