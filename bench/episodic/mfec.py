"""Episodic control on Atari: `examples/mfec_atari.py` on `kdtree`, for minutes a game.

    python -m bench.episodic.mfec                # a million frames of four games, with seed 0
    python -m bench.episodic.mfec --games qbert  # replays one, and redraws all that were played
    python -m bench.episodic.mfec --protocols    # Q*bert over five seeds, under each protocol
    python -m bench.episodic.mfec --recall 0.99  # Ms. Pac-Man, exact and at that recall

A score is the mean of the last 20 episodes. `--recall` counts CPU time, so the machine may be
shared. It and `--protocols` skip the runs that their output folder already has.

Each game has its own results, so `python -m bench.report --by-hand mfec_qbert` publishes that game
alone. `--recall`'s are named `mfec_recall`.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from bench.harness import Report
from bench.report.plots import learning_curves
from bench.report.results import Amount
from bench.report.tables import markdown

EXAMPLE = Path(__file__).parents[2] / "examples" / "mfec_atari.py"
GAMES = {
    "qbert": "Q*bert",
    "ms_pacman": "Ms. Pac-Man",
    "frostbite": "Frostbite",
    "space_invaders": "Space Invaders",
}
FRAMES_PER_STEP = 4

PROTOCOLS = {
    "default": [],
    "logged": ["--noops", "0", "--screen", "plain", "--optimistic", "--legacy-random"],
}
# The public re-implementation logged this seed, in epochs of this many frames.
LOGGED_SEED, EPOCH_FRAMES = 42, 100_000


def play(game: str, steps: int, out: Path, *protocol: str) -> None:
    flags = ["--game", game, "--steps", str(steps), "--backend", "kdtree", "--out", str(out)]
    flags += protocol
    one_thread = {**os.environ, "ECORE_NUM_THREADS": "1"}
    subprocess.run([sys.executable, EXAMPLE, *flags], env=one_thread, check=True)


def curve(run: dict) -> dict:
    return {
        "game": GAMES[run["game"]],
        "frames": [end * FRAMES_PER_STEP for end in run["ends"]],
        "scores": run["running_mean"],
        "random_score": run["random_score"],
    }


def summarize(report: Report, run: dict) -> None:
    report.section("Episodic control on Atari")
    report.keep("learning_curve", curve(run))
    name, wall = f"{GAMES[run['game']]}, {run['frames']:,} frames", sum(run["seconds"].values())
    if run["scores"]:
        random = {"random play": Amount(run["random_score"], "")}
        report.figure(f"{name}: score", run["running_mean"][-1], "", baselines=random)
    report.figure(
        f"{name}: the memory's share",
        100 * run["seconds"]["memory"] / wall,
        "%",
        ours=Amount(run["seconds"]["memory"]),
        baselines={"wall time": Amount(wall)},
        at_most=10 if run["game"] == "ms_pacman" else None,
    )


def stored_run(game: str, steps: int, folder: Path, *flags: str) -> dict:
    """The run in this folder, which is played now unless it is there."""
    path = folder / f"mfec_{game}.json"
    if not path.exists() or json.loads(path.read_text())["frames"] != steps * FRAMES_PER_STEP:
        play(game, steps, folder, *flags)
    run = json.loads(path.read_text())
    if not run["scores"]:
        sys.exit("No episode finished: raise --steps.")
    return run


def qbert_run(protocol: str, seed: int, steps: int, out: Path) -> dict:
    flags = "--seed", str(seed), *PROTOCOLS[protocol]
    return stored_run("qbert", steps, out / f"{protocol}-{seed}", *flags)


def epoch_means(run: dict) -> list[float]:
    """The mean score of each whole epoch. An episode counts for the epoch in which it began."""
    ends, scores = np.array(run["ends"]) * FRAMES_PER_STEP, np.array(run["scores"])
    epochs = np.append(0, ends[:-1]) // EPOCH_FRAMES
    return [
        scores[epochs == epoch].mean()
        for epoch in np.unique(epochs)
        if (epoch + 1) * EPOCH_FRAMES <= ends[-1]
    ]


def compare_protocols(seeds: int, steps: int, out: Path) -> None:
    lines = []
    for protocol in PROTOCOLS:
        runs = [qbert_run(protocol, seed, steps, out) for seed in range(seeds)]
        scores = [run["running_mean"][-1] for run in runs]
        spread = f" ± {np.std(scores, ddof=1):,.0f}" if seeds > 1 else ""
        each = " / ".join(f"{score:,.0f}" for score in scores)
        lines.append(
            [protocol, each, f"{np.median(scores):,.0f}", f"{np.mean(scores):,.0f}{spread}"]
        )
    # The last epoch closes only when its last episode does, a little later.
    means = epoch_means(qbert_run("logged", LOGGED_SEED, steps + steps // 250, out))
    print(markdown(["Protocol", f"Seeds 0 to {seeds - 1}", "Median", "Mean ± s.d."], lines))
    print(f"\nSeed {LOGGED_SEED}, by epoch:", " / ".join(f"{mean:,.0f}" for mean in means))


def compare_recall(recall: float, seeds: int, steps: int, out: Path) -> None:
    def played(seed: int, wanted: float) -> dict:
        flags = "--seed", str(seed), "--recall", str(wanted), "--random-episodes", "1", "--cpu-time"
        return stored_run("ms_pacman", steps, out / f"recall-{wanted}-{seed}", *flags)

    def share(run: dict) -> float:
        return 100 * run["seconds"]["memory"] / sum(run["seconds"].values())

    with Report("mfec_recall") as report:
        pairs = [(played(seed, 1), played(seed, recall)) for seed in range(seeds)]
        report.section(f"Ms. Pac-Man, {steps * FRAMES_PER_STEP:,} frames, at a recall of {recall}")
        for name, unit, read in (
            ("score", "", lambda run: run["running_mean"][-1]),
            ("entries", "", lambda run: run["entries"]),
            ("the memory's CPU time a step", "s", lambda run: run["seconds"]["memory"] / steps),
            ("the memory's share of the CPU time", "%", share),
        ):
            for seed, (exact, run) in enumerate(pairs):
                baselines = {"exact": Amount(read(exact), unit)}
                report.figure(f"Seed {seed}: {name}", read(run), unit, baselines=baselines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.episodic.mfec", description=__doc__)
    parser.add_argument("--games", nargs="*", choices=GAMES, default=list(GAMES))
    parser.add_argument("--steps", type=int, default=250_000, help="of four frames each")
    parser.add_argument("--out", type=Path, default=Path("results/mfec"))
    parser.add_argument("--protocols", action="store_true", help="compare them on Q*bert")
    parser.add_argument("--seeds", type=int, default=5, help="for --protocols and --recall")
    parser.add_argument("--recall", type=float, help="compare it with exact search on Ms. Pac-Man")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {args.seeds}")
    if args.recall:
        compare_recall(args.recall, args.seeds, args.steps, args.out)
        return
    if args.protocols:
        compare_protocols(args.seeds, args.steps, args.out)
        return
    for game in args.games:
        with Report(f"mfec_{game}") as report:
            play(game, args.steps, args.out)
            summarize(report, json.loads((args.out / f"mfec_{game}.json").read_text()))

    paths = [args.out / f"mfec_{game}.json" for game in GAMES]
    runs = [json.loads(path.read_text()) for path in paths if path.exists()]
    if not runs:
        parser.error(f"no game has been played into {args.out}")
    learning_curves([curve(run) for run in runs]).savefig(args.out / "mfec.png")
    print(f"curves: {args.out / 'mfec.png'}")


if __name__ == "__main__":
    main()
