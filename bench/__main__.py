"""Runs the benchmarks, each in its own process: python -m bench [--quick] [NAME ...]."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys

#: Modules of this package, each with a `run(report, quick)`.
BENCHMARKS: list[str] = [
    "knn",
    "knn_synthetic",
    "knn_writes",
    "knn_sweep",
    "estimate",
    "episodic",
    "episodic_filters",
    "backends",
    "replay",
    "replay_wide",
    "replay_bytes",
    "replay_frames",
    "replay_images",
    "replay_draws",
    "replay_nearest",
    "files",
    "collectors",
    "disk",
    "ray_replay",
    "graph",
    "sb3",
]

ONE_THREAD = ["ECORE", "OMP", "OPENBLAS", "MKL", "NUMBA"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks only that it runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    if len(options.names) != 1:
        command = [sys.executable, "-m", "bench", *["--quick"] * options.quick]
        return max(abs(subprocess.call([*command, name])) for name in options.names or BENCHMARKS)

    # Libraries read these as they load, so nothing numeric may be imported before.
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in ONE_THREAD})
    from bench.harness import Report

    (name,) = options.names
    report = Report(name, quick=options.quick)
    importlib.import_module(f"bench.{name}").run(report, options.quick)
    return 0


if __name__ == "__main__":
    sys.exit(main())
