"""Every public call at a small and a large size, beside a plain baseline, worst ratio first.

The sizes are 1,000 steps in batches of 32, and 100,000 in batches of 4,096. Memories hold 200 and
10,000 keys. A baseline is a few lines of NumPy or torch that check and link nothing. For SB3,
TorchRL and Minari it is their own code, and for Ray a bare actor call that carries the same bytes.
The target is 0.5×. A test fails when a call has no row, and `bench/calls/table.py` says how to add
one.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from bench.calls.coverage import scenes
from bench.calls.table import Size
from bench.harness import Report, start_ray, timings
from bench.report.results import duration
from bench.report.tables import CALLS_TARGET as TARGET
from bench.report.tables import calls_summary

SIZES = Size("small", 1000, 32, 8), Size("large", 100_000, 4096, 1024)


class Timing(NamedTuple):
    """The results keep all of them, worst first, under "rows". Times are in seconds."""

    ratio: float
    interface: str
    call: str
    size: str
    ours: float
    baseline: float


def time_rows(size: Size, quick: bool) -> Iterator[Timing]:
    seconds, rounds = (1e-5, 1) if quick else (0.009, 3)
    for kind in scenes():
        prefix = kind.of.partition(".")[0]
        interface = prefix if prefix.islower() and prefix != "backends" else "ecore"
        with contextlib.closing(kind(size)) as scene:
            for title, row in kind.rows.items():
                calls = {str(i): functools.partial(call, scene) for i, call in enumerate(row)}
                ours, baseline = timings(calls, seconds=seconds, rounds=rounds).values()
                call = title if "." in title.split()[0] else f"{kind.of}.{title}"
                yield Timing(baseline / ours, interface, call, size.name, ours, baseline)


def run(report: Report, quick: bool) -> None:
    start_ray("calls", quick)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Minari asks for authors, and SB3 for memory.
        found = sorted(x for size in SIZES[: 1 if quick else 2] for x in time_rows(size, quick))
    for x in found:
        times = f"{duration(x.ours):>9} {duration(x.baseline):>9}"
        print(f"  {x.ratio:8.3f}×  {x.call:<66} {x.size:<6} {times}", "MISSED" * (x.ratio < TARGET))
    rows = [x._asdict() for x in found]
    report.keep("rows", rows)
    print(f"\n{calls_summary(rows)}")
