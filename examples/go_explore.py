"""Go-Explore's first phase (Ecoffet et al. 2019) on MountainCar, with no use of its rewards.

The archive is an EpisodicMemory. A key is a cell of position and speed. Its value ranks the best
route to that cell, and its payload is the simulator's snapshot at the route's end. The agent
returns to a rarely seen cell, and plays at random from there. The baseline plays in the same way
for as many steps, but always from the beginning.

    python examples/go_explore.py

It prints the medians over its seeds, and draws the curves in results/go_explore.png.
"""

import argparse
import pickle
from pathlib import Path

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import ecore

CELL_SIZE = np.array([0.05, 0.005])
EPISODE_STEPS = 200  # No route may be longer, as in the task itself.
ROLLOUT_STEPS = 20
KEEP_ACTION = 0.9  # Random play goes much farther when it often repeats its last action.


class Game:
    """The simulator, with the actions that led to its state."""

    def __init__(self, seed):
        self.env = gymnasium.make("MountainCar-v0").unwrapped
        self.obs, _ = self.env.reset(seed=seed)
        self.route, self.won = [], False

    def step(self, action):
        self.obs, _, self.won, _, _ = self.env.step(action)
        self.route.append(action)

    def cell(self):
        return np.floor(self.obs / CELL_SIZE)

    def over(self):
        return self.won or len(self.route) >= EPISODE_STEPS

    def snapshot(self):
        """For Atari, pickle `ale.cloneState()` in place of the environment's state."""
        return pickle.dumps((self.env.state, self.obs, self.route, self.won))

    def restore(self, snapshot):
        self.env.state, self.obs, self.route, self.won = pickle.loads(snapshot)


def pick(archive, rng):
    """The snapshot of a cell, drawn with a weight that falls as the cell is seen more often."""
    entries = archive.get(archive.handles())
    weights = 1 / entries["count"]
    return entries["payload"][rng.choice(len(weights), p=weights / weights.sum())]


def record(archive, game):
    """Counts a visit to the cell, and keeps the snapshot if its route is the shortest so far."""
    cell, rank = game.cell(), -len(game.route)
    if rank > archive.lookup(cell):
        # A cell with a better route counts as new, so that the gain soon reaches the cells beyond.
        archive.remove(archive.find(cell))
    archive.write(cell, rank, payloads=game.snapshot())


def explore(seed, steps, go):
    """Returns the archive, its size after each step, and the shortest route to the flag or None."""
    game, rng = Game(seed), np.random.default_rng(seed)
    start = game.snapshot()
    archive = ecore.EpisodicMemory(10_000, 2, update="max", payload_dtype=bytes)
    record(archive, game)
    action, sizes, wins = 1, [], []
    for step in range(steps):
        if game.over() or (go and step % ROLLOUT_STEPS == 0):
            game.restore(pick(archive, rng) if go else start)
        if rng.random() > KEEP_ACTION:
            action = int(rng.integers(3))
        game.step(action)
        if game.won:
            wins.append(game.route)
        if not game.over():
            record(archive, game)
        sizes.append(len(archive))
    return archive, sizes, min(wins, key=len, default=None)


def proven_length(seed, route):
    """The route's length, if it reaches the flag when played from the start with no snapshots."""
    game = Game(seed)
    for action in route or ():
        game.step(action)
    return len(game.route) if game.won else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("the steps and the seeds must be at least 1")
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()

    for label, go in ("random play", False), ("Go-Explore", True):
        _, curves, routes = zip(
            *(explore(s, args.steps, go) for s in range(args.seeds)), strict=True
        )
        cells = [sizes[-1] for sizes in curves]
        lengths = [proven_length(seed, route) for seed, route in enumerate(routes)]
        print(f"{label:<12} cells found     median {np.median(cells):.0f} of {cells}")
        print(f"{label:<12} route to flag   median {np.median(lengths):.0f} of {lengths}")
        axes.plot(np.median(curves, axis=0), label=label)
        axes.fill_between(range(args.steps), np.min(curves, 0), np.max(curves, 0), alpha=0.2)

    axes.set(title="Exploring MountainCar", xlabel="steps", ylabel="cells found")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "go_explore.png", dpi=100)


if __name__ == "__main__":
    main()
