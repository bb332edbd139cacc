"""Saving and loading a buffer of some gigabytes, beside NumPy on the same bytes.

Both sides sync the file that they write, and both read from the page cache.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ecore
from bench.data.atari import CACHE
from bench.harness import Report, in_fresh_process, resident_bytes
from bench.report.results import Amount

WIDTH = 620  # Floats in an observation.
BLOCK = 1000


class Cost(NamedTuple):
    result: Any
    seconds: float
    extra_bytes: int  # At the peak, over what stays resident afterwards.


def _cost(call: Callable[[], Any]) -> Cost:
    done, samples = threading.Event(), [resident_bytes()]

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(resident_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return Cost(result, seconds, max(0, max(samples) - resident_bytes()))


def _filled(steps: int) -> ecore.ReplayBuffer:
    buffer = ecore.ReplayBuffer(
        steps, obs=ecore.Field((WIDTH,)), action=ecore.Field((6,)), sampler=ecore.Prioritized()
    )
    rng = np.random.default_rng(0)
    ends = np.arange(BLOCK) == BLOCK - 1
    for _ in range(steps // BLOCK):
        obs = rng.random((BLOCK + 1, WIDTH), np.float32)
        buffer.extend(obs[:-1], obs[:-1, :6], obs[:-1, 0], obs[1:], ends)
    return buffer


def _checksum(buffer: ecore.ReplayBuffer) -> int:
    handles, checksum = buffer.handles(), 0
    for start in range(0, len(handles), BLOCK):
        for column in buffer.get(handles[start : start + BLOCK]).values():
            checksum = zlib.crc32(column, checksum)
    return checksum


def _savez(path: Path, arrays: dict[str, Any]) -> None:
    with open(path, "wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())


def _measure(steps: int, rounds: int) -> tuple[dict[str, list[Cost]], int, int]:
    """Both read the one file, from the page cache. Both write a new file and sync it."""
    costs: dict[str, list[Cost]] = {"save": [], "load": [], "savez": [], "np.load": []}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        cost = _cost(call)
        costs[name].append(cost._replace(result=None))
        return cost.result

    buffer = _filled(steps)
    checksum, nbytes = _checksum(buffer), buffer.nbytes
    CACHE.mkdir(parents=True, exist_ok=True)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            ours, theirs = Path(folder, "ecore"), Path(folder, "numpy")
            timed("save", lambda: buffer.save(ours))  # noqa: B023
            buffer = None
            arrays = timed("np.load", lambda: dict(np.load(ours)))  # noqa: B023
            timed("savez", lambda: _savez(theirs, arrays))  # noqa: B023
            arrays = None
            theirs.unlink()
            buffer = timed("load", lambda: ecore.load(ours))  # noqa: B023
            size = ours.stat().st_size
    if _checksum(buffer) != checksum:
        raise AssertionError("the loaded buffer differs from the saved one")
    return costs, nbytes, size


def run(report: Report, quick: bool) -> None:
    costs, nbytes, size = in_fresh_process(_measure, *((2000, 1) if quick else (1_000_000, 3)))
    seconds = {name: statistics.median(cost.seconds for cost in costs[name]) for name in costs}
    report.section(f"Files: a buffer of {nbytes / 1e9:.1f} GB, in a file of {size / 1e9:.1f} GB")
    for ours, peer, label in (("save", "savez", "numpy.savez"), ("load", "np.load", "numpy.load")):
        report.figure(
            f"Time to {ours}, over NumPy's",
            seconds[ours] / seconds[peer],
            "×",
            at_most=2,
            ours=Amount(seconds[ours]),
            peers={label: Amount(seconds[peer])},
        )
        extra = max(cost.extra_bytes for cost in costs[ours])
        report.figure(f"Extra memory to {ours}", round(100 * extra / nbytes, 2), "%", at_most=10)
