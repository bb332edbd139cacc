"""A maze that pays only at its far corner: who finds the short route, and who sees most of it?

The first experiment races the graph memory against model-free episodic control (MFEC). The second
takes the goal away, and compares count bonuses and episodic novelty with random play.

    python examples/maze.py

It prints the medians over its seeds, and draws the curves in results/maze.png.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ecore

MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
ACTIONS = len(MOVES)
CAPACITY = 10_000
EPISODE_STEPS = 300
GAMMA = 0.99
EPSILON = 0.1


class Maze:
    """A square of cells with walls between them. A cell's key is its row and column."""

    def __init__(self, side, rng):
        self.keys = np.indices((side, side), np.float32).reshape(2, -1).T.copy()
        self.goal = side * side - 1
        # A move into a wall stays where it is. At first there are walls everywhere.
        self.next_cell = np.arange(side * side).repeat(ACTIONS).reshape(-1, ACTIONS)
        walls = [
            (row * side + column, action, (row + down) * side + column + right)
            for row, column in np.ndindex(side, side)
            for action, (down, right) in enumerate(MOVES[:2])
            if max(row + down, column + right) < side
        ]
        # Knock through until all is connected, and a little more so that there are several routes.
        region = np.arange(side * side)
        for cell, action, other in rng.permutation(walls):
            if region[cell] != region[other] or rng.random() < 0.2:
                self.next_cell[cell, action], self.next_cell[other, action + 2] = other, cell
                region[region == region[other]] = region[cell]

    def shortest_route(self):
        reached, steps = {0}, 0
        while self.goal not in reached:
            reached, steps = reached | set(self.next_cell[list(reached)].flat), steps + 1
        return steps

    def play(self, choose, limit=EPISODE_STEPS):
        """One episode: the cells passed, the last included, and the actions between them."""
        cells, actions = [0], []
        while cells[-1] != self.goal and len(actions) < limit:
            actions.append(choose(self.keys[cells[-1]]))
            cells.append(self.next_cell[cells[-1], actions[-1]])
        return np.array(cells), np.array(actions)


def best(scores, rng, epsilon=EPSILON):
    if rng.random() < epsilon:
        return rng.integers(ACTIONS)
    ties = np.flatnonzero(scores == scores.max())
    return ties[rng.integers(len(ties))]


class Mfec:
    label = "MFEC"

    def __init__(self, rng):
        self.rng = rng
        self.memory = ecore.EpisodicMemory(CAPACITY, 2, ACTIONS)

    def act(self, key):
        return best(self.memory.estimate(key), self.rng)

    def learn(self, keys, actions, rewards):
        returns = rewards[-1] * GAMMA ** np.arange(len(rewards))[::-1]
        self.memory.write(keys[:-1], returns, actions)


class Graph(Mfec):
    """Acts just as MFEC does. Only the memory differs."""

    label = "graph memory"

    def __init__(self, rng):
        self.rng = rng
        self.memory = ecore.GraphMemory(CAPACITY, 2, ACTIONS, gamma=GAMMA)

    def learn(self, keys, actions, rewards):
        # Only the goal terminates. Running out of time says nothing about a state's value.
        self.memory.add(keys[:-1], actions, rewards, keys[1:], terminated=rewards > 0)


class DirectedGraph(Graph):
    """Follows open actions for as long as there are any."""

    label = "graph memory, open actions first"

    def act(self, key):
        reading = self.memory.read(key)
        return best(reading.open, self.rng, 0) if reading.open.any() else super().act(key)


def route_curve(learner, maze, steps):
    """At each step, the shortest route's length over the greedy route's; 0 if that is lost."""
    curve, done, shortest = np.zeros(steps), 0, maze.shortest_route()
    while done < steps and curve[-1] < 1:
        cells, actions = maze.play(learner.act)
        learner.learn(maze.keys[cells], actions, 1.0 * (cells[1:] == maze.goal))
        done += len(actions)
        greedy = learner.memory.estimate(maze.keys, touch=False).argmax(axis=1)
        cell, length = 0, 0
        while cell != maze.goal and length < len(maze.keys):
            cell, length = maze.next_cell[cell, greedy[cell]], length + 1
        curve[done:] = shortest / length if cell == maze.goal else 0
    return curve


class RandomPlay:
    label = "random play"

    def __init__(self, rng):
        self.rng = rng

    def act(self, key):
        return self.rng.integers(ACTIONS)


class Counts:
    """Takes the action with the largest bonus, which is the one least tried."""

    label = "count bonuses"

    def __init__(self, rng):
        self.rng = rng
        self.memory = ecore.CountBasedMemory(CAPACITY, 2, ACTIONS)

    def act(self, key):
        _, bonuses = self.memory.lookup(np.tile(key, (ACTIONS, 1)), range(ACTIONS))
        action = best(bonuses, self.rng)
        # Count at once. Were counts written at the episode's end, a wall would keep its bonus
        # however often the agent walked into it.
        self.memory.write(key, external=0.0, internal=0.0, actions=action)
        return action


class Novelty:
    """Takes the action that, together with the cell, is most novel in this episode."""

    label = "episodic novelty"

    def __init__(self, rng):
        self.rng = rng
        self.memory = ecore.EpisodicNovelty(CAPACITY, 2 + ACTIONS)

    def act(self, key):
        pairs = np.hstack([np.tile(key, (ACTIONS, 1)), np.eye(ACTIONS)])
        action = best(self.memory.peek(pairs), self.rng)
        self.memory.observe(pairs[action])
        return action


def coverage_curve(explorer, maze, steps):
    """At each step of one episode with no goal, how many different cells have been visited."""
    maze.goal = None
    cells, _ = maze.play(explorer.act, steps)
    first_visits = np.unique(cells, return_index=True)[1]
    return np.bincount(first_visits, minlength=len(cells)).cumsum()


def curves_of(agent, curve, side, steps, seeds):
    """One curve per seed. A seed is the same maze for every agent."""
    streams = (np.random.default_rng(seed).spawn(2) for seed in range(seeds))
    return np.array([curve(agent(own), Maze(side, walls), steps) for walls, own in streams])


def draw(axes, curves, label):
    steps = np.arange(curves.shape[1])[::10]
    axes.plot(steps, np.median(curves, axis=0)[::10], label=label)
    axes.fill_between(steps, curves.min(axis=0)[::10], curves.max(axis=0)[::10], alpha=0.12)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=10, help="of the maze, in cells")
    parser.add_argument("--steps", type=int, default=30_000, help="to find the route in")
    parser.add_argument("--explore-steps", type=int, default=1_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    args = parser.parse_args()
    if min(args.side - 1, args.steps, args.explore_steps, args.seeds) < 1:
        parser.error("the side must be at least 2, and the other numbers at least 1")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)

    print("Steps until the greedy route is a shortest one (inf: not in time)")
    for agent in (Mfec, Graph, DirectedGraph):
        curves = curves_of(agent, route_curve, args.side, args.steps, args.seeds)
        needed = np.where(curves[:, -1] == 1, (curves == 1).argmax(axis=1), np.inf)
        print(f"  {agent.label:<34} median {np.median(needed):>6.0f} of {needed.tolist()}")
        draw(left, curves, agent.label)

    print(f"Cells visited in {args.explore_steps} steps, of {args.side**2}")
    for agent in (RandomPlay, Counts, Novelty):
        curves = curves_of(agent, coverage_curve, args.side, args.explore_steps, args.seeds)
        visited = curves[:, -1]
        print(f"  {agent.label:<34} median {np.median(visited):>6.0f} of {visited.tolist()}")
        draw(right, curves, agent.label)

    left.set(title="Finding the route", xlabel="steps", ylabel="shortest length / greedy length")
    right.set(title="Exploring", xlabel="steps", ylabel="cells visited")
    left.legend(loc="lower right")
    right.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "maze.png", dpi=100)


if __name__ == "__main__":
    main()
