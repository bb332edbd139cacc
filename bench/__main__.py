"""Runs the benchmarks, each in its own process: python -m bench [--quick] [NAME ...].

`python -m bench.report` then keeps a whole run in bench/results/, and renders the manual from it.
"""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import time

#: Each part's name, and its module in this package, which has a `run(report, quick)`. The
#: module's docstring is the part's method, and stands above its tables in bench/results/README.md.
PARTS = {
    "knn": "knn.atari",
    "knn_learned": "knn.learned",
    "knn_agent": "knn.agent",
    "knn_recall": "knn.recall",
    "knn_upkeep": "knn.upkeep",
    "knn_synthetic": "knn.synthetic",
    "knn_writes": "knn.writes",
    "knn_sweep": "knn.sweep",
    "estimate": "episodic.estimate",
    "episodic": "episodic.memories",
    "episodic_filters": "episodic.filters",
    "backends": "knn.backends",
    "replay": "replay.small_steps",
    "replay_wide": "replay.wide",
    "replay_device": "replay.device",
    "replay_bytes": "replay.bytes_per_step",
    "replay_frames": "replay.frames",
    "replay_images": "replay.images",
    "replay_draws": "replay.draws",
    "replay_any_length": "replay.any_length",
    "replay_nearest": "replay.nearest",
    "files": "replay.files",
    "checkpoints": "replay.checkpoints",
    "checkpoint_growth": "replay.checkpoint_growth",
    "collectors": "replay.collectors",
    "disk": "replay.disk",
    "ray_replay": "replay.sharded",
    "graph": "episodic.graph",
    "sb3": "replay.sb3",
    "torchrl": "replay.torchrl",
    "calls": "calls.part",
}

ONE_THREAD = ["ECORE", "OMP", "OPENBLAS", "MKL", "NUMBA"]


def run_each(names: list[str], quick: bool) -> int:
    """Goes on after a part that fails, and ends with every part's time. Returns the exit status."""
    lines, failed, first = [], [], time.perf_counter()
    for name in names:
        start = time.perf_counter()
        if subprocess.call([sys.executable, "-m", "bench", *["--quick"] * quick, name]):
            failed.append(name)
        seconds = time.perf_counter() - start
        lines.append(f"{name:<20}{seconds:5.0f} s{'  FAILED' * (name in failed)}")
        print(f"\n== {lines[-1]}", flush=True)
    print("", *lines, f"{'In all':<20}{(time.perf_counter() - first) / 60:5.1f} min", sep="\n")
    if failed:
        print(f"To run the failed parts again: python -m bench {' '.join(failed)}")
    return int(bool(failed))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks only that it runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PARTS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    if len(options.names) != 1:
        return run_each(options.names or list(PARTS), options.quick)

    # Libraries read these as they load, so nothing numeric may be imported before.
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in ONE_THREAD})
    from bench.harness import Report

    (name,) = options.names
    with Report(name, quick=options.quick) as report:
        importlib.import_module(f"bench.{PARTS[name]}").run(report, options.quick)
    return 0


if __name__ == "__main__":
    sys.exit(main())
