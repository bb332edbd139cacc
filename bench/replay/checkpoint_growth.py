"""How large a checkpoint's folder becomes in a long run. Nothing here is timed."""

from __future__ import annotations

import tempfile
from pathlib import Path

from bench.data.atari import CACHE
from bench.harness import Report
from bench.replay.checkpoints import WIDTH, frames, rows, sizes
from bench.report.results import Amount


def run(report: Report, quick: bool) -> None:
    capacity, count = (1000, 5) if quick else (30_000, 1000)
    CACHE.mkdir(parents=True, exist_ok=True)
    report.section(f"The folder's largest size in {count:,} checkpoints, over a saved file's")
    for what, build in ((f"rows of {WIDTH} floats", rows), ("compressed frames", frames)):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            training, largest = build(capacity), 0
            file, folder = Path(scratch, "file"), Path(scratch, "folder")
            for _ in range(count):
                training.train(capacity // 100)
                training.buffer.checkpoint(folder)
                largest = max(largest, sum(sizes(folder).values()))
            training.buffer.save(file)
            report.figure(
                f"{capacity:,} {what}",
                largest / file.stat().st_size,
                "×",
                at_most=1.5,
                ours=Amount(largest / 1e6, "MB"),
                baselines={"save": Amount(file.stat().st_size / 1e6, "MB")},
            )
