"""Times ecore beside its peers, and reports each result against its target."""

from __future__ import annotations

import gc
import importlib
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from bench.report.machine import Stopwatch, this_machine
from bench.report.results import RUNS, Amount, Results, Row, Section

T = TypeVar("T")


def timings(
    calls: Mapping[str, Callable[[], object]], *, seconds: float = 0.5, rounds: int = 9
) -> dict[str, float]:
    """Seconds per call: the median of several rounds, with about `seconds` spent on each name.

    The names take turns in every round, so that a noisy moment cannot favour one of them.
    """
    repeats = {name: _repeats_filling(call, seconds / rounds) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_elapsed(call, repeats[name]) / repeats[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def _elapsed(call: Callable[[], object], repeats: int) -> float:
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return time.perf_counter() - start
    finally:
        gc.enable()


def _repeats_filling(call: Callable[[], object], seconds: float) -> int:
    call()  # The first call may compile or allocate.
    repeats = 1
    while (elapsed := _elapsed(call, repeats)) < seconds / 8:
        repeats *= 4
    return math.ceil(repeats * seconds / elapsed)


def resident_bytes() -> int:
    """This process's resident memory, less mapped files such as libraries and recordings."""
    import psutil

    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a module-level function where no earlier allocation can blur its memory figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def start_ray(part: str, quick: bool) -> None:
    """Ray contacts outside addresses as it starts, so the part starts again where it cannot."""
    if "ECORE_LOOPBACK_ONLY" not in os.environ:
        wrapper = Path(__file__).parents[1] / "scripts" / "loopback-only"
        command = [sys.executable, "-m", "bench", *["--quick"] * quick, part]
        os.execv(sys.executable, [sys.executable, wrapper, *command])
    importlib.import_module("ray").init(include_dashboard=False)


class Report:
    """Prints rows as they are measured, and keeps them in results/bench/<name>.json.

    Use it in a `with` block. Until that ends without an error, the rows are in a file of another
    name, so that half a run is never published. A quick run has its own name too, and gives no
    verdicts, since its sizes are not those that the targets speak of.
    """

    def __init__(self, name: str, *, quick: bool = False) -> None:
        self._name, self._quick = name, quick
        self._path = RUNS / f"{name}{'-quick' * quick}.json"
        self._unfinished = self._path.with_suffix(".unfinished.json")
        self._results, self._stopwatch = Results(this_machine()), Stopwatch()

    def __enter__(self) -> Report:
        RUNS.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._results.stamp = self._stopwatch.stamp()
        self._results.save(self._unfinished)
        if error is None:
            self._unfinished.replace(self._path)

    def section(self, title: str, *, by_peer: bool = False, grid: str = "") -> None:
        """Starts a table. `Section` describes the options."""
        self._results.sections.append(Section(title, by_peer, grid))
        print(f"\n{title}", flush=True)

    def keep(self, name: str, data: Any) -> None:
        """Keeps numbers that no table shows, such as the points of a plot."""
        self._results.data[name] = data

    def compare(
        self,
        work: str,
        ours: Callable[[], object],
        peers: Mapping[str, Callable[[], object]],
        *,
        target: float | None = None,
        floor: float | None = None,
        seconds: float = 0.5,
    ) -> float:
        """Times one call of ours beside each peer's, and reports it as `speedup` does."""
        times = timings({"ecore": ours, **peers}, seconds=seconds)
        return self.speedup(work, times.pop("ecore"), times, target=target, floor=floor)

    def speedup(
        self,
        work: str,
        ours: float,
        peers: Mapping[str, float],
        *,
        target: float | None = None,
        floor: float | None = None,
        recall: float | None = None,
        cell: tuple[str, str] | None = None,
    ) -> float:
        """Reports and returns how many times faster we are than the fastest peer.

        `ours`, `peers` and `floor` are in seconds, and `target` is the least ratio wanted.
        `recall` is the peer's, if it may miss neighbours. `cell` places the row in a grid.
        """
        ratio = min(peers.values()) / ours
        row = Row(
            work,
            Amount(ratio, "×"),
            is_speedup=True,
            ours=Amount(ours),
            peers={name: Amount(seconds) for name, seconds in peers.items()},
            floor=None if floor is None else Amount(floor),
            recall=recall,
            cell=cell,
            at_least=target,
        )
        self._add(row)
        return ratio

    def figure(self, work: str, value: float, unit: str, **details: Any) -> None:
        """Reports any other figure, such as a size in "GB" or a share in "%".

        The details are fields of `Row`: `ours`, `peers`, `baselines`, `at_least` and `at_most`.
        """
        self._add(Row(work, Amount(value, unit), **details))

    def _add(self, row: Row) -> None:
        if self._quick:
            row.at_least = row.at_most = None
        if not self._results.sections:
            self.section(self._name)
        self._results.sections[-1].rows.append(row)
        self._results.save(self._unfinished)
        recall = "" if row.recall is None else f"(recall {row.recall:.4f})"
        notes = " ".join(filter(None, [row.verdict, recall, row.floor and f"(floor {row.floor})"]))
        line = f"  {row.work:<58} {row.ours or ''!s:>9}  {row.beside:<24} {row.result!s:>9}"
        print(f"{line}  {notes}".rstrip(), flush=True)
