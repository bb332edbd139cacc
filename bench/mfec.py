"""Runs episodic control for a million frames on four games, and draws their curves in one plot.

    python -m bench.mfec                   # plays each game in turn, for several minutes
    python -m bench.mfec --games qbert     # replays one, and redraws all that have been played
    python -m bench.mfec --games           # only redraws

It is too long for the default benchmark run.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.harness import Report

EXAMPLE = Path(__file__).parent.parent / "examples" / "mfec_atari.py"
GAMES = {
    "qbert": "Q*bert",
    "ms_pacman": "Ms. Pac-Man",
    "frostbite": "Frostbite",
    "space_invaders": "Space Invaders",
}
FRAMES_PER_STEP = 4


def play(game: str, steps: int, out: Path) -> None:
    flags = ["--game", game, "--steps", str(steps), "--backend", "kdtree", "--out", str(out)]
    one_thread = {**os.environ, "ECORE_NUM_THREADS": "1"}
    subprocess.run([sys.executable, EXAMPLE, *flags], env=one_thread, check=True)


def draw(runs: list[dict], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(runs), 2.8), layout="constrained")
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, run in zip(panels, runs, strict=True):
        frames = np.array(run["ends"]) * FRAMES_PER_STEP / 1e6
        axes.plot(frames, run["running_mean"], label="episodic control")
        axes.axhline(run["random_score"], color="grey", linestyle="--", label="random play")
        axes.set(title=GAMES[run["game"]], xlabel="million frames", ylim=0)
    panels[0].set_ylabel("score, mean of 20 episodes")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)


def summarize(runs: list[dict]) -> None:
    report = Report("mfec")
    report.section("Episodic control on Atari")
    for run in runs:
        name, wall = f"{GAMES[run['game']]}, {run['frames']:,} frames", sum(run["seconds"].values())
        if run["scores"]:
            random = f"random play {run['random_score']:.0f}"
            report.figure(f"{name}: score", run["running_mean"][-1], "", peer=random)
        report.figure(
            f"{name}: the memory's share",
            100 * run["seconds"]["memory"] / wall,
            "%",
            ours=f"{run['seconds']['memory']:.1f} s",
            peer=f"wall time {wall:.0f} s",
            at_most=10 if run["game"] == "ms_pacman" else None,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.mfec", description=__doc__)
    parser.add_argument("--games", nargs="*", choices=GAMES, default=list(GAMES))
    parser.add_argument("--steps", type=int, default=250_000, help="of four frames each")
    parser.add_argument("--out", type=Path, default=Path("results/mfec"))
    args = parser.parse_args()
    for game in args.games:
        play(game, args.steps, args.out)

    paths = [args.out / f"mfec_{game}.json" for game in GAMES]
    runs = [json.loads(path.read_text()) for path in paths if path.exists()]
    if not runs:
        parser.error(f"no game has been played into {args.out}")
    summarize(runs)
    draw(runs, args.out / "mfec.png")
    print(f"curves: {args.out / 'mfec.png'}")


if __name__ == "__main__":
    main()
