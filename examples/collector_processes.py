"""Collector processes feed one learner, which finds the way through a maze.

Each collector plays with its own rate of exploration and adds its steps through a writer. The
learner draws them by priority and updates a table of action values, which the collectors read from
shared memory. The learner never plays a step to learn from.

    python examples/collector_processes.py
"""

import argparse
import multiprocessing
import time

import numpy as np

import ecore

MAZE = [
    "S..#......",
    ".#.#.####.",
    ".#...#....",
    ".#####.###",
    "...#...#..",
    "##.#.###.#",
    "...#.....G",
]
WIDTH, CELLS = len(MAZE[0]), "".join(MAZE)
START, GOAL = CELLS.index("S"), CELLS.index("G")
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
SHORTEST_PATH = 29
TIME_LIMIT = 300


def move(cell, action):
    row, column = cell // WIDTH + MOVES[action][0], cell % WIDTH + MOVES[action][1]
    is_free = 0 <= row < len(MAZE) and 0 <= column < WIDTH and MAZE[row][column] != "#"
    return row * WIDTH + column if is_free else cell


def as_table(shared):
    return np.frombuffer(shared).reshape(len(CELLS), len(MOVES))


def collect(writer, env_id, shared, stop, seed):
    q, random = as_table(shared), np.random.default_rng([seed, env_id])
    epsilon = 0.4 / (1 + env_id)
    with writer:  # Leaving the block waits until the last steps are visible.
        while not stop.is_set():
            cell = START
            for t in range(1, TIME_LIMIT + 1):
                action = random.integers(4) if random.random() < epsilon else q[cell].argmax()
                after = move(cell, action)
                # Each collector has its own env_ids, so that its steps stay linked in order.
                writer.add(cell, action, -1, after, after == GOAL, t == TIME_LIMIT, env_ids=env_id)
                if (cell := after) == GOAL:
                    break


def greedy_steps(q):
    cell, steps = START, 0
    while cell != GOAL and steps < TIME_LIMIT:
        cell, steps = move(cell, q[cell].argmax()), steps + 1
    return steps


def learn(buffer, q, most_updates):
    """Returns the number of updates after which the greedy path is the shortest."""
    for updates in range(1, most_updates + 1):
        batch = buffer.sample(128)
        taken = batch["obs"], batch["action"]
        error = batch["reward"] + batch["discount"] * q[batch["next_obs"]].max(axis=1) - q[taken]
        q[taken] += error / 2
        buffer.update_priorities(batch["handle"], abs(error))
        if updates % 10 == 0 and greedy_steps(q) == SHORTEST_PATH:
            break
    return updates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=200_000, help="at most")
    parser.add_argument("--start-method", choices=multiprocessing.get_all_start_methods())
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    index = ecore.Field((), "int64")
    buffer = ecore.ReplayBuffer(
        50_000,
        obs=index,
        action=index,
        num_envs=args.collectors,
        sampler=ecore.Prioritized(),
        gamma=1.0,
        seed=args.seed,
    )
    context = multiprocessing.get_context(args.start_method)
    shared, stop = context.RawArray("d", len(CELLS) * len(MOVES)), context.Event()
    q = as_table(shared)
    print(f"steps to the goal before learning, at most {TIME_LIMIT}: {greedy_steps(q)}", flush=True)

    # A collector gets a writer. Given the buffer, it would fill a copy that the learner never sees.
    collectors = [
        context.Process(target=collect, args=(buffer.writer(), env_id, shared, stop, args.seed))
        for env_id in range(args.collectors)
    ]
    for collector in collectors:
        collector.start()
    try:
        while not len(buffer) and any(collector.is_alive() for collector in collectors):
            time.sleep(0.01)
        updates = learn(buffer, q, args.updates)
    finally:
        stop.set()
        for collector in collectors:
            collector.join()
    print(f"steps to the goal after learning, at least {SHORTEST_PATH}: {greedy_steps(q)}")
    print(f"updates: {updates:,}")


if __name__ == "__main__":  # Under spawn and forkserver, each collector imports this file.
    main()
