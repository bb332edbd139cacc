"""Fills, samples, saves and loads a buffer of 1.25× this machine's memory in frames.

It checks every batch against what was added. In the published run, other programs left it about a
quarter of one core, so its times say little. Run it where the disk has room for two such buffers:

    python -m bench.replay.beyond_memory [FOLDER]
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

import ecore
from bench.data.atari import CACHE
from bench.harness import Report, resident_bytes
from bench.report.results import Amount

IMAGE, SEQUENCES, LENGTH, EPISODE = (64, 64, 3), 16, 64, 500
KEYS = ("obs", "action", "reward", "terminated")
_NOISE = np.random.default_rng(0).integers(256, size=(EPISODE + 1, *IMAGE), dtype=np.uint8)


def _images(numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Noise with each image's number written in, so that every one can be checked."""
    images = _NOISE[numbers % len(_NOISE)]
    images.reshape(len(numbers), -1).view(np.int64)[:, 0] = numbers
    return images


def _filled(episodes: int, folder: str) -> ecore.ReplayBuffer:
    buffer = ecore.ReplayBuffer(
        episodes * EPISODE,
        obs=ecore.Frames(IMAGE),
        action=ecore.Field((), "int64"),
        sampler=ecore.Prioritized(),
        directory=folder,
        seed=0,
    )
    ends = np.arange(EPISODE) == EPISODE - 1
    for episode in range(episodes):
        numbers = np.arange(EPISODE + 1) + episode * (EPISODE + 1)
        images = _images(numbers)
        buffer.extend(images[:-1], numbers[:-1], np.ones(EPISODE), images[1:], ends)
    return buffer


def _seconds_a_batch(buffer: ecore.ReplayBuffer, batches: int) -> float:
    times = []
    for _ in range(batches):
        start = time.perf_counter()
        batch = buffer.sample_sequences(SEQUENCES, LENGTH, fields=(*KEYS, "valid"))
        times.append(time.perf_counter() - start)
        valid = batch["valid"]
        if not np.array_equal(batch["obs"][valid], _images(batch["action"][valid])):
            raise AssertionError("a batch differs from what was added")
    return statistics.median(times)


def measure(report: Report, nbytes: int, parent: Path) -> None:
    peak, done = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], resident_bytes())

    def streamed(work: str, call: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        report.figure(work, nbytes / seconds / 1e6, "MB/s", ours=Amount(seconds))
        return result

    def sampled(work: str, buffer: ecore.ReplayBuffer) -> None:
        seconds = _seconds_a_batch(buffer, min(200, len(buffer) // 500))
        report.figure(work, 1 / seconds, "batches/s", ours=Amount(seconds))

    episodes = -(-nbytes // _NOISE.nbytes)
    report.section(
        f"{episodes * EPISODE:,} steps with {nbytes / 1e9:.3g} GB of frames, on a machine with "
        f"{psutil.virtual_memory().total / 1e9:.3g} GB"
    )
    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        buffer, path = streamed("Fill", lambda: _filled(episodes, folder)), Path(folder, "file")
        sampled(f"Sample {SEQUENCES}×{LENGTH} images by priority", buffer)
        streamed("Save", lambda: buffer.save(path))
        expected, buffer = buffer.sample(256), None
        buffer = streamed("Load", lambda: ecore.load(path, directory=folder))
        path.unlink()
        if any(not np.array_equal(got, expected[key]) for key, got in buffer.sample(256).items()):
            raise AssertionError("the loaded buffer does not go on as the saved one did")
        sampled("Sample the loaded buffer", buffer)
    done.set()
    report.figure(
        "The process's peak private memory, over the data",
        100 * peak[0] / nbytes,
        "%",
        at_most=5,
        ours=Amount(peak[0] / 1e6, "MB"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m bench.replay.beyond_memory", description=__doc__
    )
    parser.add_argument("folder", nargs="?", type=Path, default=CACHE)
    place, size = parser.parse_args().folder, int(1.25 * psutil.virtual_memory().total)
    place.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(place).free < 2.05 * size:
        parser.error(f"this needs {2.05 * size / 1e9:.0f} GB of free space in {place}")
    with Report("beyond_memory") as report:
        measure(report, size, place)
