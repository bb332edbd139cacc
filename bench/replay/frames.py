"""Replay of real Atari play: memory, and sampling beside cpprb.

Each buffer has its own process, and its size is that whole process's. Recordings of random play,
160,000 to 300,000 frames long, are played repeatedly. That does not help compression, since a frame
is only ever compared with its recent predecessors.

cpprb holds at most a twentieth of the steps, which can only favour its speed. Its size is twenty
times what that buffer takes with `stack_compress`, which stores each frame once. The floor is
writing the batch's bytes once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import ecore
from bench.data.atari import Recording, recording
from bench.harness import Report, in_fresh_process, resident_bytes, timings
from bench.report.results import Amount

BATCH, STACK = 32, 4
SHAPE = (STACK, 84, 84)

#: Each game's title, frames recorded, and most GB for 1M steps.
GAMES = {
    "qbert": ("Q*bert", 300_000, 1.0),
    "ms_pacman": ("Ms. Pac-Man", 300_000, 1.0),
    "frostbite": ("Frostbite", 180_000, 1.4),
    "space_invaders": ("Space Invaders", 160_000, 1.4),
}

Step = tuple[Any, ...]


def play(game: str, steps: int) -> Iterator[Step]:
    return replayed(recording(game, min(steps * 101 // 100, GAMES[game][1])))


def replayed(run: Recording) -> Iterator[Step]:
    """Endless `add` arguments, with zeros in the stack before an episode's first frame."""
    frames = np.asarray(run.frames)
    actions, rewards, terminated, first = (column.tolist() for column in run[1:])
    obs, start = None, 0
    for i in itertools.chain.from_iterable(itertools.repeat(range(len(frames)))):
        start = i if first[i] else start
        if i - start >= STACK - 1:
            next_obs = frames[i - STACK + 1 : i + 1]
        else:
            next_obs = np.zeros(SHAPE, np.uint8)
            next_obs[start - i - 1 :] = frames[start : i + 1]
        if not first[i]:
            yield obs, actions[i], rewards[i], next_obs, terminated[i]
        obs = next_obs


def atari_buffer(capacity: int, compress: bool = True, **options: Any) -> ecore.ReplayBuffer:
    obs = ecore.Frames(SHAPE, "uint8", stack=STACK, compress=compress)
    return ecore.ReplayBuffer(capacity, obs=obs, action=ecore.Field((), "int64"), seed=0, **options)


def fill(buffer: ecore.ReplayBuffer, steps: Iterator[Step], count: int) -> None:
    for step in itertools.islice(steps, count):
        buffer.add(*step)


def cpprb_buffer(game: str, count: int, *, shared_frames: bool) -> Any:
    """cpprb shares a stack's frames only when they are on the last axis."""
    import cpprb

    axes = (1, 2, 0) if shared_frames else (0, 1, 2)
    obs = {"shape": tuple(SHAPE[axis] for axis in axes), "dtype": np.uint8}
    fields = {"obs": obs, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    options = {"stack_compress": "obs"} if shared_frames else {}
    buffer = cpprb.ReplayBuffer(count, fields, next_of="obs", **options)
    for obs, act, rew, next_obs, done in itertools.islice(play(game, count), count):
        obs, next_obs = obs.transpose(axes), next_obs.transpose(axes)
        buffer.add(obs=obs, act=act, rew=rew, next_obs=next_obs, done=done)
        if done:
            buffer.on_episode_end()
    return buffer


def full_buffer(game: str, count: int, compress: bool, seconds: float) -> dict[str, float]:
    """The process's resident bytes with a full buffer, cpprb's, and the seconds to sample."""
    buffer = atari_buffer(count, compress)
    fill(buffer, play(game, count), count)
    resident = resident_bytes()
    # cpprb holds fewer steps, which can only flatter it: whole stacks would need 28 GB for 1M.
    whole = cpprb_buffer(game, count // 80, shared_frames=False)
    before = resident_bytes()
    shared = cpprb_buffer(game, count // 20, shared_frames=True)
    theirs = 20 * (resident_bytes() - before)
    # Once glibc has freed a block this large it keeps smaller ones. Until then cpprb's batches are
    # mapped afresh at every call, which makes it several times slower.
    np.empty(16 << 20, np.uint8)
    out = np.empty((2, BATCH, *SHAPE), np.uint8)
    calls = {
        "ecore": lambda: buffer.sample(BATCH),
        "cpprb stack_compress": lambda: shared.sample(BATCH),
        "cpprb": lambda: whole.sample(BATCH),
        "floor": lambda: out.fill(1),  # writing the batch's bytes once
    }
    return {"resident": resident, "theirs": theirs, **timings(calls, seconds=seconds)}


def small_and_large(game: str, count: int, compress: bool, seconds: float) -> list[dict[str, Any]]:
    """The sampling seconds and resident bytes of buffers of `count` steps and ten times that."""
    buffers, sizes = {}, {}
    for name, capacity in (("small", count), ("large", 10 * count)):
        steps = play(game, count)
        next(steps)  # so that the recording's own memory is not counted
        before = resident_bytes()
        buffers[name] = atari_buffer(capacity, compress)
        fill(buffers[name], steps, capacity)
        sizes[name] = resident_bytes() - before
    calls = {name: lambda b=buffer: b.sample(BATCH) for name, buffer in buffers.items()}
    return [timings(calls, seconds=seconds), sizes]


def churn(game: str, capacity: int, by_priority: bool) -> tuple[int, int]:
    """The buffer's resident bytes after 10 and after 100 times its capacity in inserts."""
    steps = play(game, 10 * capacity)
    next(steps)
    rng = np.random.default_rng(0)
    options = {"sampler": ecore.Prioritized(), "eviction": ecore.PrioritizedEviction(candidates=4)}
    before, sizes = resident_bytes(), []
    buffer = atari_buffer(capacity, **(options if by_priority else {}))
    for _ in range(100):
        fill(buffer, steps, capacity)
        buffer.update_priorities(buffer.handles(), rng.exponential(size=capacity))
        sizes.append(resident_bytes() - before)
    return sizes[9], sizes[-1]


def run(report: Report, quick: bool) -> None:
    count, seconds = (1000, 0.02) if quick else (1_000_000, 0.5)
    report.section(f"Replay: {count:,} Atari steps of 4×84×84")
    cases = [("qbert", False)] + [(game, True) for game in GAMES]
    for game, compress in cases[:2] if quick else cases:
        title, _, most = GAMES[game]
        name = f"{title}, {'compressed' if compress else 'uncompressed'}"
        times = in_fresh_process(full_buffer, game, count, compress, seconds)
        resident, ours, floor = (times.pop(key) for key in ("resident", "ecore", "floor"))
        peer = {"cpprb stack_compress": Amount(times.pop("theirs") / 1e9, "GB")}
        most = most if compress else 7.4
        report.figure(f"{name}: resident", resident / 1e9, "GB", at_most=most, peers=peer)
        target = 1.5 if compress else 1
        report.speedup(f"{name}: sample {BATCH}", ours, times, target=target, floor=floor)

    report.section("Replay: Q*bert at ten times the capacity")
    for small, compress in ((count, True), (count // 10, False)):
        name = f"{10 * small:,} steps, {'compressed' if compress else 'uncompressed'}"
        times, sizes = in_fresh_process(small_and_large, "qbert", small, compress, seconds)
        ratio, ours = times["large"] / times["small"], Amount(times["large"])
        report.figure(f"{name}: sample {BATCH}", ratio, "×", at_most=2, ours=ours)
        ratio, ours = sizes["large"] / max(sizes["small"], 1), Amount(sizes["large"] / 1e9, "GB")
        report.figure(f"{name}: resident", ratio, "×", at_most=10, ours=ours)

    capacity = count // 100
    report.section(f"Replay: {capacity:,} compressed steps after 100 fills, against after 10")
    for eviction, by_priority in (("oldest first", False), ("by priority", True)):
        early, late = in_fresh_process(churn, "ms_pacman", capacity, by_priority)
        work, ours = f"Ms. Pac-Man, evicting {eviction}: resident", Amount(late / 1e6, "MB")
        report.figure(work, late / max(early, 1), "×", at_most=1.1, ours=ours)
