"""Times ecore beside its peers, and reports each result against its target."""

from __future__ import annotations

import gc
import json
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

RESULTS = Path("results/bench")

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


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 1e-9)} ns"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass
class Row:
    """One result. `met` is None where it has no target, and `speedup` where it is no race.

    The page gives a section that is `by_peer` one line for each work, and a column for each peer.
    """

    section: str
    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool | None
    floor: str = ""
    speedup: float | None = None
    recall: float | None = None
    by_peer: bool = False


class Report:
    """Prints rows as they are measured, and keeps them in results/bench/<name>.json.

    A quick run's sizes are not those that the targets speak of, so it gives no verdicts.
    """

    def __init__(self, name: str, *, quick: bool = False) -> None:
        self.path = RESULTS / f"{name}{'-quick' * quick}.json"
        self._quick = quick
        self.rows: list[Row] = []
        self._section, self._by_peer = name, False
        RESULTS.mkdir(parents=True, exist_ok=True)

    def section(self, title: str, *, by_peer: bool = False) -> None:
        self._section, self._by_peer = title, by_peer
        print(f"\n{title}", flush=True)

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
    ) -> float:
        """Reports and returns how many times faster we are than the fastest peer.

        `ours`, `peers` and `floor` are in seconds, and `target` is the least ratio wanted.
        `recall` is the peer's, if it may miss neighbours.
        """
        peer = min(peers, key=peers.__getitem__)
        ratio = peers[peer] / ours
        self._add(
            work=work,
            ours=duration(ours),
            peer=f"{peer} {duration(peers[peer])}",
            result=f"{number(ratio)}×",
            target="" if target is None else f"≥ {number(target)}×",
            met=None if target is None else bool(ratio >= target),
            floor="" if floor is None else duration(floor),
            speedup=ratio,
            recall=recall,
        )
        return ratio

    def figure(
        self,
        work: str,
        value: float,
        unit: str,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
        ours: str = "",
        peer: str = "",
    ) -> None:
        """Reports any other figure, such as a size. `unit` follows the number: " GB", "×", "%"."""
        target, met = "", None
        if at_most is not None:
            target, met = f"≤ {number(at_most)}{unit}", bool(value <= at_most)
        elif at_least is not None:
            target, met = f"≥ {number(at_least)}{unit}", bool(value >= at_least)
        result = f"{number(value)}{unit}"
        self._add(work=work, ours=ours, peer=peer, result=result, target=target, met=met)

    def _add(self, **fields: Any) -> None:
        row = Row(self._section, by_peer=self._by_peer, **fields)
        if self._quick:
            row.target, row.met = "", None
        self.rows.append(row)
        self.path.write_text(json.dumps([asdict(row) for row in self.rows], indent=1))
        verdict = {None: "", True: f"met {row.target}", False: f"MISSED {row.target}"}[row.met]
        recall = "" if row.recall is None else f"(recall {row.recall:.4f})"
        notes = " ".join(filter(None, [verdict, recall, row.floor and f"(floor {row.floor})"]))
        line = f"  {row.work:<58} {row.ours:>9}  {row.peer:<24} {row.result:>9}  {notes}"
        print(line.rstrip(), flush=True)
