"""Buffers on disk: warm, beside memory and TorchRL's memory-mapped storage, and cold, beside pread.

TorchRL has a `LazyMemmapStorage` with the same fields, and is spared its sampler's work for
sequences. A cold read follows the removal of the buffer's files from the page cache, which needs
Linux. `pread` then takes the same frames from the same file, with one call for each sequence. A
virtual machine's host may still cache its disk.
"""

from __future__ import annotations

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ecore
from bench.data.atari import CACHE
from bench.harness import Report, timings
from bench.replay import beyond_memory
from bench.replay.beyond_memory import IMAGE, KEYS, LENGTH, SEQUENCES
from bench.replay.peers import Calls, Steps
from bench.replay.small_steps import BATCH, random_steps
from bench.report.results import Amount
from tests.support.scratch_files import descriptors, evict


def _with_images(steps: Steps, images: Any) -> Steps:
    return steps._replace(obs=images[:-1], next_obs=images[1:])


def image_steps(count: int) -> Steps:
    """One long episode, so that every sequence is whole and step i has frame i."""
    images = np.random.default_rng(0).integers(256, size=(count + 1, *IMAGE), dtype=np.uint8)
    return _with_images(random_steps(count, 1, count + 1), images)


def stack_steps(count: int) -> Steps:
    frames = np.random.default_rng(0).integers(256, size=(count + 4, 84, 84), dtype=np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    return _with_images(random_steps(count, 1), stacks)


def _filled(steps: Steps, obs: Any, directory: str | None) -> ecore.ReplayBuffer:
    action = ecore.Field(steps.action.shape[1:])
    buffer = ecore.ReplayBuffer(len(steps.obs), obs=obs, action=action, directory=directory, seed=0)
    for start in range(0, len(steps.obs), 1000):
        buffer.extend(*(array[start : start + 1000] for array in steps))
    return buffer


def _torchrl(steps: Steps, keys: tuple[str, ...], batch: int, length: int, folder: str) -> Calls:
    """Its plain buffer. Sequences skip its sampler, and index the storage as that would."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    size = len(steps.obs)
    buffer = ReplayBuffer(storage=LazyMemmapStorage(size, scratch_dir=folder), batch_size=batch)
    for start in range(0, size, 1000):
        part = {key: torch.tensor(getattr(steps, key)[start : start + 1000]) for key in keys}
        buffer.extend(TensorDict(part, batch_size=[len(part["obs"])]))
    offsets = torch.arange(length)

    def sequences() -> Any:
        return buffer.storage.get((torch.randint(size - length, (batch, 1)) + offsets).flatten())

    def by_hand() -> Any:
        starts = torch.randint(size - length, (batch,)).tolist()
        return torch.cat([buffer.storage.get(slice(start, start + length)) for start in starts])

    return {"TorchRL": sequences, "by hand": by_hand} if length else {"TorchRL": buffer.sample}


def warm(report: Report, work: str, steps: Steps, obs: Any, batch: int, length: int = 0) -> None:
    def sampler(buffer: ecore.ReplayBuffer) -> Callable[[], object]:
        if length:
            return lambda: buffer.sample_sequences(batch, length, fields=KEYS)
        return lambda: buffer.sample(batch)

    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        calls = {
            "disk": sampler(_filled(steps, obs, folder)),
            "memory": sampler(_filled(steps, obs, None)),
            **_torchrl(steps, KEYS if length else Steps._fields, batch, length, folder),
        }
        for path in descriptors(folder):  # Writing the files back would disturb the timing.
            os.fsync(int(os.path.basename(path)))
        times = timings(calls, seconds=0.05 if len(steps.obs) <= 1000 else 0.75, rounds=15)
    report.figure(
        f"{work}: time over a buffer's in memory",
        times["disk"] / times["memory"],
        "×",
        at_most=1.3,
        ours=Amount(times["disk"]),
        baselines={"in memory": Amount(times["memory"])},
    )
    report.speedup(work, times["disk"], {"TorchRL": times["TorchRL"]}, target=3)
    if length:
        work = f"{work}, with TorchRL's slices joined by hand"
        report.speedup(work, times["disk"], {"TorchRL": times["by hand"]})


def cold(report: Report, steps: Steps, rounds: int) -> None:
    """Both read the same frames of the same file, into arrays that exist, and take turns first."""
    frame_bytes, rng = steps.obs[0].nbytes, np.random.default_rng(0)
    times: dict[str, list[float]] = {"ecore": [], "pread": []}
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        buffer = _filled(steps, ecore.Frames(IMAGE), folder)
        frames = int(os.path.basename(max(descriptors(folder), key=os.path.getsize)))
        handles, out = buffer.handles(), buffer.sample_sequences(SEQUENCES, LENGTH, fields=KEYS)
        raw = out["obs"].copy()

        def with_ecore(starts: Any) -> None:
            buffer.get(handles[starts], length=LENGTH, fields=KEYS, out=out)

        def with_pread(starts: Any) -> None:
            for sequence, start in zip(raw, starts.tolist(), strict=True):
                os.preadv(frames, [sequence], start * frame_bytes)

        for number in range(rounds):
            starts = rng.integers(len(handles) - LENGTH, size=SEQUENCES)
            for name, read in [("ecore", with_ecore), ("pread", with_pread)][:: (-1) ** number]:
                evict(folder)
                begun = time.perf_counter()
                read(starts)
                times[name].append(time.perf_counter() - begun)
            if not np.array_equal(raw, out["obs"]):
                raise AssertionError("pread and the buffer read different bytes")
    ours, theirs = (statistics.median(times[name]) for name in ("ecore", "pread"))
    report.figure(
        f"{SEQUENCES}×{LENGTH} images: time over pread's",
        ours / theirs,
        "×",
        at_most=1.5,
        ours=Amount(ours),
        peers={"pread": Amount(theirs)},
    )


def run(report: Report, quick: bool) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    vectors, stacks, images = (1000, 200, 200) if quick else (1_000_000, 20_000, 50_000)
    report.section("Sampling from disk, warm")
    steps = random_steps(vectors)
    warm(report, f"{BATCH} of {vectors:,} small steps", steps, ecore.Field((17,)), BATCH)
    spec = ecore.Frames((4, 84, 84), stack=4)
    warm(report, f"32 of {stacks:,} stacks of 4×84×84", stack_steps(stacks), spec, 32)
    steps, work = image_steps(images), f"{SEQUENCES}×{LENGTH} of {images:,} images of 64×64×3"
    warm(report, work, steps, ecore.Frames(IMAGE), SEQUENCES, LENGTH)
    report.section("Reading from disk, cold")
    cold(report, steps, 2 if quick else 40)
    if quick:
        beyond_memory.measure(report, 20_000_000, CACHE)
